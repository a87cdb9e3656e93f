//! Tells a hang from a long step.
//!
//! Time alone proves nothing: validation may keep all workers busy for an hour. A hang is when some
//! workers wait at a collective for another that has no excuse, when a worker is stopped, or when a
//! GPU doesn't finish a collective.

use std::collections::VecDeque;
use std::time::Duration;

use abreast_comm::Attendance;
use abreast_comm::board::Doing;

const LEAST_PATIENCE: Duration = Duration::from_secs(10);
/// Before their first meeting workers load libraries and data, each at its own pace.
const FIRST_PATIENCE: Duration = Duration::from_secs(30);
const STEPS_OF_PATIENCE: u32 = 10;
const STEPS_REMEMBERED: usize = 31;

/// What the running workers are seen to do at one moment.
#[derive(Clone, Debug, Default)]
pub struct Sighting {
    pub attendance: Attendance,
    /// The ranks that a signal has stopped.
    pub stopped: Vec<usize>,
    /// The ranks whose GPUs are still in a collective.
    pub on_device: Vec<usize>,
    pub doing: Vec<Doing>,
}

/// Workers that hold up the run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holdup {
    pub ranks: Vec<usize>,
    pub reason: Reason,
    pub lasted: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Stopped,
    OnDevice,
    Late,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Alarm {
    /// It has lasted far longer than steps do.
    Suspected(Holdup),
    /// It has outlasted `--hang-timeout`.
    TimedOut(Holdup),
    /// A suspected holdup is over.
    Cleared(Holdup),
}

#[derive(Debug, Default)]
pub struct Watchdog {
    timeout: Option<Duration>,
    meetings: u64,
    progressed_at: Option<Duration>,
    /// The latest times between one sign of progress and the next.
    steps: VecDeque<Duration>,
    /// A wait that has ended by itself once is likely to come again.
    longest_false_alarm: Duration,
    current: Option<Suspicion>,
}

#[derive(Debug)]
struct Suspicion {
    holdup: Holdup,
    since: Duration,
    is_told: bool,
}

impl Watchdog {
    pub fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, ..Self::default() }
    }

    pub fn observe(&mut self, sighting: Sighting, now: Duration) -> Option<Alarm> {
        let Sighting { attendance, stopped, on_device, doing } = sighting;
        let progressed = self.note_progress(attendance.meetings, now);
        let is_excused = doing.iter().any(|d| d.alone || d.prompting || d.saving);
        let is_stopped = !stopped.is_empty();
        let (reason, ranks) = match () {
            () if is_stopped => (Reason::Stopped, stopped),
            () if !on_device.is_empty() => (Reason::OnDevice, on_device),
            () if is_excused => (Reason::Late, vec![]),
            () => (Reason::Late, attendance.late),
        };

        let is_over = |old: &mut Suspicion| match old.holdup.reason {
            Reason::Stopped => !is_stopped,
            _ => progressed || ranks.is_empty(),
        };
        if let Some(Suspicion { holdup, is_told: true, .. }) = self.current.take_if(is_over) {
            if holdup.reason != Reason::Stopped {
                self.longest_false_alarm = self.longest_false_alarm.max(holdup.lasted);
            }
            return Some(Alarm::Cleared(holdup));
        }
        if ranks.is_empty() {
            return None;
        }

        let (since, was_told) = self.current.take().map_or((now, false), |s| (s.since, s.is_told));
        let holdup = Holdup { ranks, reason, lasted: now - since };
        if self.timeout.is_some_and(|timeout| holdup.lasted >= timeout) {
            return Some(Alarm::TimedOut(holdup));
        }
        let patience = if is_stopped { LEAST_PATIENCE } else { self.patience() };
        let is_told = was_told || holdup.lasted >= patience;
        self.current = Some(Suspicion { holdup: holdup.clone(), since, is_told });
        (is_told && !was_told).then_some(Alarm::Suspected(holdup))
    }

    fn note_progress(&mut self, meetings: u64, now: Duration) -> bool {
        let progressed = std::mem::replace(&mut self.meetings, meetings) != meetings;
        if progressed && let Some(before) = self.progressed_at.replace(now) {
            self.steps.truncate(STEPS_REMEMBERED - 1);
            self.steps.push_front(now - before);
        }
        progressed
    }

    fn patience(&self) -> Duration {
        let mut steps = Vec::from(self.steps.clone());
        steps.sort_unstable();
        let median = steps.get(steps.len().saturating_sub(1) / 2).copied().unwrap_or_default();
        let least = if self.meetings == 0 { FIRST_PATIENCE } else { LEAST_PATIENCE };
        least.max(median * STEPS_OF_PATIENCE).max(self.longest_false_alarm * 2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Shows a watchdog one sighting a second.
    struct Trial {
        watchdog: Watchdog,
        second: u64,
        meetings: u64,
    }

    impl Trial {
        fn after_steps(seconds_each: u64, timeout: Option<u64>) -> Self {
            let watchdog = Watchdog::new(timeout.map(Duration::from_secs));
            let mut trial = Self { watchdog, second: 0, meetings: 0 };
            for _ in 0..5 {
                trial.meetings += 1;
                assert_eq!(trial.watch(seconds_each, Sighting::default()), []);
            }
            trial
        }

        fn watch(&mut self, seconds: u64, mut sighting: Sighting) -> Vec<Alarm> {
            sighting.attendance.meetings = self.meetings;
            let tick = |_| {
                self.second += 1;
                self.watchdog.observe(sighting.clone(), Duration::from_secs(self.second))
            };
            (0..seconds).filter_map(tick).collect()
        }
    }

    fn late(rank: usize) -> Sighting {
        Sighting { attendance: Attendance { meetings: 0, late: vec![rank] }, ..Sighting::default() }
    }

    fn holdup(rank: usize, seconds: u64) -> Holdup {
        Holdup { ranks: vec![rank], reason: Reason::Late, lasted: Duration::from_secs(seconds) }
    }

    #[test]
    fn a_late_worker_is_named_once_and_cleared_when_it_comes() {
        let mut trial = Trial::after_steps(1, None);
        assert_eq!(trial.watch(41, late(2)), [Alarm::Suspected(holdup(2, 10))]);
        trial.meetings += 1;
        assert_eq!(trial.watch(1, Sighting::default()), [Alarm::Cleared(holdup(2, 40))]);
        assert_eq!(trial.watch(60, late(2)), [], "the same wait again is no news");
    }

    #[test]
    fn a_busy_gpu_is_a_hang_only_once_the_hosts_stop_meeting() {
        let mut trial = Trial::after_steps(1, Some(3));
        let busy = Sighting { on_device: vec![1], ..Sighting::default() };
        for _ in 0..20 {
            trial.meetings += 1;
            assert_eq!(trial.watch(1, busy.clone()), []);
        }
        let stuck = Holdup { reason: Reason::OnDevice, ..holdup(1, 3) };
        assert_eq!(trial.watch(3, busy), [Alarm::TimedOut(stuck)]);
    }

    #[test]
    fn slow_steps_earn_more_patience() {
        let alarms = Trial::after_steps(30, None).watch(400, late(1));
        assert_eq!(alarms, [Alarm::Suspected(holdup(1, 300))]);
    }

    #[test]
    fn the_timeout_counts_from_when_the_wait_began() {
        let mut trial = Trial::after_steps(1, Some(3));
        assert_eq!(trial.watch(1000, Sighting::default()), [], "all are busy, none waits");
        assert_eq!(trial.watch(4, late(1)), [Alarm::TimedOut(holdup(1, 3))]);
    }

    #[test]
    fn an_excuse_holds_for_any_time_unless_the_worker_is_stopped() {
        let mut trial = Trial::after_steps(1, Some(3));
        let in_once =
            Sighting { doing: vec![Doing { alone: true, ..Doing::default() }], ..late(0) };
        assert_eq!(trial.watch(1000, in_once.clone()), []);
        let alarms = trial.watch(4, Sighting { stopped: vec![0], ..in_once });
        assert_eq!(alarms, [Alarm::TimedOut(Holdup { reason: Reason::Stopped, ..holdup(0, 3) })]);
    }
}
