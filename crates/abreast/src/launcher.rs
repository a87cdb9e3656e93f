//! A worker's ties to `abreast run`: its place, its row on the board, its record and its last words.
//!
//! Inherited descriptors are opened again through `/proc`. That takes no ownership of a number
//! which may, in a process that only inherited the variables, belong to something else.

use std::env;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::os::fd::AsFd;
use std::str::FromStr;

use abreast_comm::Group;
use abreast_comm::board::Row;
use abreast_core::message::{Kind, Message, Report};
use abreast_record::Recorder;

use crate::{Error, Result};

/// How a program ended, if not well.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Error,
    OutOfStep,
    /// Another worker was lost, whose fault is the one to show.
    Echo,
    Suspended,
}

impl Ending {
    pub fn code(self) -> u8 {
        const EX_TEMPFAIL: u8 = 75;
        if self == Self::Suspended { EX_TEMPFAIL } else { 1 }
    }

    fn kind(self) -> Kind {
        match self {
            Self::Error => Kind::Error,
            Self::OutOfStep => Kind::OutOfStep,
            Self::Echo => Kind::Echo,
            Self::Suspended => Kind::Exit,
        }
    }
}

/// With no launcher, all that it is told is dropped.
#[derive(Debug, Default)]
pub struct Launcher {
    /// Keeps the launcher from taking a wait for a hang.
    pub row: Row,
    messages: Option<File>,
    /// Feeds `abreast top` and `abreast report`.
    pub recorder: Recorder,
    pub has_gpu: bool,
}

impl Launcher {
    /// This process's group and launcher, or `None` if it was started alone.
    pub fn connect() -> Result<Option<(Group, Self)>> {
        let Some(rank) = number("ABREAST_RANK")? else { return Ok(None) };
        let variable = "ABREAST_GROUP_FD";
        let segment = inherited(variable, true)?;
        let segment = segment.ok_or(Error::Environment { variable, why: "is not set".into() })?;
        let group = Group::join(segment.as_fd(), rank).map_err(|error| Error::Environment {
            variable,
            why: format!("names a group that cannot be joined: {error}"),
        })?;
        let board = inherited("ABREAST_BOARD_FD", true)?;
        // The board only sharpens the launcher's messages.
        let row = board.and_then(|board| Row::open(board.as_fd(), rank).ok()).unwrap_or_default();
        let messages = inherited("ABREAST_MESSAGES_FD", false)?;
        let has_gpu = env::var_os("ABREAST_DEVICE").is_some_and(|device| device == "cuda");
        let recorder = Recorder::from_environment();
        Ok(Some((group, Self { row, messages, recorder, has_gpu })))
    }

    /// Hands `text` to the launcher, which shows one copy of the first fault, or else prints it.
    pub fn report(&self, ending: Ending, text: &str) {
        let report = serde_json::json!(Message::Failing(Report {
            kind: ending.kind(),
            code: ending.code(),
            text: format!("{text}\n"),
            signature: text.to_owned(),
        }));
        let send = |mut pipe: &File| pipe.write_all(format!("{report}\n").as_bytes()).ok();
        if self.messages.as_ref().and_then(send).is_none() {
            say(text);
        }
    }
}

/// Prints a line to standard error. Unlike `eprintln!`, it survives a closed pipe.
pub fn say(line: &str) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

/// The seed that the launcher or the user chose, or else a new one.
pub fn seed() -> Result<u64> {
    Ok(number("ABREAST_SEED")?.unwrap_or_else(|| RandomState::new().hash_one(())))
}

/// A line for each thing that this run was asked for, and that only PyTorch scripts do.
pub fn unmet_requests() -> impl Iterator<Item = String> {
    let is = |variable, wanted| env::var(variable).is_ok_and(|value| value == wanted);
    let has = |variable| env::var_os(variable).is_some();
    let (exact, apart) = ("this run stays exact", "this process is a run of its own");
    [
        (is("ABREAST_BATCH_NORM", "local"), "`--batch-norm local`", exact),
        (is("ABREAST_DRAWS", "independent"), "`--draws independent`", exact),
        (has("ABREAST_PINNED_PLAN"), "`--plan`", "the shares stay equal"),
        // Under srun or torchrun, `abreast run` gives its process a device, but no group.
        (has("ABREAST_DEVICE") && !has("ABREAST_RANK"), "joining another launcher's job", apart),
    ]
    .into_iter()
    .filter(|&(is_asked, ..)| is_asked)
    .map(|(_, request, instead)| format!("{request} is for PyTorch scripts only; {instead}"))
}

pub fn number<T: FromStr>(variable: &'static str) -> Result<Option<T>> {
    let Some(text) = env::var_os(variable) else { return Ok(None) };
    let parsed = text.to_str().and_then(|text| text.trim().parse().ok());
    let why = || format!("is {text:?}, which is no whole number from 0 up");
    parsed.map(Some).ok_or_else(|| Error::Environment { variable, why: why() })
}

fn inherited(variable: &'static str, read: bool) -> Result<Option<File>> {
    let Some(descriptor) = number::<u32>(variable)? else { return Ok(None) };
    let opened = File::options().read(read).write(true).open(format!("/proc/self/fd/{descriptor}"));
    opened.map(Some).map_err(|error| Error::Environment {
        variable,
        why: format!("names descriptor {descriptor}, which cannot be opened: {error}"),
    })
}
