//! The one owner of an attempt's state: events go in, and actions come out.
//!
//! It does no I/O and reads no clock, so its tests are lists of events. When a worker fails, the
//! others are not killed at once. Those that wait for it wake with an error and leave by
//! themselves, saving on the way if they can; the rest get a little time to reach that point.

use std::time::Duration;

use abreast_comm::board::Doing;
use abreast_core::units::format_duration;
use signal_hook::consts::{
    SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2,
};

use super::ending::{Ending, Fate, Worker};
use super::event::{Event, Status};
use super::signals;
use super::watchdog::{Alarm, Reason};
use crate::{Exit, say};

/// For a worker to notice a fault, or to meet the same one and print what led up to it.
const TIME_TO_NOTICE: Duration = Duration::from_secs(3);
/// For one that has noticed to run its exit handlers, or for one that checkpoints to end its step.
const TIME_TO_LEAVE: Duration = Duration::from_secs(20);
/// For one that is writing a checkpoint, or is inside `torch.save`.
const TIME_TO_SAVE: Duration = Duration::from_secs(600);
/// When many workers are late, they are nearly always at the same line.
const MOST_STACKS: usize = 2;
/// Follows a request to stop, which a stopped worker could not act on.
const WAKE: Action = Action::SignalGroup { signal: SIGCONT };

/// What the supervisor wants done.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Wake whoever waits for this worker.
    MarkGone {
        rank: usize,
    },
    /// Free this worker's device.
    Release {
        rank: usize,
    },
    /// Signal one worker's process.
    Signal {
        rank: usize,
        signal: i32,
    },
    /// Signal the workers and their children, as a terminal would.
    SignalGroup {
        signal: i32,
    },
    /// Stop the workers and the launcher until the shell continues them.
    Pause,
    ShowStack {
        rank: usize,
    },
    Warn(String),
    Say(String),
}

#[derive(Debug)]
pub struct Supervisor {
    workers: Vec<Worker>,
    /// The ranks that went wrong, in the order in which that became known.
    troubled: Vec<usize>,
    troubled_since: Option<Duration>,
    /// The first signal that asked the run to stop.
    asked: Option<i32>,
    interrupted: bool,
    abandoned: bool,
}

impl Supervisor {
    pub fn new(workers: usize) -> Self {
        Self {
            workers: vec![Worker::default(); workers],
            troubled: Vec::new(),
            troubled_since: None,
            asked: None,
            interrupted: false,
            abandoned: false,
        }
    }

    /// Takes in an event. `now` counts from the start, and stands still while the run is paused.
    pub fn handle(&mut self, event: Event, now: Duration) -> Vec<Action> {
        match event {
            Event::Started { rank } => {
                self.workers[rank].fate = Fate::Running;
                self.asked.map(|signal| Action::Signal { rank, signal }).into_iter().collect()
            }
            Event::Failing { rank, report } => {
                self.note_trouble(rank, Status::Code(report.code), now);
                self.workers[rank].report = Some(report);
                vec![Action::MarkGone { rank }]
            }
            Event::Exited { rank, status } => self.exited(rank, status, now),
            Event::Alarm(alarm) => self.alarmed(alarm, now),
            Event::Signalled { signal } => self.signalled(signal),
            Event::Tick { doing } => self.ticked(&doing, now),
        }
    }

    /// Whether there is nothing more to wait for.
    pub fn is_over(&self) -> bool {
        let is_left = |worker: &Worker| matches!(worker.fate, Fate::Running | Fate::Dismissed);
        // The lead starts the others, so if it is gone, those that have not started never will.
        let lead_gone = matches!(self.workers[0].fate, Fate::Exited(_) | Fate::Removed);
        self.abandoned || (lead_gone && !self.workers.iter().any(is_left))
    }

    pub fn ending(&self) -> Ending {
        if self.abandoned {
            return Ending::Abandoned;
        }
        Ending::of(&self.workers, &self.troubled, self.asked)
    }

    fn exited(&mut self, rank: usize, status: Status, now: Duration) -> Vec<Action> {
        let mut actions = vec![Action::MarkGone { rank }, Action::Release { rank }];
        if self.workers[rank].fate == Fate::Dismissed {
            self.workers[rank].fate = Fate::Removed;
            return actions;
        }
        self.workers[rank].fate = Fate::Exited(status);
        if status != Status::SUCCESS {
            let is_news = self.troubled.is_empty() && self.asked.is_none();
            if is_news && matches!(status, Status::Signal(_)) && self.running().next().is_some() {
                actions.push(Action::Say(format!("lost worker {rank}; stopping the others")));
            }
            self.note_trouble(rank, status, now);
        }
        actions
    }

    fn note_trouble(&mut self, rank: usize, status: Status, now: Duration) {
        if !self.troubled.contains(&rank) {
            self.troubled.push(rank);
        }
        // A worker that leaves because it was asked to is no reason to hurry the others.
        let was_asked = |signal| status.exit() == Exit::signalled(signal);
        if status.exit() != Exit::SUSPENDED && !self.asked.is_some_and(was_asked) {
            self.troubled_since.get_or_insert(now);
        }
    }

    fn signalled(&mut self, signal: i32) -> Vec<Action> {
        match signal {
            SIGTSTP => vec![Action::Pause],
            SIGINT if self.interrupted => {
                self.abandoned = true;
                vec![]
            }
            SIGINT => {
                self.interrupted = true;
                self.asked.get_or_insert(signal);
                let line = "asked the workers to stop; Ctrl-C again kills them";
                vec![Action::SignalGroup { signal }, WAKE, Action::Say(line.to_owned())]
            }
            // Not to the whole group: a worker needs its loader processes to finish its step.
            SIGTERM | SIGUSR1 | SIGUSR2 => {
                let mut actions: Vec<_> =
                    self.running().map(|rank| Action::Signal { rank, signal }).collect();
                if signal != SIGUSR2 && self.asked.is_none() {
                    self.asked = Some(signal);
                    let name = signals::name(signal);
                    actions
                        .extend([WAKE, Action::Say(format!("{name}: asked the workers to stop"))]);
                }
                actions
            }
            SIGHUP | SIGQUIT => {
                self.asked.get_or_insert(signal);
                vec![Action::SignalGroup { signal }, WAKE]
            }
            _ => vec![Action::SignalGroup { signal }],
        }
    }

    fn alarmed(&mut self, alarm: Alarm, now: Duration) -> Vec<Action> {
        let (Alarm::Suspected(holdup) | Alarm::TimedOut(holdup) | Alarm::Cleared(holdup)) = &alarm;
        let ranks: Vec<_> = self.running().filter(|rank| holdup.ranks.contains(rank)).collect();
        // After a fault, the deadlines for leaving apply instead.
        // After Ctrl-C, a worker that has left a meeting still seems to wait there.
        let is_leaving = self.interrupted && !matches!(alarm, Alarm::TimedOut(_));
        if self.troubled_since.is_some() || is_leaving || ranks.is_empty() {
            return vec![];
        }
        let (who, time) = (say::workers(&ranks), format_duration(holdup.lasted));
        let has = if ranks.len() == 1 { "has" } else { "have" };
        let line = match (&alarm, holdup.reason) {
            (Alarm::Cleared(_), _) => {
                return vec![Action::Say(format!("{who} went on after {time}"))];
            }
            (_, Reason::Stopped) => {
                format!("{who} {has} been stopped by a signal for {time}, so the run hangs")
            }
            (_, Reason::OnDevice) => format!(
                "{who} {has} waited for {time} for an exchange between the GPUs, which may be \
                 hung; `nvidia-smi` and NCCL_DEBUG=WARN may tell why"
            ),
            (_, Reason::Late) => {
                format!("{who} {has} kept the others waiting for {time}, and may be hung")
            }
        };
        let mut actions = vec![Action::Warn(line)];
        actions.extend(ranks.iter().take(MOST_STACKS).map(|&rank| Action::ShowStack { rank }));
        if matches!(alarm, Alarm::TimedOut(_)) {
            for rank in ranks {
                self.note_trouble(rank, Status::Signal(SIGKILL), now);
                self.workers[rank].hung = true;
                actions.extend([self.dismiss(rank), Action::MarkGone { rank }]);
            }
        }
        actions
    }

    fn ticked(&mut self, doing: &[Doing], now: Duration) -> Vec<Action> {
        for (worker, doing) in self.workers.iter_mut().zip(doing) {
            worker.step = doing.step;
        }
        let Some(since) = self.troubled_since else { return vec![] };
        let is_overdue = |&rank: &usize| {
            let (doing, has_noticed) = (doing[rank], self.workers[rank].report.is_some());
            let allowed = match doing {
                Doing { saving: true, .. } => TIME_TO_SAVE,
                _ if has_noticed || doing.step.is_some() => TIME_TO_LEAVE,
                _ => TIME_TO_NOTICE,
            };
            now - since > allowed
        };
        let overdue: Vec<_> = self.running().filter(is_overdue).collect();
        overdue.into_iter().map(|rank| self.dismiss(rank)).collect()
    }

    fn dismiss(&mut self, rank: usize) -> Action {
        self.workers[rank].fate = Fate::Dismissed;
        Action::Signal { rank, signal: SIGKILL }
    }

    pub fn running(&self) -> impl Iterator<Item = usize> {
        (0..self.workers.len()).filter(|&rank| self.workers[rank].fate == Fate::Running)
    }
}

#[cfg(test)]
mod tests {
    use abreast_core::message::{Kind, Report};
    use proptest::prelude::*;

    use super::super::ending::Cause;
    use super::super::watchdog::Holdup;
    use super::*;

    const KILLED: Status = Status::Signal(SIGKILL);

    fn after(events: impl IntoIterator<Item = Event>) -> Supervisor {
        let mut supervisor = Supervisor::new(3);
        for event in (0..3).map(|rank| Event::Started { rank }).chain(events) {
            supervisor.handle(event, Duration::ZERO);
        }
        supervisor
    }

    fn fails(rank: usize, kind: Kind, code: u8) -> [Event; 2] {
        let report = Report { kind, code, text: format!("from {rank}"), signature: String::new() };
        [Event::Failing { rank, report }, Event::Exited { rank, status: Status::Code(code) }]
    }

    fn killed_at(supervisor: &mut Supervisor, doing: [Doing; 3], seconds: u64) -> Vec<usize> {
        let tick = Event::Tick { doing: doing.into() };
        let rank = |action| match action {
            Action::Signal { rank, signal: SIGKILL } => rank,
            other => panic!("{other:?} on a tick"),
        };
        supervisor.handle(tick, Duration::from_secs(seconds)).into_iter().map(rank).collect()
    }

    proptest! {
        #[test]
        fn the_lost_worker_is_blamed_in_whatever_order_the_news_comes(
            order in Just([0, 1, 2]).prop_shuffle(),
            lost in 0_usize..3,
        ) {
            let news = |rank| match rank == lost {
                true => vec![Event::Exited { rank, status: KILLED }],
                false => fails(rank, Kind::Echo, 1).into(),
            };
            let supervisor = after(order.into_iter().flat_map(news));
            prop_assert!(supervisor.is_over());
            let Ending::Failed(fault) = supervisor.ending() else { panic!("no fault") };
            prop_assert_eq!((fault.ranks, fault.cause), (vec![lost], Cause::Died(KILLED)));
        }
    }

    #[test]
    fn a_survivor_that_saves_outlasts_one_that_has_not_noticed() {
        let mut supervisor = after([Event::Exited { rank: 2, status: KILLED }]);
        let idle = Doing::default();
        let doing = [Doing { saving: true, ..idle }, idle, idle];
        assert!(killed_at(&mut supervisor, doing, 2).is_empty());
        assert_eq!(killed_at(&mut supervisor, doing, 6), [1]);
        assert!(killed_at(&mut supervisor, doing, 500).is_empty());
        assert_eq!(killed_at(&mut supervisor, doing, 601), [0]);
    }

    #[test]
    fn workers_that_the_supervisor_kills_are_not_blamed() {
        let mut supervisor = after(fails(1, Kind::Error, 1));
        for rank in killed_at(&mut supervisor, Default::default(), 6) {
            supervisor.handle(Event::Exited { rank, status: KILLED }, Duration::from_secs(6));
        }
        assert!(supervisor.is_over());
        assert!(matches!(supervisor.ending(), Ending::Failed(fault) if fault.ranks == [1]));
    }

    #[test]
    fn followers_that_obey_a_signal_do_not_hurry_the_lead() {
        let asked = [Event::Signalled { signal: SIGTERM }];
        let followers = [1, 2].into_iter().flat_map(|rank| fails(rank, Kind::Exit, 75));
        let mut supervisor = after(asked.into_iter().chain(followers));
        assert!(killed_at(&mut supervisor, Default::default(), 10_000).is_empty());
        for event in fails(0, Kind::Exit, 75) {
            supervisor.handle(event, Duration::ZERO);
        }
        let text = "from 0".to_owned();
        assert_eq!(supervisor.ending(), Ending::Finished { exit: Exit::SUSPENDED, text });
    }

    #[test]
    fn nobody_is_suspected_of_hanging_after_ctrl_c() {
        let holdup =
            Holdup { ranks: vec![0], reason: Reason::Late, lasted: Duration::from_secs(10) };
        let alarm = || Event::Alarm(Alarm::Suspected(holdup.clone()));
        assert!(!after([]).handle(alarm(), Duration::ZERO).is_empty());
        let mut interrupted = after([Event::Signalled { signal: SIGINT }]);
        assert!(interrupted.handle(alarm(), Duration::ZERO).is_empty());
    }

    #[test]
    fn a_follower_that_leaves_well_frees_its_device_and_the_run_goes_on() {
        let mut supervisor = after([]);
        let left = Event::Exited { rank: 2, status: Status::SUCCESS };
        assert!(supervisor.handle(left, Duration::ZERO).contains(&Action::Release { rank: 2 }));
        assert!(killed_at(&mut supervisor, Default::default(), 10_000).is_empty());
        assert!(!supervisor.is_over());
    }
}
