use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// A wave with no short period, around `centre`.
fn wave(len: usize, phase: f64, centre: f64) -> Vec<f64> {
    (0..len).map(|at| centre + (phase + (at * at) as f64).sin()).collect()
}

fn of_channel(values: &[f64], channel: usize, channels: usize, plane: usize) -> Vec<f64> {
    values.chunks(plane).skip(channel).step_by(channels).flatten().copied().collect()
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

fn by_definition(values: &[f64]) -> Moments {
    let centre = mean(values.iter().copied());
    Moments { mean: centre, variance: mean(values.iter().map(|value| (value - centre).powi(2))) }
}

fn is_close(a: &[f64], b: &[f64]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| (a - b).abs() < 1e-9)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn two_workers_give_the_formulas_of_the_whole_batch(
        shares in [1..40usize, 1..4],
        channels in 1..6usize,
        plane in prop_oneof![1..10usize, 300..1100usize],
    ) {
        let width = channels * plane;
        let (cut, len) = (shares[0] * width, (shares[0] + shares[1]) * width);
        let (x, grad) = (wave(len, 0.0, 3.0), wave(len, 1.0, 0.5));
        let parts = [0..cut, cut..len];
        let rows = parts.clone().map(|part| Rows::new(&x[part], channels, plane).unwrap());

        let own = rows.map(|rows| rows.moments());
        let scaling = |channel: usize| {
            let all = Moments::pooled((0..2).map(|r| ((shares[r] * plane) as u64, own[r][channel])));
            Scaling { mean: all.mean, invstd: (all.variance + 0.1).sqrt().recip(), weight: 1.5 }
        };
        let scalings: Vec<_> = (0..channels).map(scaling).collect();
        let terms = [0, 1].map(|r| rows[r].gradient_sums(&grad[parts[r].clone()], &scalings));
        let average = |c: usize, n: usize| (terms[0][c][n] + terms[1][c][n]) / (len / channels) as f64;
        let averages: Vec<_> = (0..channels).map(|c| [average(c, 0), average(c, 1)]).collect();
        let (mut output, mut back) = (vec![0.0; len], vec![0.0; len]);
        for (rows, part) in rows.iter().zip(parts) {
            rows.normalise(&scalings, &vec![0.25; channels], &mut output[part.clone()]);
            rows.input_gradient(&grad[part.clone()], &scalings, &averages, &mut back[part]);
        }

        for channel in 0..channels {
            let [x, grad, output, back] =
                [&x, &grad, &output, &back].map(|all| of_channel(all, channel, channels, plane));
            let whole = by_definition(&x);
            let deviation = (whole.variance + 0.1).sqrt();
            let unit: Vec<_> = x.iter().map(|x| (x - whole.mean) / deviation).collect();
            prop_assert!(is_close(&output, &unit.iter().map(|u| u * 1.5 + 0.25).collect::<Vec<_>>()));

            let (shift, slope) =
                (mean(grad.iter().copied()), mean(grad.iter().zip(&unit).map(|(g, u)| g * u)));
            let wanted = grad.iter().zip(&unit).map(|(g, u)| (g - shift - u * slope) * 1.5 / deviation);
            prop_assert!(is_close(&back, &wanted.collect::<Vec<_>>()));
        }
    }
}

#[test]
fn float32_keeps_a_small_variance_beside_a_large_mean() {
    let x: Vec<_> = wave(200_000, 0.0, 1e5).into_iter().map(|value| value as f32).collect();
    let exact = by_definition(&x.iter().map(|&value| value.into()).collect::<Vec<_>>());
    for plane in [1, 50_000] {
        let found = Rows::new(&x, 1, plane).unwrap().moments()[0];
        assert!((found.mean - exact.mean).abs() < 1e-6, "{found:?} is not {exact:?}");
        assert!((found.variance / exact.variance - 1.0).abs() < 1e-6, "{found:?} is not {exact:?}");
    }
}

#[test]
fn a_nan_stays_in_its_channel_and_a_worker_without_rows_has_no_say() {
    let found = Rows::new(&[f32::NAN, 1.0, 2.0, 3.0], 2, 1).unwrap().moments();
    assert!(found[0].mean.is_nan() && found[0].variance.is_nan());
    assert_eq!(found[1], Moments { mean: 2.0, variance: 1.0 });
    assert_eq!(Moments::pooled([(0, found[0]), (2, found[1])].into_iter()), found[1]);
}

#[test]
fn part_of_a_row_is_refused() {
    assert!(Rows::new(&[0.0f32; 7], 2, 2).is_none());
    assert!(Rows::new(&[0.0f32; 4], 0, 2).is_none());
    assert!(Rows::<f32>::new(&[], 2, 2).is_none());
}
