//! Finds the steps of a script that never says where one ends.
//!
//! A step ends with an optimizer's or, where none can be seen, with a backward. Its samples are
//! those of the largest call before each of its backwards. It has one or more [`Rounds`].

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

/// Finds rounds: a series of model calls, a backward, and all that follows up to the next call.
///
/// They need no optimizer, and stay short however many batches a step accumulates. So they are what
/// the planner times and `abreast check` compares.
#[derive(Debug)]
pub struct Rounds {
    most_events: u32,
    events: u32,
    has_backward: bool,
}

impl Rounds {
    /// With no backward in sight, as in a script that only predicts, so many events make a round.
    pub fn new(most_events: u32) -> Self {
        Self { most_events, events: 0, has_backward: false }
    }

    /// A call or a backward is about to begin. Returns whether it belongs to a new round.
    pub fn begins_with(&mut self, is_call: bool) -> bool {
        let begins = (is_call && self.has_backward) || self.events >= self.most_events;
        if begins {
            self.restart();
        }
        self.events += 1;
        begins
    }

    /// A backward has run.
    pub fn backward(&mut self) {
        self.has_backward = true;
    }

    /// Begins a round here, whatever has come before.
    pub fn restart(&mut self) {
        *self = Self::new(self.most_events);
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
    fn a_round_ends_at_the_first_call_after_a_backward_or_when_it_is_full() {
        let mut rounds = Rounds::new(4);
        assert_eq!([true, false].map(|is_call| rounds.begins_with(is_call)), [false, false]);
        rounds.backward();
        let begun = [false, true, true, true, true, true].map(|call| rounds.begins_with(call));
        assert_eq!(begun, [false, true, false, false, false, true]);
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
