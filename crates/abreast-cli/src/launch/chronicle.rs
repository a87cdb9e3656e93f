//! The launcher's part of a run's record, and the lines with which a run ends.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use abreast_devices::machine;
use abreast_record::{Event, FOLDER_VARIABLE, Log, Record, Summary};

use super::Program;
use super::ending::{Cause, Fault};
use crate::{Exit, Failure, figures, say};

/// Keeps nothing if there is no folder. A log that cannot be written never stops a run.
#[derive(Debug)]
pub struct Chronicle {
    log: Option<Log>,
    folder: Option<PathBuf>,
}

impl Chronicle {
    pub fn open(folder: Option<&Path>, program: &Program, seed: u32) -> Self {
        // The script may change its working directory.
        let folder = folder.and_then(|folder| std::path::absolute(folder).ok());
        let log = folder.as_ref().and_then(|folder| Log::open(folder, None).ok());
        let mut chronicle = Self { log, folder };
        chronicle.begin(program, seed);
        chronicle
    }

    /// Called again if the run takes the seed of its checkpoint.
    pub fn begin(&mut self, program: &Program, seed: u32) {
        self.write(Event::Run {
            command: format!("{program:#}"),
            executable: !program.is_python(),
            directory: env::current_dir().unwrap_or_default().display().to_string(),
            host: machine::name(),
            pid: std::process::id(),
            seed,
            abreast: env!("CARGO_PKG_VERSION").to_owned(),
        });
    }

    /// Returns the variable that tells the workers where to record, or that they are not to.
    pub fn attempt(&mut self, workers: usize, place: &str) -> (OsString, Option<OsString>) {
        self.write(Event::Attempt { workers, place: place.to_owned() });
        (FOLDER_VARIABLE.into(), self.folder.clone().map(Into::into))
    }

    pub fn fault(&mut self, fault: &Fault, failure: &Failure) {
        let detail = match &fault.cause {
            Cause::Reported(report) | Cause::LeftEarly { echo: report } => &report.text,
            Cause::Died(_) | Cause::Hung => "",
        };
        let message = failure.summary().replace(" with the error above", "");
        self.write(Event::Fault { workers: fault.ranks.clone(), message, detail: detail.into() });
    }

    /// After a failure there is no summary, so that the error has the last word.
    pub fn close(mut self, outcome: &Result<Exit, Failure>) {
        let (Ok(Exit(code)) | Err(Exit(code))) = outcome.as_ref().copied().map_err(Failure::code);
        self.write(Event::End { code });
        if let (Ok(_), Some(folder)) = (outcome, &self.folder)
            && let Ok(record) = Record::read(folder)
            && let Some(summary) = Summary::of(&record)
        {
            figures::closing_lines(&record, &summary).into_iter().for_each(say::note);
            let name = folder.file_name().unwrap_or_default().display();
            say::note(format_args!("for more: abreast report {name}"));
        }
    }

    fn write(&mut self, event: Event) {
        self.log.take_if(|log| log.write(event).is_err());
    }
}
