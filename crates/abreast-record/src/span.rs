//! A stretch of one worker's steps, and how its time was spent.

use serde::{Deserialize, Serialize};

/// Seconds, by what they were spent on. No moment is counted twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Times {
    /// All that is none of the others.
    pub compute: f64,
    /// Moving and summing data between workers.
    pub exchange: f64,
    /// Waiting for a batch.
    pub data: f64,
    /// Waiting for the slowest worker to come to an exchange.
    pub slowest: f64,
    /// Computing a part of the model that every worker computes in full.
    pub whole: f64,
    /// The part of saving checkpoints that training waits for.
    pub saving: f64,
    /// abreast's own work on the host, which every worker repeats and more devices don't divide.
    pub own: f64,
}

impl Times {
    /// What to call each of [`Times::parts`].
    pub const NAMES: [&str; 7] = [
        "compute",
        "exchange",
        "waiting for data",
        "waiting for the slowest worker",
        "running whole",
        "saving checkpoints",
        "abreast itself",
    ];

    /// The fields, in order.
    pub fn parts(&self) -> [f64; 7] {
        [self.compute, self.exchange, self.data, self.slowest, self.whole, self.saving, self.own]
    }

    /// The sum of the parts.
    pub fn total(&self) -> f64 {
        self.parts().iter().sum()
    }

    /// Each part as a fraction of the total.
    #[must_use]
    pub fn fractions(&self) -> Self {
        let total = self.total();
        self.map(|part| if total > 0.0 { part / total } else { 0.0 })
    }

    /// Each part in whole percents, which add up to 100 unless there is no time at all.
    pub fn percents(&self) -> [u32; 7] {
        let exact = self.fractions().parts().map(|fraction| fraction * 100.0);
        let mut percents = exact.map(|percent| percent as u32);
        let mut by_remainder = [0, 1, 2, 3, 4, 5, 6];
        by_remainder.sort_by(|&a, &b| exact[b].fract().total_cmp(&exact[a].fract()));
        let missing = exact.iter().map(|percent| percent.fract()).sum::<f64>().round();
        by_remainder.iter().take(missing as usize).for_each(|&part| percents[part] += 1);
        percents
    }

    pub(crate) fn map(&self, change: impl Fn(f64) -> f64) -> Self {
        self.with(self, |part, _| change(part))
    }

    pub(crate) fn with(&self, other: &Self, combine: impl Fn(f64, f64) -> f64) -> Self {
        let (these, those) = (self.parts(), other.parts());
        let [compute, exchange, data, slowest, whole, saving, own] =
            std::array::from_fn(|part| combine(these[part], those[part]));
        Self { compute, exchange, data, slowest, whole, saving, own }
    }
}

/// Consecutive steps of one worker. Its entry's time is the end of the last.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Span {
    /// The number of the last step, from 1.
    pub step: u64,
    /// How many steps there are.
    pub count: u64,
    /// Whether this is a process's first step, whose time includes starting up.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub first: bool,
    /// The rows that all workers together trained on.
    pub samples: u64,
    /// The rows that this worker trained on.
    pub rows: u64,
    /// The time from the end of the step before.
    pub seconds: Times,
    /// The part of `seconds.compute` that is known to be a model's forward and backward.
    pub in_model: f64,
    /// How many collectives there were.
    pub collectives: u64,
    /// The bytes of their tensors.
    pub bytes: u64,
    /// The process's resident memory, in bytes.
    pub memory: u64,
    /// The memory that it holds on its GPU, in bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device_memory: Option<u64>,
}

impl Span {
    /// The number of the first step.
    pub fn first_step(&self) -> u64 {
        self.step.saturating_sub(self.count).saturating_add(1)
    }

    /// Extends this span by the one that follows it. Of their memory, the larger is kept.
    pub fn extend(&mut self, next: &Self) {
        self.step = next.step;
        self.seconds = self.seconds.with(&next.seconds, |a, b| micros(a + b));
        self.in_model = micros(self.in_model + next.in_model);
        for (sum, term) in [
            (&mut self.count, next.count),
            (&mut self.samples, next.samples),
            (&mut self.rows, next.rows),
            (&mut self.collectives, next.collectives),
            (&mut self.bytes, next.bytes),
        ] {
            *sum = sum.saturating_add(term);
        }
        self.memory = self.memory.max(next.memory);
        self.device_memory = self.device_memory.max(next.device_memory);
    }

    /// Whether `next` can extend this span with no start-up in either.
    pub fn leads_to(&self, next: &Self) -> bool {
        !self.first && !next.first && self.step.saturating_add(1) == next.first_step()
    }
}

/// Rounds to microseconds, which keeps a line short.
pub(crate) fn micros(seconds: f64) -> f64 {
    (seconds * 1e6).round() / 1e6
}
