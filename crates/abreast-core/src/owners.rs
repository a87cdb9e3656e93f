//! Which worker holds and steps each weight's optimizer state, and whether dividing it pays.

use std::cmp::Reverse;

/// A worker may end up with this fraction more than an even part, to spare a tensor from being cut.
const SLACK: u64 = 32;
/// Dividing must save this much of the update's time, as a rehearsal is only an estimate.
const LEAST_GAIN: f64 = 0.25;
/// What a divided step costs the host for each weight.
const SECONDS_A_WEIGHT: f64 = 15e-6;
/// An allocator never fills all of a device.
const USABLE: f64 = 0.9;

/// A tensor that is to be given owners.
#[derive(Clone, Copy, Debug)]
pub struct Weight {
    /// Its size.
    pub bytes: u64,
    /// Into how many rows it can be cut; 1 if it must stay in one piece.
    pub rows: u64,
}

/// For each weight, how many of its rows each worker owns, given the bytes that they own already.
///
/// Neighbours go to the same worker where they can, so that a bucket of gradients has one owner.
pub fn assign(loads: &[u64], weights: &[Weight]) -> Vec<Vec<u64>> {
    let mut loads = loads.to_vec();
    let workers = loads.len();
    let total = loads.iter().sum::<u64>() + weights.iter().map(|weight| weight.bytes).sum::<u64>();
    let even = total.div_ceil(workers as u64);
    let slack = even / SLACK;
    let mut counts = vec![vec![0; workers]; weights.len()];

    let (mut blocks, rest): (Vec<_>, Vec<_>) =
        (0..weights.len()).partition(|&n| weights[n].rows == 1 && weights[n].bytes > slack);
    blocks.sort_by_key(|&n| Reverse(weights[n].bytes));
    for n in blocks {
        let emptiest = (0..workers).min_by_key(|&rank| loads[rank]).expect("there is a worker");
        counts[n][emptiest] = 1;
        loads[emptiest] += weights[n].bytes;
    }

    let mut rank = 0;
    for n in rest {
        let (mut left, row) = (weights[n].rows, weights[n].bytes / weights[n].rows);
        while left > 0 {
            while rank + 1 < workers && loads[rank] >= even {
                rank += 1;
            }
            let room = even.saturating_sub(loads[rank]);
            let takes_all = rank + 1 == workers || left * row <= room + slack;
            let rows = if takes_all { left } else { room.div_ceil(row) };
            counts[n][rank] += rows;
            loads[rank] += rows * row;
            left -= rows;
        }
    }
    counts
}

/// What one worker expects of an optimizer's step on all its weights.
#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    /// The seconds that the whole update takes.
    pub update: f64,
    /// The seconds that it takes to send every weight to all workers.
    pub sending: f64,
    /// The bytes that the whole update has yet to allocate.
    pub needed: u64,
    /// The bytes that the worker has to spare, if that is known.
    pub room: Option<u64>,
}

/// Whether some worker lacks the memory for the whole state.
pub fn is_needed(estimates: &[Estimate]) -> bool {
    estimates.iter().any(|e| e.room.is_some_and(|room| e.needed as f64 > USABLE * room as f64))
}

/// Whether a step on so many weights is faster when it is divided. Noise only ever adds time.
pub fn pays(estimates: &[Estimate], weights: usize) -> bool {
    let least = |time: fn(&Estimate) -> f64| estimates.iter().map(time).fold(f64::MAX, f64::min);
    let whole = least(|estimate| estimate.update);
    let own = weights as f64 * SECONDS_A_WEIGHT;
    let divided = whole / estimates.len() as f64 + least(|estimate| estimate.sending) + own;
    divided < (1.0 - LEAST_GAIN) * whole
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn matrix(rows: u64, row_bytes: u64) -> Weight {
        Weight { bytes: rows * row_bytes, rows }
    }

    #[test]
    fn only_a_weight_that_lies_across_two_parts_is_cut() {
        let weights = [matrix(900, 4), matrix(50, 4), matrix(50, 4)];
        assert_eq!(assign(&[0, 0], &weights), [[500, 400], [0, 50], [0, 50]]);
    }

    #[test]
    fn weights_that_stay_in_one_piece_go_to_the_emptiest_worker() {
        let weights = [30, 100, 40, 30].map(|bytes| matrix(1, bytes));
        assert_eq!(assign(&[0, 0], &weights), [[0, 1], [1, 0], [0, 1], [0, 1]]);
    }

    #[test]
    fn later_weights_even_the_loads_out() {
        assert_eq!(assign(&[400, 0, 400], &[matrix(100, 4)]), [[0, 100, 0]]);
    }

    #[test]
    fn a_slow_link_makes_dividing_lose_and_a_full_device_makes_it_necessary() {
        let fast = Estimate { update: 0.03, sending: 0.01, needed: 8, room: Some(100) };
        let (slow, full) = (Estimate { sending: 0.3, ..fast }, Estimate { room: Some(8), ..fast });
        assert!(pays(&[fast; 8], 300) && !pays(&[fast; 8], 3000) && !pays(&[slow; 8], 300));
        assert!(is_needed(&[fast, full]) && !is_needed(&[fast, Estimate { room: None, ..full }]));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn every_row_has_one_owner_and_nobody_has_much_more_than_its_part(
            workers in 1usize..9,
            sizes in prop::collection::vec((1u64..500, 0u64..64), 0..40),
        ) {
            let weights: Vec<_> = sizes.iter().map(|&(rows, bytes)| matrix(rows, bytes)).collect();
            let mut loads = vec![0; workers];
            for (counts, (rows, bytes)) in assign(&loads, &weights).iter().zip(&sizes) {
                prop_assert_eq!(counts.iter().sum::<u64>(), *rows);
                loads.iter_mut().zip(counts).for_each(|(load, count)| *load += count * bytes);
            }
            let even = loads.iter().sum::<u64>().div_ceil(workers as u64);
            prop_assert!(loads.iter().all(|&load| load <= even + (even / SLACK).max(64)));
        }
    }
}
