//! `list`, `show` and `verify`. None takes the folder's lock, so all work beside a live run.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use abreast_core::units::{format_duration, format_size};
use abreast_store::{Checkpoint, Error, Value};
use serde_json::json;

use super::{PROGRESS, brief, failure, newest, object, print, print_table, printable};
use crate::{Exit, Failure, say};

/// `list` reads checkpoints up to this size in full, and checks only the sizes of larger ones.
const QUICK_TO_READ: u64 = 256 << 20;

#[derive(clap::Args)]
pub struct ListArgs {
    /// A folder of checkpoints
    path: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct ShowArgs {
    /// A checkpoint, or a folder whose newest good one is meant
    path: PathBuf,
    /// Show only this object, such as `model`
    #[arg(long, value_name = "NAME")]
    object: Option<String>,
}

#[derive(clap::Args)]
pub struct VerifyArgs {
    /// Checkpoints, or folders of them
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

struct Entry {
    path: PathBuf,
    checkpoint: Option<Checkpoint>,
    /// Whether all of it has been read, or what is wrong with it.
    verified: Result<bool, Error>,
}

impl Entry {
    /// `None` for one that a live run has pruned meanwhile.
    fn examine(path: PathBuf, read_up_to: u64) -> Option<Self> {
        let (checkpoint, verified) = match Checkpoint::open(&path) {
            Ok(found) => {
                let verified = match bytes(&found) <= read_up_to {
                    true => found.load().map(|_| true),
                    false => found.check_sizes().map(|()| false),
                };
                (Some(found), verified)
            }
            Err(error) => (None, Err(error)),
        };
        (verified.is_ok() || path.exists()).then_some(Self { path, checkpoint, verified })
    }

    fn status(&self) -> &'static str {
        match self.verified {
            Ok(true) => "ok",
            Ok(false) => "unverified",
            Err(Error::Damaged { .. }) => "damaged",
            Err(Error::NewerFormat { .. }) => "newer format",
            Err(_) => "unreadable",
        }
    }

    fn to_json(&self) -> serde_json::Value {
        let found = self.checkpoint.as_ref();
        let saved_at = found.and_then(|c| c.saved_at().duration_since(SystemTime::UNIX_EPOCH).ok());
        json!({
            "path": self.path.to_string_lossy(),
            "step": found.map(Checkpoint::step),
            "epoch": found.and_then(Checkpoint::epoch),
            "saved_at": saved_at.map(|since| since.as_secs()),
            "bytes": found.map(bytes),
            "status": self.status(),
            "problem": self.verified.as_ref().err().map(Error::summary),
        })
    }

    fn to_row(&self) -> [String; 6] {
        let cell = |read: fn(&Checkpoint) -> Option<String>| {
            self.checkpoint.as_ref().and_then(read).unwrap_or_else(|| "-".to_owned())
        };
        let cause = self.verified.as_ref().err().and_then(std::error::Error::source);
        [
            name(&self.path),
            cell(|found| Some(found.step().to_string())),
            cell(|found| found.epoch().map(|epoch| epoch.to_string())),
            cell(|found| Some(age(found))),
            cell(|found| Some(format_size(bytes(found)))),
            self.status().to_owned() + &cause.map(|why| format!(": {why}")).unwrap_or_default(),
        ]
    }
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).display().to_string()
}

fn bytes(checkpoint: &Checkpoint) -> u64 {
    checkpoint.objects().map(|(_, bytes)| bytes).fold(0, u64::saturating_add)
}

fn age(checkpoint: &Checkpoint) -> String {
    match checkpoint.saved_at().elapsed() {
        Ok(age) if age.as_secs() >= 2 * 86_400 => format!("{} days ago", age.as_secs() / 86_400),
        Ok(age) if age.as_secs() >= 2 => format!("{} ago", format_duration(age)),
        _ => "just now".to_owned(),
    }
}

pub fn list(args: &ListArgs) -> Result<Exit, Failure> {
    let paths = match Checkpoint::find(&args.path) {
        Err(error @ Error::NoCheckpoint { .. }) if args.path.is_dir() => {
            say::note(error);
            Vec::new()
        }
        found => found.map_err(failure)?,
    };
    let entries: Vec<_> =
        paths.into_iter().filter_map(|path| Entry::examine(path, QUICK_TO_READ)).collect();
    if args.json {
        print(format_args!(
            "{:#}",
            entries.iter().map(Entry::to_json).collect::<serde_json::Value>()
        ));
    } else if !entries.is_empty() {
        let mut rows = vec![["NAME", "STEP", "EPOCH", "SAVED", "SIZE", "STATUS"].map(String::from)];
        rows.extend(entries.iter().map(Entry::to_row));
        print_table("", &rows);
    }
    Ok(Exit::SUCCESS)
}

pub fn verify(args: &VerifyArgs) -> Result<Exit, Failure> {
    let found: Result<Vec<_>, _> = args.paths.iter().map(|path| Checkpoint::find(path)).collect();
    let paths = found.map_err(failure)?.concat();
    let (mut good, mut errors) = (0, Vec::new());
    for entry in paths.into_iter().filter_map(|path| Entry::examine(path, u64::MAX)) {
        print(printable(format_args!("{}: {}", entry.path.display(), entry.status())));
        match entry.verified {
            Ok(_) => good += 1,
            Err(error) => errors.push(error),
        }
    }
    let Some(last) = errors.last() else { return Ok(Exit::SUCCESS) };
    let hint = match last {
        Error::Damaged { .. } if good > 0 => Some("a run resumes from the newest good one"),
        Error::Damaged { .. } => Some("use an earlier checkpoint, or a copy of this one"),
        other => other.hint(),
    };
    let all = say::count(good + errors.len(), "checkpoint");
    let failed = Failure::new(format!("{} of {all} cannot be used", errors.len()));
    let failed = errors.iter().map(Error::summary).map(printable).fold(failed, Failure::cause);
    Err(hint.into_iter().fold(failed, Failure::hint))
}

pub fn show(args: &ShowArgs) -> Result<Exit, Failure> {
    let (checkpoint, state) = newest(&args.path)?;
    if let Some(name) = &args.object {
        object(&checkpoint, &state, name)?;
    }
    let epoch = state.epoch.map(|epoch| format!(", epoch {epoch}")).unwrap_or_default();
    print(printable(checkpoint.path().display()));
    print(format_args!(
        "step {}{epoch}, saved {}, {}, format version {}",
        state.step,
        age(&checkpoint),
        format_size(bytes(&checkpoint)),
        checkpoint.version()
    ));
    for ((name, value), (_, bytes)) in state.objects.iter().zip(checkpoint.objects()) {
        if args.object.as_ref().map_or(name != PROGRESS, |wanted| name == wanted) {
            let tensors = value.leaves().iter().filter(|(_, leaf)| is_tensor(leaf)).count();
            let size =
                if tensors > 0 { format!(", {}", format_size(bytes)) } else { String::new() };
            print(format_args!("\n{name}: {}{size}", say::count(tensors, "tensor")));
            let mut rows = Vec::new();
            add_rows(&mut rows, "", value);
            print_table("  ", &rows);
        }
    }
    Ok(Exit::SUCCESS)
}

fn is_tensor(value: &Value) -> bool {
    matches!(value, Value::Tensor(_))
}

/// A row for each leaf, except that a list of plain values, such as a history, takes only one.
fn add_rows(rows: &mut Vec<[String; 2]>, path: &str, value: &Value) {
    let below = |step: String| if path.is_empty() { step } else { format!("{path}.{step}") };
    let is_plain = |item: &Value| !matches!(item, Value::Dict(_) | Value::Tensor(_));
    match value {
        Value::Dict(entries) if !entries.is_empty() => {
            for (key, item) in entries {
                let key = if let Value::Str(text) = key { text.clone() } else { key.to_string() };
                add_rows(rows, &below(key), item);
            }
        }
        Value::List(items) | Value::Tuple(items) if !items.iter().all(is_plain) => {
            for (index, item) in items.iter().enumerate() {
                add_rows(rows, &below(index.to_string()), item);
            }
        }
        _ => rows.push([path.to_owned(), brief(value)]),
    }
}
