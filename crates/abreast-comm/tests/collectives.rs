//! The collectives against plain loops, with threads for workers.

use std::fmt::Debug;
use std::os::fd::AsFd;
use std::time::Duration;

use abreast_comm::{Element, Error, Group, Reduction, Segment, bf16, f16};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn on_workers<R: Send>(workers: usize, script: impl Fn(&mut Group) -> R + Sync) -> Vec<R> {
    let segment = Segment::create(workers).unwrap();
    std::thread::scope(|scope| {
        let start = |rank| {
            let (mut group, script) = (Group::join(segment.as_fd(), rank).unwrap(), &script);
            scope.spawn(move || script(&mut group))
        };
        let threads: Vec<_> = (0..workers).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Values of both signs and many magnitudes, so that the order of a sum shows in its bits.
fn value(rank: usize, index: usize) -> f32 {
    let bits = (index as u32 ^ (rank as u32) << 24).wrapping_mul(0x9E37_79B9);
    f32::from((bits >> 16) as i16) / (1 << (8 + bits % 13)) as f32
}

/// Sums buffers of the given lengths as one, and compares each element with `expected`.
fn check_sum<T: Element + Debug + PartialEq>(
    workers: usize,
    lengths: &[usize],
    spare_core: bool,
    make: impl Fn(usize, usize) -> T + Sync,
    expected: impl Fn(usize) -> T,
) {
    let sums = on_workers(workers, |group| {
        let rank = group.rank();
        let mut values = (0..).map(|index| make(rank, index));
        let buffers = lengths.iter().map(|&len| values.by_ref().take(len).collect::<Vec<_>>());
        let pending = group.start_sum(buffers.collect(), spare_core, "a bucket").unwrap();
        group.barrier("meanwhile").unwrap();
        pending.wait().unwrap().concat()
    });
    let expected: Vec<_> = (0..lengths.iter().sum()).map(expected).collect();
    assert!(sums.iter().all(|sum| *sum == expected));
}

/// Lengths around the sizes at which the algorithm changes or a chunk ends.
fn length() -> impl Strategy<Value = usize> {
    prop_oneof![3 => 0..70usize, 2 => 0..6000usize, 1 => 65_530..65_540usize]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn sums_have_the_bits_of_a_plain_sum_in_rank_order(
        workers in 1..6usize,
        lengths in prop::collection::vec(length(), 0..4),
        spare: bool,
    ) {
        let ranks = || 0..workers;
        check_sum(workers, &lengths, spare, value, |i| ranks().map(|r| value(r, i)).sum());

        let double = |r, i| f64::from(value(r, i)) / 3.0;
        check_sum(workers, &lengths, spare, double, |i| ranks().map(|r| double(r, i)).sum());

        let half = |r, i| f16::from_f32(value(r, i));
        check_sum(workers, &lengths, spare, half, |i| {
            f16::from_f32(ranks().map(|r| half(r, i).to_f32()).sum())
        });

        let brain = |r, i| bf16::from_f32(value(r, i));
        check_sum(workers, &lengths, spare, brain, |i| {
            bf16::from_f32(ranks().map(|r| brain(r, i).to_f32()).sum())
        });

        let byte = |r, i| value(r, i) as i8;
        check_sum(workers, &lengths, spare, byte, |i| {
            ranks().fold(0i8, |sum, r| sum.wrapping_add(byte(r, i)))
        });
    }

    #[test]
    fn a_gather_joins_uneven_matrices(counts in prop::collection::vec(length(), 1..5), rows in 0..4usize) {
        let row = |rank: usize, row| (0..counts[rank]).map(move |i| value(rank, i * 4 + row));
        let row_of_all = |index| (0..counts.len()).flat_map(move |rank| row(rank, index));
        let expected: Vec<_> = (0..rows).flat_map(row_of_all).collect();
        let joined = on_workers(counts.len(), |group| {
            let local: Vec<_> = (0..rows).flat_map(|index| row(group.rank(), index)).collect();
            let mut into = vec![f32::NAN; expected.len()];
            group.gather(&local, &mut into, rows, &counts, "a join").unwrap();
            into
        });
        prop_assert!(joined.iter().all(|into| *into == expected));
    }

    #[test]
    fn messages_and_broadcasts_arrive_whole(lengths in prop::collection::vec(length(), 1..5)) {
        let message = |rank: usize| (0..lengths[rank] * 4).map(|i| (i % 251 + rank) as u8).collect();
        let messages: Vec<Vec<u8>> = (0..lengths.len()).map(message).collect();
        let root = lengths.len() - 1;
        on_workers(lengths.len(), |group| {
            assert!(group.exchange(&messages[group.rank()], "messages").unwrap() == messages);
            let mut data = messages[group.rank()].clone();
            data.resize(messages[root].len(), 0);
            group.broadcast(&mut data, root, "weights").unwrap();
            assert!(data == messages[root]);
        });
    }
}

#[test]
fn extremes_keep_nan_and_bits_need_integers() {
    on_workers(3, |group| {
        let rank = group.rank();
        for (reduction, expected) in [(Reduction::Min, 0.0), (Reduction::Max, 2.0)] {
            let mut values = [rank as f32; 4];
            values[rank] = f32::NAN;
            group.reduce(&mut [&mut values], reduction, "extremes").unwrap();
            assert!(values[..3].iter().all(|value| value.is_nan()) && values[3] == expected);
        }
        let refused = group.reduce(&mut [[1.0f32]], Reduction::BitOr, "bits");
        assert_eq!(refused.unwrap_err().to_string(), "there is no bitwise or of float32 values");
    });
}

#[test]
fn a_mismatch_is_described_to_all_and_changes_nothing() {
    on_workers(3, |group| {
        let mut values = vec![1.0f32; if group.rank() == 2 { 256 } else { 100_000 }];
        assert_eq!(
            group.sum(&mut values, "the loss").unwrap_err().to_string(),
            "the workers are out of step:\n  \
             worker 0: the loss (sum of float32[100000])\n  \
             worker 1: the loss (sum of float32[100000])\n  \
             worker 2: the loss (sum of float32[256])"
        );
        group.sum(&mut values[..256], "the loss").unwrap();
        assert_eq!(values[..256], [3.0; 256]);
    });
}

#[test]
fn calls_that_time_out_can_be_made_again() {
    on_workers(3, |group| {
        group.set_timeout((group.rank() == 0).then_some(Duration::ZERO));
        for step in 0..200u32 {
            let mut values = [step];
            while let Err(error) = group.sum(&mut values, "a step") {
                assert!(matches!(error, Error::TimedOut));
            }
            assert_eq!(values, [3 * step]);
        }
    });
}

#[test]
fn bad_arguments_are_refused() {
    assert!(Segment::create(0).is_err());
    let segment = Segment::create(2).unwrap();
    let mut group = Group::join(segment.as_fd(), 0).unwrap();
    assert!(matches!(Group::join(segment.as_fd(), 0), Err(Error::RankTaken { rank: 0 })));
    assert!(matches!(Group::join(segment.as_fd(), 2), Err(Error::NoSuchWorker { .. })));
    assert!(matches!(group.broadcast(&mut [0u8], 2, "t"), Err(Error::NoSuchWorker { .. })));
    let short = group.gather(&[0u8], &mut [0; 2], 1, &[1, 2], "t").unwrap_err();
    assert_eq!(short.to_string(), "`into` has 2 elements, but 3 are needed");
}

#[test]
fn those_who_are_kept_go_on_once_the_others_have_left() {
    for spare_core in [false, true] {
        let sums = on_workers(5, |group| {
            let mut sums = vec![];
            for workers in [3, 2] {
                let own = vec![vec![group.rank() as f32 + 1.0; 100_000]];
                let pending = group.start_sum(own, spare_core, "a bucket").unwrap();
                group.keep(workers, "shedding").unwrap();
                sums.push(pending.wait().unwrap()[0][99_999]);
                if group.rank() >= workers {
                    assert!(matches!(group.barrier("late"), Err(Error::NoSuchWorker { .. })));
                    return sums;
                }
            }
            (0..1000).for_each(|_| assert_eq!(group.exchange(b"!", "a vote").unwrap().len(), 2));
            sums
        });
        assert_eq!(sums, [&[15.0, 6.0][..], &[15.0, 6.0], &[15.0, 6.0], &[15.0], &[15.0]]);
    }
}
