//! What a worker tells its launcher, as one line of JSON each.
//!
//! A program may be older than its launcher, so add to these types, but never rename or remove.

use serde::{Deserialize, Serialize};

/// A line from a worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    /// The lead has forked this worker.
    Forked {
        /// Its process.
        pid: i32,
    },
    /// Its script has ended badly, and its process is about to exit.
    Failing(Report),
}

/// How a script ended, in its worker's words.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// In which way.
    pub kind: Kind,
    /// The code that the process will exit with.
    pub code: u8,
    /// What Python would have printed.
    pub text: String,
    /// The same for two errors of one type that were raised at the same lines.
    pub signature: String,
}

/// The ways for a script to end badly, from the most telling to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// It raised an error.
    Error,
    /// It called `sys.exit` with a code other than 0.
    Exit,
    /// It found that the workers no longer do the same thing.
    OutOfStep,
    /// It found that another worker had gone: an echo of that one's fault.
    Echo,
}
