//! A worker's side of the record: it counts in memory, and writes a span a few times a second.

use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{env, fs, process};

use crate::span::micros;
use crate::{Event, Log, Span, Times};

/// The variable in which the launcher names the run's folder.
pub const FOLDER_VARIABLE: &str = "ABREAST_RUN_FOLDER";

/// A span ends with the first step after this long.
const INTERVAL: Duration = Duration::from_millis(250);
/// Or when it holds this part of all steps so far, so that a short run is seen in detail.
const DETAIL: u64 = 32;

/// What a stretch of time is spent on. Time in no phase is compute.
///
/// Phases nest, and the inner one gets the time; but `Data` and `Saving` keep all of theirs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// A model's forward or backward. This is compute that more workers would share.
    Model,
    /// A collective.
    Exchange,
    /// Waiting for a batch.
    Data,
    /// A part of the model that every worker computes in full.
    Whole,
    /// Saving a checkpoint.
    Saving,
    /// abreast's own work: planning operations, wrapping their results, and its guards.
    Own,
}

/// The beginning of a phase.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    at: Instant,
    /// In `compute` it has the model's time alone.
    spent: Times,
}

/// Records one worker. With no run to record, or after a failed write, it does nothing.
///
/// Dropping it writes the last steps.
#[derive(Debug, Default)]
pub struct Recorder(Mutex<Option<Meter>>);

#[derive(Debug)]
struct Meter {
    log: Option<Log>,
    pid: u32,
    leads: bool,
    /// Since the process began.
    spent: Times,
    steps_taken: u64,
    /// The step under way, with the latest readings of memory.
    current: Span,
    /// The finished steps that are not written yet.
    finished: Span,
    finished_from: Mark,
    finished_to: Mark,
    gauged_at: Instant,
}

impl Recorder {
    /// The recorder of the worker that `abreast run` has started in this process, if it has.
    pub fn from_environment() -> Self {
        let rank = env::var("ABREAST_RANK").ok().and_then(|rank| rank.parse().ok());
        let device = env::var("ABREAST_DEVICE").unwrap_or_else(|_| "cpu".to_owned());
        match (env::var_os(FOLDER_VARIABLE), rank) {
            (Some(folder), Some(rank)) => Self::new(folder.as_ref(), rank, &device),
            _ => Self::default(),
        }
    }

    /// Records worker `rank` into a run's folder.
    pub fn new(folder: &Path, rank: usize, device: &str) -> Self {
        let log = Log::open(folder, Some(rank)).ok();
        let mark = Mark { at: Instant::now(), spent: Times::default() };
        let mut meter = Meter {
            log,
            pid: process::id(),
            leads: rank == 0,
            spent: mark.spent,
            steps_taken: 0,
            current: Span::default(),
            finished: Span::default(),
            finished_from: mark,
            finished_to: mark,
            gauged_at: mark.at,
        };
        meter.write(mark.at, Event::Worker { pid: meter.pid, device: device.to_owned() });
        Self(Mutex::new(Some(meter)))
    }

    /// Whether anything is being recorded.
    pub fn is_on(&self) -> bool {
        self.with(|_| ()).is_some()
    }

    /// Begins a phase. One that is never ended is as if it had not begun.
    pub fn begin(&self) -> Mark {
        Mark { spent: self.with(|meter| meter.spent).unwrap_or_default(), at: Instant::now() }
    }

    /// Ends a phase.
    pub fn end(&self, mark: Mark, phase: Phase) {
        self.with(|meter| meter.end(mark, phase));
    }

    /// Runs `work` as a phase.
    pub fn spend<R>(&self, phase: Phase, work: impl FnOnce() -> R) -> R {
        let mark = self.begin();
        let result = work();
        self.end(mark, phase);
        result
    }

    /// Says, before an exchange ends, how much of it went on waiting for the others to come.
    pub fn waited(&self, time: Duration) {
        self.with(|meter| meter.spent.slowest += time.as_secs_f64());
    }

    /// Says, before a phase ends, how much of it was abreast's own work, which it then loses.
    ///
    /// This is for slivers too short to be phases. No more is taken than the step under way has
    /// left, so those that were measured before it began cannot make it longer than it was.
    pub fn spent_on_its_own(&self, time: Duration) {
        self.with(|Meter { spent, finished_to: step, .. }| {
            let left = step.at.elapsed().as_secs_f64() - (spent.total() - step.spent.total());
            spent.own += time.as_secs_f64().min(left.max(0.0));
        });
    }

    /// Says that of the waiting for others since `mark`, up to `time` was for one that loaded data.
    pub fn waited_for_data(&self, mark: Mark, time: Duration) {
        self.with(|Meter { spent, .. }| {
            let moved = (spent.slowest - mark.spent.slowest).clamp(0.0, time.as_secs_f64());
            (spent.slowest, spent.data) = (spent.slowest - moved, spent.data + moved);
        });
    }

    /// Counts a collective on tensors of `bytes`.
    pub fn exchanged(&self, bytes: u64) {
        self.with(|Meter { current, .. }| {
            current.collectives += 1;
            current.bytes = current.bytes.saturating_add(bytes);
        });
    }

    /// Counts a batch of `samples` in the step under way, of which this worker has `rows`.
    pub fn trained_on(&self, samples: u64, rows: u64) {
        self.with(|Meter { current, .. }| {
            current.samples = current.samples.saturating_add(samples);
            current.rows = current.rows.saturating_add(rows);
        });
    }

    /// Ends a step. A few times a second it returns true, to ask for [`Recorder::device_memory`].
    pub fn step(&self) -> bool {
        self.with(Meter::step).unwrap_or(false)
    }

    /// Says how many bytes this worker holds on its GPU.
    pub fn device_memory(&self, bytes: u64) {
        self.with(|meter| meter.current.device_memory = Some(bytes));
    }

    /// Records an event of the whole run. All workers may call it: the lead's copy is kept.
    pub fn event(&self, event: Event) {
        self.with(|meter| {
            if let Event::Resumed { step, .. } = event {
                meter.flush();
                meter.current.step = step;
            }
            if meter.leads {
                meter.write(Instant::now(), event);
            }
        });
    }

    /// Writes the steps that have finished. Call it before ending the process without a drop.
    pub fn flush(&self) {
        self.with(Meter::flush);
    }

    fn with<R>(&self, action: impl FnOnce(&mut Meter) -> R) -> Option<R> {
        let mut meter = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        meter.as_mut().filter(|meter| meter.log.is_some()).map(action)
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.flush();
    }
}

impl Meter {
    fn end(&mut self, mark: Mark, phase: Phase) {
        // A step may have ended inside the phase. The time before that is accounted for.
        let mark = if mark.at < self.finished_to.at { self.finished_to } else { mark };
        if matches!(phase, Phase::Data | Phase::Saving) {
            self.spent = mark.spent;
        }
        let nested = self.spent.total() - mark.spent.total();
        *match phase {
            Phase::Model => &mut self.spent.compute,
            Phase::Exchange => &mut self.spent.exchange,
            Phase::Data => &mut self.spent.data,
            Phase::Whole => &mut self.spent.whole,
            Phase::Saving => &mut self.spent.saving,
            Phase::Own => &mut self.spent.own,
        } += (mark.at.elapsed().as_secs_f64() - nested).max(0.0);
    }

    fn step(&mut self) -> bool {
        let now = Instant::now();
        self.steps_taken += 1;
        let should_gauge = self.steps_taken == 1 || now - self.gauged_at >= INTERVAL;
        if should_gauge {
            (self.current.memory, self.gauged_at) = (resident_bytes().unwrap_or(0), now);
        }
        let Span { step, memory, device_memory, .. } = self.current;
        let step = step.saturating_add(1);
        let next = Span { step, memory, device_memory, ..Span::default() };
        self.finished.extend(&Span {
            step,
            count: 1,
            ..std::mem::replace(&mut self.current, next)
        });
        self.finished_to = Mark { at: now, spent: self.spent };
        let is_long = now - self.finished_from.at >= INTERVAL;
        if is_long || self.finished.count * DETAIL >= self.steps_taken {
            self.flush();
        }
        should_gauge
    }

    fn flush(&mut self) {
        if self.finished.count == 0 {
            return;
        }
        let to = self.finished_to;
        let from = std::mem::replace(&mut self.finished_from, to);
        let mut seconds = to.spent.with(&from.spent, |to, from| (to - from).max(0.0));
        let in_model = micros(seconds.compute);
        seconds.compute += ((to.at - from.at).as_secs_f64() - seconds.total()).max(0.0);
        let span = Span {
            first: self.steps_taken == 1,
            seconds: seconds.map(micros),
            in_model,
            ..std::mem::take(&mut self.finished)
        };
        self.write(to.at, Event::Steps(span));
    }

    fn write(&mut self, at: Instant, event: Event) {
        // A forked child is no worker.
        let is_own = self.pid == process::id();
        self.log.take_if(|log| !is_own || log.write_at(at, event).is_err());
    }
}

fn resident_bytes() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.trim_end_matches("kB").trim().parse::<u64>().ok()? << 10)
}
