//! Passes over `[rows, channels, plane]` arrays, with some numbers for each channel.
//!
//! A plane may hold one value or a million. So that the inner loop is long either way, it runs over
//! a tile of a row's columns, for which each channel's numbers have been repeated column by column.
//! No sum is reordered by the vector width, so all processors give the same bits.

use std::array::from_fn;
use std::iter::successors;
use std::ops::Range;

use multiversion::multiversion;

use crate::Real;

/// Columns. A tile's numbers and sums stay in the first-level cache.
const TILE: usize = 1024;
/// This many values are added in their own precision before the sum goes on in `f64`.
const SHORT_SUM: usize = 32;
const LANES: usize = 8;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    pub channels: usize,
    pub plane: usize,
}

impl Grid {
    /// For each channel, the sums of `terms` over its values.
    pub fn sum<T: Real, const I: usize, const K: usize, const S: usize>(
        self,
        inputs: [&[T]; I],
        numbers: &[[T; K]],
        terms: impl Fn([T; I], [T; K]) -> [T; S],
    ) -> Vec<[f64; S]> {
        sum(self, inputs, numbers, terms)
    }

    /// Writes `value` of each position.
    pub fn map<T: Real, const I: usize, const K: usize>(
        self,
        inputs: [&[T]; I],
        numbers: &[[T; K]],
        value: impl Fn([T; I], [T; K]) -> T,
        into: &mut [T],
    ) {
        map(self, inputs, numbers, value, into);
    }

    fn width(self) -> usize {
        self.channels * self.plane
    }

    fn tiles(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.width()).step_by(TILE).map(move |start| start..self.width().min(start + TILE))
    }

    /// The channels that a tile touches, each with its columns within the tile.
    fn runs(self, tile: &Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (len, plane) = (tile.len(), self.plane);
        let first = (tile.start / plane, 0..len.min(plane - tile.start % plane));
        successors(Some(first), move |(channel, run)| {
            (run.end < len).then(|| (channel + 1, run.end..len.min(run.end + plane)))
        })
    }

    #[inline(always)]
    fn repeat<T: Real, const K: usize>(
        self,
        numbers: &[[T; K]],
        tile: &Range<usize>,
        into: &mut [[T; TILE]; K],
    ) {
        for (channel, run) in self.runs(tile) {
            for (columns, &number) in into.iter_mut().zip(&numbers[channel]) {
                columns[run.clone()].fill(number);
            }
        }
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn sum<T: Real, const I: usize, const K: usize, const S: usize, F: Fn([T; I], [T; K]) -> [T; S]>(
    grid: Grid,
    inputs: [&[T]; I],
    numbers: &[[T; K]],
    terms: F,
) -> Vec<[f64; S]> {
    let (mut totals, mut repeated) = (vec![[0.0; S]; grid.channels], [[T::zero(); TILE]; K]);
    let (width, end) = (grid.width(), inputs[0].len());
    for tile in grid.tiles() {
        grid.repeat(numbers, &tile, &mut repeated);
        let len = tile.len().min(TILE);
        for first in (tile.start..end).step_by(SHORT_SUM * width) {
            let mut sums = [[T::zero(); TILE]; S];
            for start in (first..end).step_by(width).take(SHORT_SUM) {
                let row: [&[T]; I] = from_fn(|i| &inputs[i][start..][..len]);
                for at in 0..len {
                    let found = terms(from_fn(|i| row[i][at]), from_fn(|k| repeated[k][at]));
                    for (sum, term) in sums.iter_mut().zip(found) {
                        sum[at] = sum[at] + term;
                    }
                }
            }
            for (channel, run) in grid.runs(&tile) {
                for (total, sum) in totals[channel].iter_mut().zip(&sums) {
                    *total += wide_sum(&sum[run.clone()]);
                }
            }
        }
    }
    totals
}

#[inline(always)]
fn wide_sum<T: Real>(values: &[T]) -> f64 {
    let (groups, rest) = values.as_chunks::<LANES>();
    let rest: f64 = rest.iter().map(|value| value.as_()).sum();
    if groups.is_empty() {
        return rest;
    }
    let add = |lanes: [f64; LANES], group: &[T; LANES]| from_fn(|i| lanes[i] + group[i].as_());
    groups.iter().fold([0.0; LANES], add).iter().sum::<f64>() + rest
}

#[multiversion(targets("x86_64+avx2"))]
fn map<T: Real, const I: usize, const K: usize, F: Fn([T; I], [T; K]) -> T>(
    grid: Grid,
    inputs: [&[T]; I],
    numbers: &[[T; K]],
    value: F,
    into: &mut [T],
) {
    let mut repeated = [[T::zero(); TILE]; K];
    for tile in grid.tiles() {
        grid.repeat(numbers, &tile, &mut repeated);
        let len = tile.len().min(TILE);
        for start in (tile.start..inputs[0].len()).step_by(grid.width()) {
            let row: [&[T]; I] = from_fn(|i| &inputs[i][start..][..len]);
            for (at, result) in into[start..][..len].iter_mut().enumerate() {
                *result = value(from_fn(|i| row[i][at]), from_fn(|k| repeated[k][at]));
            }
        }
    }
}
