//! One process's log: a file of JSON Lines that only it writes, and that stays under a size.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Instant, SystemTime};

use crate::span::micros;
use crate::{Entry, Event};

/// The version of the format. New events and fields leave it as it is: readers pass over those.
pub const VERSION: u32 = 1;
/// The size at which a log is thinned.
pub const LOG_BYTES: u64 = 1 << 20;

/// A command line or an error's text may have a token in it.
const OWNER_ONLY: u32 = 0o600;
const MOST_SPANS: usize = 1000;
const SPAN_BYTES: usize = 360 << 10;
const MODEL_BYTES: usize = 360 << 10;
const NOTE_BYTES: usize = 64 << 10;

/// The name of a worker's log, or of the launcher's.
pub(crate) fn file_name(worker: Option<usize>) -> String {
    worker.map_or("events.jsonl".to_owned(), |rank| format!("events-{rank}.jsonl"))
}

/// The entries of a log, and how many of its lines are broken or of an unknown kind.
pub(crate) fn parse(bytes: &[u8]) -> (Vec<Entry>, usize) {
    let lines: Vec<_> = bytes.split(|&byte| byte == b'\n').filter(|l| !l.is_empty()).collect();
    let entries: Vec<_> = lines.iter().filter_map(|l| serde_json::from_slice(l).ok()).collect();
    let skipped = lines.len() - entries.len();
    (entries, skipped)
}

/// A log that is being written.
#[derive(Debug)]
pub struct Log {
    path: PathBuf,
    file: File,
    bytes: u64,
    /// Times follow the steady clock from here, so setting the date does not disorder them.
    opened: (Instant, f64),
}

impl Log {
    /// Opens the log of a worker in a run's folder, or the launcher's. A restart adds to it.
    pub fn open(folder: &Path, worker: Option<usize>) -> io::Result<Self> {
        let path = folder.join(file_name(worker));
        let file = File::options().create(true).append(true).mode(OWNER_ONLY).open(&path)?;
        let date = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let mut log =
            Self { path, bytes: file.metadata()?.len(), file, opened: (Instant::now(), date) };
        if log.bytes == 0 {
            log.write(Event::Log { version: VERSION })?;
        } else if !fs::read(&log.path)?.ends_with(b"\n") {
            log.append(b"\n")?;
        }
        Ok(log)
    }

    /// Adds an event that has just happened.
    pub fn write(&mut self, event: Event) -> io::Result<()> {
        self.write_at(Instant::now(), event)
    }

    pub(crate) fn write_at(&mut self, at: Instant, mut event: Event) -> io::Result<()> {
        event.clip();
        let time = micros(self.opened.1 + (at - self.opened.0).as_secs_f64());
        self.append(&line(&Entry { event, time }))?;
        if self.bytes > LOG_BYTES { self.thin() } else { Ok(()) }
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.bytes += bytes.len() as u64;
        self.file.write_all(bytes)
    }

    /// Replaces the file in one rename, so a reader or a kill meets the old one or the new.
    fn thin(&mut self) -> io::Result<()> {
        let entries = drop_excess(merge_spans(parse(&fs::read(&self.path)?).0));
        let bytes: Vec<_> = entries.iter().flat_map(line).collect();
        let draft = self.path.with_extension("draft");
        let mut file = File::options()
            .create(true)
            .write(true)
            .truncate(true)
            .mode(OWNER_ONLY)
            .open(&draft)?;
        file.write_all(&bytes)?;
        fs::rename(draft, &self.path)?;
        (self.file, self.bytes) = (file, bytes.len() as u64);
        Ok(())
    }
}

fn line(entry: &Entry) -> Vec<u8> {
    let mut line = Vec::with_capacity(320);
    serde_json::to_writer(&mut line, entry).expect("an entry has only strings for keys");
    line.push(b'\n');
    line
}

/// Merges neighbours into spans of about equal length, so the whole run keeps one resolution.
fn merge_spans(entries: Vec<Entry>) -> Vec<Entry> {
    let seconds = entries.iter().map(|entry| match &entry.event {
        Event::Steps(span) => span.seconds.total(),
        _ => 0.0,
    });
    // Any two neighbours that stay apart are longer than this together.
    let longest = 2.0 * seconds.sum::<f64>() / MOST_SPANS as f64;
    let mut merged: Vec<Entry> = Vec::new();
    let mut open = None;
    for entry in entries {
        if let Event::Steps(next) = &entry.event {
            if let Some(Entry { event: Event::Steps(span), time }) = open.map(|at| &mut merged[at])
                && span.leads_to(next)
                && span.seconds.total() + next.seconds.total() <= longest
            {
                span.extend(next);
                *time = entry.time;
                continue;
            }
            open = Some(merged.len());
        }
        merged.push(entry);
    }
    merged
}

/// Gives each kind of event a budget, which goes to its earliest and its latest entries.
fn drop_excess(mut entries: Vec<Entry>) -> Vec<Entry> {
    let mut models = HashSet::new();
    entries.reverse();
    entries.retain(|entry| match &entry.event {
        Event::Model { name, .. } => models.insert(name.clone()),
        _ => true,
    });
    entries.reverse();

    let mut kept = vec![false; entries.len()];
    for backwards in [false, true] {
        let mut left = [SPAN_BYTES, MODEL_BYTES, NOTE_BYTES, NOTE_BYTES].map(|bytes| bytes / 2);
        for turn in 0..entries.len() {
            let at = if backwards { entries.len() - 1 - turn } else { turn };
            let budget = match entries[at].event {
                Event::Steps(_) => &mut left[0],
                Event::Model { .. } => &mut left[1],
                Event::Note { .. } => &mut left[2],
                _ => &mut left[3],
            };
            let bytes = line(&entries[at]).len();
            if !kept[at] && bytes <= *budget {
                (kept[at], *budget) = (true, *budget - bytes);
            }
        }
    }
    entries.into_iter().zip(kept).filter_map(|(entry, kept)| kept.then_some(entry)).collect()
}
