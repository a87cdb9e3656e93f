//! Decides, from a run's first steps, how many of its workers pay and how rows are shared among them.
//!
//! Every worker feeds the same reports to a planner of its own, so all reach the same decision. A
//! step is measured as it runs on all workers. What it would take on one is put together from a
//! rehearsal of its operations on the whole batch, and the counts in between are interpolated. The
//! plan has no bearing on a run's result beyond rounding, and a [`Plan`] pins that too.

mod balance;
mod plan;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use self::plan::{Plan, PlanError, describe};
use crate::units::{format_duration, format_size};

/// What each thread after the first adds to the speed of work that was not rehearsed.
const THREAD_GAIN: f64 = 0.75;
/// GPUs are kept only for a gain of this much, since someone else could use them.
const GPU_MARGIN: f64 = 1.1;
/// The host memory that is left for all else.
const HOST_RESERVE: u64 = 256 << 20;
/// What a CPU worker takes before it has a model: torch's working memory and a batch or two.
const HOST_BYTES_PER_WORKER: u64 = 512 << 20;

/// What a run's workers compute on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Devices {
    /// Cores of one machine, which a worker that is left alone takes over.
    Cpu {
        /// How many times more threads it would then have.
        threads_gained: f64,
    },
    /// A GPU each.
    Gpu,
}

/// One step as one worker saw it. Times are in seconds, and don't overlap but for `wall`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Report {
    /// Whether the step had a backward.
    pub trains: bool,
    /// From its first call to the next step's.
    pub wall: f64,
    /// In operations on shares, which can be rehearsed.
    pub operations: f64,
    /// In other work on this worker's rows: recurrent layers and compiled graphs.
    pub rows: f64,
    /// In loading this worker's part of a batch.
    pub loading: f64,
    /// In collectives, waiting included.
    pub exchange: f64,
    /// On a GPU, its memory.
    pub memory: Option<Memory>,
}

/// A GPU's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    /// What the worker could hold beyond what it keeps between steps.
    pub room: u64,
    /// What its share of a batch takes of that.
    pub share: u64,
}

/// What the workers should do next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Advice {
    /// Measure another step.
    Measure,
    /// Time the step's operations on the whole batch, and call [`Planner::rehearsed`].
    Rehearse,
    /// Stop measuring.
    Settle(Decision),
}

/// How a run goes on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    /// The proportions in which rows are divided; one for each worker that stays.
    pub speeds: Vec<u64>,
    /// The reason, with its figures.
    pub why: String,
}

/// How a rehearsal went.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rehearsal {
    /// On one worker, the operations took this many times as long as they do on shares.
    Took(f64),
    /// There was nothing to rehearse.
    Nothing,
    /// An operation on the whole batch ran out of memory.
    TooLarge,
}

/// The planner of one run.
#[derive(Clone, Debug)]
pub struct Planner {
    devices: Devices,
    speeds: Vec<u64>,
    /// Steps of one kind, training or not, each with every worker's report.
    steps: Vec<Vec<Report>>,
    /// The kind of step that has run once already, so that its caches are warm.
    warm: Option<bool>,
    /// Why the workers stay, while their shares are still being weighed.
    kept: Option<String>,
    trials: u32,
    has_kept_for_training: bool,
}

impl Planner {
    /// A planner for `workers` with even shares.
    pub fn new(devices: Devices, workers: usize) -> Self {
        Self {
            devices,
            speeds: vec![1; workers],
            steps: vec![],
            warm: None,
            kept: None,
            trials: 0,
            has_kept_for_training: false,
        }
    }

    /// Takes in the first call of a model, with or without gradients. Returns whether to measure
    /// afresh.
    ///
    /// A GPU that is given up is gone for good, so one that has paid in training is kept whatever
    /// comes later. Cores stay with the lead, so there each new model has its say.
    pub fn begin(&mut self, has_gradients: bool) -> bool {
        let is_final = self.has_kept_for_training && self.devices == Devices::Gpu;
        let begins = self.trials == 0 || (has_gradients && !is_final);
        if begins {
            (self.steps, self.warm, self.kept) = (vec![], None, None);
            self.trials += 1;
        }
        begins
    }

    /// Sheds CPU workers if the host can't give each another `needed` bytes, as each has its own
    /// gradients and optimizer state.
    pub fn check_host(&self, available: u64, needed: u64) -> Option<Decision> {
        let needed = needed.saturating_mul(self.speeds.len() as u64).saturating_add(HOST_RESERVE);
        (self.devices != Devices::Gpu && available < needed).then(|| {
            let (needed, available) = (format_size(needed), format_size(available));
            alone(format!("together they need {needed} more host memory, and {available} is free"))
        })
    }

    /// Takes in a step: one report from each worker, the lead's first.
    pub fn observe(&mut self, reports: Vec<Report>) -> Advice {
        let trains = reports[0].trains;
        if self.warm.replace(trains) != Some(trains) {
            (self.steps, self.kept) = (vec![], None);
            return Advice::Measure;
        }
        self.steps.push(reports);
        match self.kept.take() {
            Some(why) => self.share_out(why),
            None if self.has_seen_enough(trains) => Advice::Rehearse,
            None => Advice::Measure,
        }
    }

    fn has_seen_enough(&self, trains: bool) -> bool {
        let (count, seconds) = (self.steps.len(), seconds(&self.steps));
        // An evaluation may come before the training that the workers are for.
        match (self.devices, trains) {
            (Devices::Cpu { .. }, true) => count >= 6 || (count >= 2 && seconds >= 0.5),
            (Devices::Cpu { .. }, false) => count >= 256 || (count >= 2 && seconds >= 3.0),
            (Devices::Gpu, true) => count >= 4 && seconds >= 3.0,
            (Devices::Gpu, false) => count >= 4 && seconds >= 30.0,
        }
    }

    /// Takes in the rehearsal that [`Advice::Rehearse`] asked for.
    pub fn rehearsed(&mut self, rehearsal: Rehearsal) -> Advice {
        let (step, workers) = (self.typical_step(), self.speeds.len());
        let fits = |kept| self.steps.last().is_none_or(|reports| balance::fits_on(kept, reports));
        if rehearsal == Rehearsal::TooLarge {
            return self.share_out("the whole batch would not fit on one".to_owned());
        }
        // Cores that don't divide evenly would lie idle.
        let is_even = |kept| self.devices == Devices::Gpu || workers.is_multiple_of(kept);
        let fewer: Vec<_> = (1..workers)
            .filter(|&kept| is_even(kept) && fits(kept))
            .map(|kept| (kept, self.step_on(kept, &step, rehearsal)))
            .collect();
        let fastest = fewer.iter().map(|&(_, seconds)| seconds).fold(step.wall, f64::min);
        let margin = if self.devices == Devices::Gpu { GPU_MARGIN } else { 1.0 };
        let chosen = fewer.iter().find(|&&(_, seconds)| seconds <= margin * fastest);
        let Some(&(count, seconds)) = chosen.or(fewer.last()) else {
            return self.share_out("the whole batch would not fit on fewer".to_owned());
        };

        let time = |seconds| format_duration(Duration::from_secs_f64(seconds));
        let why = format!(
            "a step takes {} on {workers}, of which {} is exchange, and about {} on {}",
            time(step.wall),
            time(step.exchange),
            time(seconds),
            if count == 1 { "one".to_owned() } else { count.to_string() },
        );
        if chosen.is_none() {
            return self.share_out(why);
        }
        if let Devices::Cpu { threads_gained } = &mut self.devices {
            *threads_gained = (*threads_gained * count as f64 / workers as f64).max(1.0);
        }
        self.speeds = vec![1; count];
        self.settle(why)
    }

    /// The lead's mean step, leaving out the longest, which may hold a save or a compilation.
    fn typical_step(&self) -> Report {
        let mut steps: Vec<_> = self.steps.iter().map(|reports| reports[0]).collect();
        steps.sort_by(|a, b| a.wall.total_cmp(&b.wall));
        steps.truncate(steps.len().saturating_sub(1).max(1));
        let mean = |part: fn(&Report) -> f64| {
            steps.iter().map(part).sum::<f64>().max(0.0) / steps.len().max(1) as f64
        };
        Report {
            wall: mean(|step| step.wall),
            operations: mean(|step| step.operations),
            rows: mean(|step| step.rows),
            loading: mean(|step| step.loading),
            exchange: mean(|step| step.exchange),
            ..Report::default()
        }
    }

    /// The seconds that a step would take on the first `kept` workers.
    fn step_on(&self, kept: usize, step: &Report, rehearsal: Rehearsal) -> f64 {
        let (workers, kept) = (self.speeds.len() as f64, kept as f64);
        let batch = self.speeds.iter().sum::<u64>() as f64 / self.speeds[0] as f64;
        // How many times faster each would be, by the threads that it gains.
        let speed = |kept: f64| match self.devices {
            Devices::Cpu { threads_gained } => {
                1.0 + THREAD_GAIN * ((threads_gained / kept).max(1.0) - 1.0)
            }
            Devices::Gpu => 1.0,
        };
        let on_one = match rehearsal {
            Rehearsal::Took(times) if times.is_finite() => times.max(0.0),
            _ => batch / speed(1.0),
        };
        // Linear in the rows. A device that a small share leaves idle does better than that.
        let growth = 1.0 + (on_one - 1.0) * (workers / kept - 1.0) / (workers - 1.0);
        // As the bytes that each sends in a ring. Latency falls faster.
        let exchange = step.exchange * (1.0 - 1.0 / kept) / (1.0 - 1.0 / workers);
        let divided = step.operations + step.rows + step.loading;
        let repeated = (step.wall - divided - step.exchange).max(0.0);
        let rows = batch / kept;
        let unrehearsed = (step.rows * rows + repeated) / speed(kept);
        step.operations * growth + unrehearsed + step.loading * rows + exchange
    }

    fn share_out(&mut self, mut why: String) -> Advice {
        let Some(shift) = balance::weigh(&self.speeds, &self.steps) else {
            self.kept = Some(why);
            return Advice::Measure;
        };
        if let balance::Shift::To { speeds, because } = shift {
            self.speeds = speeds;
            why = format!("{why}; {because}");
        }
        self.settle(why)
    }

    fn settle(&mut self, why: String) -> Advice {
        self.has_kept_for_training |= self.warm == Some(true);
        Advice::Settle(Decision { speeds: self.speeds.clone(), why })
    }
}

/// How many of the `wanted` CPU workers to start with `available` bytes of host memory.
pub fn affordable_workers(wanted: usize, available: u64) -> usize {
    let affordable = available.saturating_sub(HOST_RESERVE) / HOST_BYTES_PER_WORKER;
    wanted.min(usize::try_from(affordable).unwrap_or(usize::MAX)).max(1)
}

fn alone(why: String) -> Decision {
    Decision { speeds: vec![1], why }
}

fn seconds(steps: &[Vec<Report>]) -> f64 {
    steps.iter().map(|reports| reports[0].wall).sum()
}
