//! Finds the steps of a script that never says where one ends.
//!
//! A step ends with an optimizer's or, where none can be seen, with a backward. Its samples are
//! those of the largest call before each of its backwards.

use std::collections::BTreeMap;
use std::mem::take;

/// The samples of a batch or a step, and the rows that are this worker's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Batch {
    /// On all workers together.
    pub samples: u64,
    /// On this one.
    pub rows: u64,
}

/// What has happened since the last step. A method returns the step that its event ends, if any.
#[derive(Debug, Default)]
pub struct Steps {
    called: Option<Batch>,
    /// The rows of a loader's latest batch, which stand in if no model is seen to be called.
    loaded: u64,
    trained: Batch,
    turn: u64,
    /// For each live optimizer, the turn in which it last stepped.
    turns: BTreeMap<usize, u64>,
    is_repeating: bool,
    backward_ends_step: bool,
    has_just_optimized: bool,
}

impl Steps {
    /// A model was called, and a backward may follow.
    pub fn called(&mut self, batch: Batch) {
        if self.called.is_none_or(|earlier| batch.samples > earlier.samples) {
            self.called = Some(batch);
        }
    }

    /// A loader gave a batch.
    pub fn loaded(&mut self, rows: u64) {
        self.loaded = rows;
    }

    /// Whether no optimizer has stepped since the last backward, so that there may be none.
    pub fn is_in_doubt(&self) -> bool {
        !self.has_just_optimized
    }

    /// Says whether [`Self::optimized`] will be called. If not, each backward is a step until it is.
    pub fn expect_optimizer(&mut self, is_expected: bool) {
        self.backward_ends_step = !is_expected;
    }

    /// A backward has stored its gradients.
    pub fn backward(&mut self) -> Option<Batch> {
        let loaded = take(&mut self.loaded);
        let batch = self.called.take().unwrap_or(Batch { samples: loaded, rows: loaded });
        self.trained.samples = self.trained.samples.saturating_add(batch.samples);
        self.trained.rows = self.trained.rows.saturating_add(batch.rows);
        self.has_just_optimized = false;
        self.backward_ends_step.then(|| self.end())
    }

    /// The optimizer that `key` stands for has stepped.
    pub fn optimized(&mut self, key: usize) -> Option<Batch> {
        let ends = self.begins_turn(key) && !self.backward_ends_step;
        let step = ends.then(|| self.end());
        self.trained = Batch::default();
        (self.backward_ends_step, self.has_just_optimized) = (false, true);
        step
    }

    /// An optimizer is gone, and its key may come to stand for another.
    pub fn forget(&mut self, key: usize) {
        self.turns.remove(&key);
    }

    /// Optimizers that take turns, as a GAN's do, make one step together.
    fn begins_turn(&mut self, key: usize) -> bool {
        let last = self.turns.get(&key).copied();
        let begins = match last {
            Some(last) => last == self.turn,
            // It joins a turn only while the loop is new. Later it is the start of another loop.
            None => self.is_repeating || !self.turns.values().any(|&turn| turn == self.turn),
        };
        if begins {
            (self.turn, self.is_repeating) = (self.turn + 1, last.is_some());
        }
        self.turns.insert(key, self.turn);
        begins
    }

    fn end(&mut self) -> Batch {
        let (trained, called) = (take(&mut self.trained), self.called.take());
        if trained.samples > 0 { trained } else { called.unwrap_or_default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn train(steps: &mut Steps, samples: u64) -> Option<Batch> {
        steps.called(Batch { samples, rows: samples / 2 });
        steps.backward()
    }

    #[test]
    fn accumulated_batches_make_one_step() {
        let mut steps = Steps::default();
        steps.expect_optimizer(true);
        assert_eq!([train(&mut steps, 8), train(&mut steps, 6)], [None, None]);
        assert_eq!(steps.optimized(1), Some(Batch { samples: 14, rows: 7 }));
    }

    #[test]
    fn without_an_optimizer_each_backward_is_a_step() {
        let mut steps = Steps::default();
        steps.expect_optimizer(false);
        assert_eq!(train(&mut steps, 8), Some(Batch { samples: 8, rows: 4 }));
        steps.loaded(5);
        assert_eq!(steps.backward(), Some(Batch { samples: 5, rows: 5 }));
    }

    #[test]
    fn optimizers_that_take_turns_make_one_step() {
        let mut steps = Steps::default();
        let ended = [1, 2, 1, 2, 1, 1].map(|key| steps.optimized(key).is_some());
        assert_eq!(ended, [true, false, true, false, true, true]);
    }
}
