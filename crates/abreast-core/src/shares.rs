//! Divides rows among workers, and says which rows a worker holds.

/// Which entries of one tensor dimension each worker holds.
///
/// The dimension is `blocks` equal runs, and worker `r` holds `counts[r]` neighbouring entries of
/// each. A batch axis is one run; merged behind a time axis, as in `[T * B, C]`, it is `T` runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The dimension that is cut.
    pub dim: usize,
    /// How many runs the dimension has.
    pub blocks: u64,
    /// How many entries of a run each worker holds; some may be 0.
    pub counts: Vec<u64>,
}

impl Layout {
    /// The size of the dimension in the whole tensor.
    pub fn whole_size(&self) -> u64 {
        self.blocks * self.counts.iter().sum::<u64>()
    }

    /// The size of the dimension in one worker's share.
    pub fn local_size(&self, rank: usize) -> u64 {
        self.blocks * self.counts[rank]
    }

    /// The same division, of another dimension.
    pub fn along(&self, dim: usize) -> Self {
        Self { dim, ..self.clone() }
    }
}

/// Divides `rows` in proportion to `speeds`, one speed a worker.
///
/// Each row that rounding leaves over goes to the worker that would finish it soonest, and the
/// lower rank on a tie, so every worker computes the same answer.
pub fn divide(rows: u64, speeds: &[u64]) -> Vec<u64> {
    let wide = |n: u64| u128::from(n);
    let total: u128 = speeds.iter().copied().map(wide).sum();
    assert!(total > 0, "some worker must take rows");
    let mut counts: Vec<u64> =
        speeds.iter().map(|&speed| (wide(rows) * wide(speed) / total) as u64).collect();
    for _ in counts.iter().sum::<u64>()..rows {
        let finish = |a: usize, b: usize| wide(counts[a] + 1) * wide(speeds[b]);
        let soonest = (0..speeds.len()).min_by(|&a, &b| finish(a, b).cmp(&finish(b, a)));
        counts[soonest.expect("there is a worker")] += 1;
    }
    counts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_workers_differ_by_one_row_at_most() {
        assert_eq!(divide(7, &[1, 1, 1]), [3, 2, 2]);
        assert_eq!(divide(2, &[1, 1, 1]), [1, 1, 0]);
        assert_eq!(divide(0, &[1, 1]), [0, 0]);
    }

    #[test]
    fn rows_follow_the_weights() {
        assert_eq!(divide(10, &[300, 100]), [8, 2]);
        assert_eq!(divide(5, &[0, 1, 1]), [0, 3, 2]);
    }

    #[test]
    fn no_row_is_lost() {
        for rows in 0..50 {
            for speeds in [&[1u64][..], &[7, 3], &[5, 0, 11, 2], &[u64::MAX, 1]] {
                assert_eq!(divide(rows, speeds).iter().sum::<u64>(), rows);
            }
        }
    }
}
