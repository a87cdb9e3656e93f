//! What can happen to a run, as the supervisor hears of it.

use std::fmt;

use abreast_comm::board::Doing;
use abreast_core::message::Report;
use rustix::process::WaitStatus;
use serde::{Deserialize, Serialize};

use super::signals;
use super::watchdog::Alarm;
use crate::Exit;

/// One thing that happened.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A worker's process exists.
    Started { rank: usize },
    /// A worker's script has ended badly, and its process is about to exit.
    Failing { rank: usize, report: Report },
    /// A worker's process has exited.
    Exited { rank: usize, status: Status },
    /// The watchdog has seen workers hold up the run.
    Alarm(Alarm),
    /// The launcher got a signal.
    Signalled { signal: i32 },
    /// Time has passed. Carries what the workers are doing, by rank.
    Tick { doing: Vec<Doing> },
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    Code(u8),
    Signal(i32),
}

impl Status {
    pub const SUCCESS: Self = Self::Code(0);

    pub fn exit(self) -> Exit {
        match self {
            Self::Code(code) => Exit(code),
            Self::Signal(signal) => Exit::signalled(signal),
        }
    }
}

impl From<WaitStatus> for Status {
    fn from(status: WaitStatus) -> Self {
        let code = || Self::Code(status.exit_status().unwrap_or(1) as u8);
        status.terminating_signal().map_or_else(code, Self::Signal)
    }
}

/// Completes "worker 2 ...".
impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(f, "exited with code {code}"),
            Self::Signal(signal) => write!(f, "was killed by {}", signals::name(signal)),
        }
    }
}
