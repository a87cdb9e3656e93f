//! Finds this user's recorded runs.

use std::path::{Path, PathBuf};

use abreast_record::{Entry, Event, ReadError, Record, Summary};
use serde_json::{Value, json};

use crate::launch::{is_running, runs_dir};
use crate::{Exit, Failure, figures, say};

/// A run's folder, and what has been read from it.
#[derive(Clone, Debug)]
pub struct Run {
    pub folder: PathBuf,
    pub record: Record,
    pub state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Running,
    Finished,
    /// By a signal, or after saving for one.
    Stopped,
    Failed,
    /// The launcher ended without a word.
    Killed,
}

impl State {
    pub fn word(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Finished => "finished",
            Self::Stopped => "stopped",
            Self::Failed => "failed",
            Self::Killed => "killed",
        }
    }
}

/// How a run was started. It is blank if that line of the log is lost.
#[derive(Clone, Copy, Debug, Default)]
pub struct Start<'a> {
    pub command: &'a str,
    pub directory: &'a str,
    pub host: &'a str,
    pub pid: u32,
    pub seed: u32,
}

impl Run {
    pub fn read(folder: &Path) -> Result<Self, ReadError> {
        Self::read_with(folder, Record::read)
    }

    fn read_with(
        folder: &Path,
        read: fn(&Path) -> Result<Record, ReadError>,
    ) -> Result<Self, ReadError> {
        // The lock comes first, as the launcher writes its last event before it lets go.
        let is_running = is_running(folder);
        let record = read(folder)?;
        let ends_in_fault =
            matches!(record.launcher[..], [.., Entry { event: Event::Fault { .. }, .. }, _]);
        let state = match record.exit_code().map(Exit) {
            None if is_running => State::Running,
            None => State::Killed,
            Some(Exit::SUCCESS) => State::Finished,
            Some(Exit::SUSPENDED | Exit(129..)) if !ends_in_fault => State::Stopped,
            Some(_) => State::Failed,
        };
        Ok(Self { folder: folder.to_owned(), record, state })
    }

    pub fn name(&self) -> String {
        figures::one_line(&self.folder.file_name().unwrap_or_default().to_string_lossy())
    }

    pub fn start(&self) -> Start<'_> {
        let start = self.record.launcher.iter().rev().find_map(|entry| match &entry.event {
            Event::Run { command, directory, host, pid, seed, .. } => {
                Some(Start { command, directory, host, pid: *pid, seed: *seed })
            }
            _ => None,
        });
        start.unwrap_or_default()
    }

    /// When the latest attempt began, how many workers it has left, and what they run on.
    pub fn attempt(&self) -> (f64, usize, &str) {
        let unknown = (0.0, self.record.workers.len(), "");
        self.record.happenings().iter().fold(unknown, |known, entry| match &entry.event {
            Event::Attempt { workers, place } => (entry.time, *workers, place),
            Event::Decision { workers, .. } => (known.0, *workers, known.2),
            _ => known,
        })
    }

    pub fn faults(&self) -> usize {
        let entries = self.record.launcher.iter();
        entries.filter(|entry| matches!(entry.event, Event::Fault { .. })).count()
    }

    /// What `--json` prints of a run.
    pub fn json(&self, summary: Option<&Summary>) -> Value {
        let (started, latest) = self.record.period();
        let Start { command, directory, host, pid, seed } = self.start();
        json!({
            "name": self.name(),
            "folder": self.folder.to_string_lossy(),
            "command": command,
            "directory": directory,
            "host": host,
            "pid": pid,
            "seed": seed,
            "state": self.state.word(),
            "exit_code": self.record.exit_code(),
            "started": started,
            "seconds": latest - started,
            "workers": self.attempt().1,
            "faults": self.faults(),
            "summary": summary,
            "advice": summary.map(|summary| summary.advice(&self.record)),
        })
    }

    /// `3 workers on CPU`.
    pub fn crew(&self) -> String {
        match self.attempt() {
            (_, workers, "") => say::count(workers, "worker"),
            (_, workers, place) => format!("{} on {place}", say::count(workers, "worker")),
        }
    }
}

/// The runs with only their launchers' logs read, newest first.
pub fn outlines() -> Vec<Run> {
    let folders = runs_dir().and_then(|runs| runs.read_dir().ok()).into_iter().flatten().flatten();
    let mut runs: Vec<_> = folders
        .filter_map(|folder| Run::read_with(&folder.path(), Record::read_outline).ok())
        .collect();
    runs.sort_by(|a, b| b.record.period().0.total_cmp(&a.record.period().0));
    runs
}

/// The run that `wanted` names, by its folder, a log in it, or a part of its name; or the newest.
pub fn find(wanted: Option<&Path>) -> Result<Run, Failure> {
    let folder = match wanted {
        Some(path) if path.exists() && path.extension().is_some_and(|end| end == "jsonl") => {
            fs_err::canonicalize(path)?.with_file_name("")
        }
        Some(path) if path.is_dir() => fs_err::canonicalize(path)?,
        _ => by_name(wanted.map(Path::to_string_lossy).as_deref())?,
    };
    Run::read(&folder).map_err(|error| {
        let hint = match error {
            ReadError::Newer(..) => "upgrade abreast",
            _ => "name the folder that `abreast run` printed, or no run for the newest",
        };
        Failure::from(error).within("cannot read the run's record").hint(hint)
    })
}

fn by_name(wanted: Option<&str>) -> Result<PathBuf, Failure> {
    let runs = outlines();
    let place = runs_dir().unwrap_or_default();
    let Some(wanted) = wanted else {
        return runs.first().map(|run| run.folder.clone()).ok_or_else(|| {
            Failure::new("there is no run to report on")
                .cause(format!("`{}` has no recorded run", place.display()))
                .hint("start one with `abreast run SCRIPT`")
        });
    };
    let list = |runs: &[&Run]| {
        let line =
            |run: &&Run| format!("\n  {}  {}", run.name(), figures::one_line(run.start().command));
        runs.iter().take(5).map(line).collect::<String>()
    };
    match runs.iter().filter(|run| run.name().contains(wanted)).collect::<Vec<_>>()[..] {
        [run] => Ok(run.folder.clone()),
        [] if place.join(wanted).is_dir() => Ok(place.join(wanted)),
        [] => Err(Failure::new(format!("there is no run `{wanted}`"))
            .cause(format!(
                "it is no folder, and no run in `{}` has it in its name",
                place.display()
            ))
            .hint(match runs.is_empty() {
                true => "start one with `abreast run SCRIPT`".to_owned(),
                false => format!("the newest runs are:{}", list(&runs.iter().collect::<Vec<_>>())),
            })),
        ref several => Err(Failure::usage(format!("`{wanted}` names {} runs", several.len()))
            .hint(format!("give more of the name; the newest are:{}", list(several)))),
    }
}
