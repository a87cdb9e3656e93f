//! Finds the cause of an attempt's end, among the echoes that one fault sets off.

use abreast_core::message::{Kind, Report};
use signal_hook::consts::{SIGHUP, SIGINT, SIGKILL, SIGTERM};

use super::event::Status;
use crate::Exit;

/// Set while the seed is not the user's choice. A script whose checkpoint has another seed exits
/// with this text and that seed, as its set-up has already drawn from the wrong one.
pub const SEED_REQUEST: (&str, &str) = ("ABREAST_SEED_REQUEST", "start again with --seed ");

/// What the supervisor knows of one worker.
#[derive(Clone, Debug, Default)]
pub struct Worker {
    pub fate: Fate,
    pub report: Option<Report>,
    pub step: Option<u64>,
    pub hung: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fate {
    #[default]
    Unborn,
    Running,
    Exited(Status),
    /// The supervisor has killed it.
    Dismissed,
    /// It has exited since the supervisor killed it, so its status tells nothing.
    Removed,
}

impl Worker {
    fn status(&self) -> Option<Status> {
        match (&self.report, self.fate) {
            // An exit handler, or a failure to flush, has the last word on the code.
            (_, Fate::Exited(status @ Status::Code(1..))) | (None, Fate::Exited(status)) => {
                Some(status)
            }
            (report, _) => report.as_ref().map(|report| Status::Code(report.code)),
        }
    }

    fn cause(&self) -> Cause {
        let status = self.status().unwrap_or(Status::Signal(SIGKILL));
        match self.report.clone() {
            _ if self.hung => Cause::Hung,
            Some(report) => Cause::Reported(Report { code: status.exit().0, ..report }),
            None => Cause::Died(status),
        }
    }
}

/// How an attempt ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The script ended by its own choice, or when asked to. `text` is what Python would print.
    Finished {
        exit: Exit,
        text: String,
    },
    /// The script is to be started again with the seed of its checkpoint.
    WantsSeed(u32),
    /// A second Ctrl-C killed the workers.
    Abandoned,
    Failed(Fault),
}

/// The first real fault of an attempt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// The workers that had this fault, in order. There is at least one.
    pub ranks: Vec<usize>,
    pub workers: usize,
    pub cause: Cause,
    pub step: Option<u64>,
    /// The run had been asked to stop.
    pub unwanted: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    Reported(Report),
    /// It exited, or was killed, with no report.
    Died(Status),
    /// It exited with 0 while the others still needed it.
    LeftEarly {
        echo: Report,
    },
    Hung,
}

impl Cause {
    /// The lower, the likelier that it caused the others. Among equals, the earliest did.
    fn remoteness(&self) -> Kind {
        match self {
            Self::Reported(report) if report.kind > Kind::Exit => report.kind,
            _ => Kind::Error,
        }
    }

    fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Reported(a), Self::Reported(b)) => {
                (a.kind, a.code, &a.signature) == (b.kind, b.code, &b.signature)
            }
            _ => self == other,
        }
    }

    pub fn exit(&self) -> Exit {
        match self {
            Self::Reported(report) | Self::LeftEarly { echo: report } => Exit(report.code),
            Self::Died(status) => status.exit(),
            Self::Hung => Exit::HUNG,
        }
    }
}

impl Ending {
    /// `troubled` lists the ranks that went wrong, earliest first. `asked` is a signal to stop.
    pub fn of(workers: &[Worker], troubled: &[usize], asked: Option<i32>) -> Self {
        let obeyed = |cause: &Cause| {
            cause.exit() == Exit::SUSPENDED || Some(cause.exit()) == asked.map(Exit::signalled)
        };
        let causes = troubled.iter().map(|&rank| (rank, workers[rank].cause()));
        // Among workers that obeyed, one that has saved speaks for all, or else the lowest rank.
        let order = |(rank, cause): &(usize, Cause)| {
            let obedient = obeyed(cause).then_some((cause.exit() != Exit::SUSPENDED, *rank));
            (cause.remoteness(), obedient)
        };
        let Some((first, cause)) = causes.clone().min_by_key(order) else {
            return Self::Finished { exit: Exit::SUCCESS, text: String::new() };
        };
        let mut ranks: Vec<_> =
            causes.filter(|(_, other)| other.is_like(&cause)).map(|(rank, _)| rank).collect();
        ranks.sort_unstable();
        let step = workers[first].step;
        let mut cause = workers[ranks[0]].cause();

        // Followers that a run has shed have exited with 0.
        let stayed = workers.iter().filter(|w| w.status() != Some(Status::SUCCESS)).count();
        let is_common = ranks[0] == 0 && ranks.len() == stayed;
        match &cause {
            Cause::Reported(report)
                if obeyed(&cause) || (report.kind == Kind::Exit && is_common) =>
            {
                let seed = report.text.strip_prefix(SEED_REQUEST.1);
                return match (seed.and_then(|seed| seed.trim().parse().ok()), asked) {
                    (Some(seed), None) => Self::WantsSeed(seed),
                    (Some(_), Some(signal)) => {
                        Self::Finished { exit: Exit::signalled(signal), text: String::new() }
                    }
                    (None, _) => Self::Finished { exit: cause.exit(), text: report.text.clone() },
                };
            }
            Cause::Died(_) if obeyed(&cause) => {
                return Self::Finished { exit: cause.exit(), text: String::new() };
            }
            Cause::Reported(echo) if echo.kind == Kind::Echo => {
                let left = workers.iter().position(|w| w.status() == Some(Status::SUCCESS));
                if let Some(rank) = left {
                    (ranks, cause) = (vec![rank], Cause::LeftEarly { echo: echo.clone() });
                }
            }
            _ => {}
        }
        Self::Failed(Fault {
            ranks,
            workers: workers.len(),
            cause,
            step,
            unwanted: asked.is_some(),
        })
    }
}

impl Fault {
    /// Whether this is the `earlier` fault again, so that another attempt would meet it too.
    ///
    /// A hang, or a kill from outside, says nothing about the script.
    pub fn repeats(&self, earlier: &Self) -> bool {
        let is_external = matches!(
            self.cause,
            Cause::Hung | Cause::Died(Status::Signal(SIGKILL | SIGTERM | SIGINT | SIGHUP))
        );
        !is_external && self.step == earlier.step && self.cause.is_like(&earlier.cause)
    }
}
