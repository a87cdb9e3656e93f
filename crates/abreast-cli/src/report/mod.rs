//! `abreast report`: a run's record as one HTML page, as a trace for Perfetto, or as JSON.

mod events;
mod overview;
mod timeline;
mod trace;
mod tree;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use abreast_record::Summary;
use maud::html;

use crate::page::{self, Tone};
use crate::runs::{self, Run, State};
use crate::{Exit, Failure, figures, say};

/// The CSS class of each part of `Times`.
const PARTS: [&str; 7] = ["compute", "exchange", "data", "slowest", "whole", "saving", "own"];

const EXAMPLES: &str = "\
Examples:
  abreast report                     The newest run, even one that is still going
  abreast report x7Qa -o slow.html   The run with this in its name
  abreast report --trace run.json    For Perfetto
  abreast report --json              The figures, for a program";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A run's folder, or a part of its name [default: the newest run]
    run: Option<PathBuf>,

    /// Where to write; `-` is standard output [default: abreast-RUN.html]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Write a trace for Perfetto instead of the page [default: abreast-RUN.trace.json]
    #[arg(long, value_name = "FILE", num_args = 0..=1)]
    trace: Option<Option<PathBuf>>,

    /// Print the figures as JSON instead
    #[arg(long, conflicts_with_all = ["output", "trace"])]
    json: bool,
}

pub fn main(mut args: Args) -> Result<Exit, Failure> {
    if let (None, Some(word)) = (&args.run, &mut args.trace) {
        args.run = word.take_if(|word| names_a_run(word));
    }
    let run = runs::find(args.run.as_deref())?;
    let summary = Summary::of(&run.record);
    if args.json {
        let _ = writeln!(std::io::stdout(), "{}", run.json(summary.as_ref()));
        return Ok(Exit::SUCCESS);
    }
    if args.run.is_none() {
        let start = run.start();
        let [command, directory] = [start.command, start.directory].map(figures::one_line);
        say::note(format_args!("the newest run is `{command}`, in {directory}"));
    }
    let named = |ending| PathBuf::from(format!("abreast-{}.{ending}", run.name()));
    let (trace, page) = match args.trace {
        None => (None, Some(args.output.unwrap_or_else(|| named("html")))),
        Some(None) => (Some(args.output.unwrap_or_else(|| named("trace.json"))), None),
        Some(file) => (file, args.output),
    };
    if let Some(path) = trace {
        deliver(&path, &trace::json(&run).to_string())?;
    }
    if let Some(path) = page {
        deliver(&path, &render(&run, summary.as_ref()))?;
    }
    Ok(Exit::SUCCESS)
}

/// Whether the word after `--trace` is the run, and not the file to write.
fn names_a_run(word: &Path) -> bool {
    let is_bare = word.parent() == Some(Path::new("")) && word != Path::new("-");
    word.is_dir() || word.extension().map_or(is_bare, |ending| ending == "jsonl")
}

fn deliver(path: &Path, text: &str) -> Result<(), Failure> {
    page::write(path, text)?;
    if path != Path::new("-") {
        let path = std::path::absolute(path)?;
        let _ = writeln!(std::io::stdout(), "{}", path.display());
    }
    Ok(())
}

fn render(run: &Run, summary: Option<&Summary>) -> String {
    let tone = match run.state {
        State::Finished => Tone::Good,
        State::Running | State::Stopped => Tone::Doubtful,
        State::Failed | State::Killed => Tone::Bad,
    };
    let start = run.start();
    let mut facts = vec![date(run.record.period().0), run.crew()];
    if !start.command.is_empty() {
        facts.push(format!("seed {}", start.seed));
        facts.push(format!("{}:{}", start.host, start.directory));
    }
    facts.push(format!("run {}", run.name()));
    let body = html! {
        (events::last_fault(run))
        @if let Some(summary) = summary {
            (overview::headline(run, summary))
            (overview::time(summary))
            (timeline::section(&run.record, summary))
        } @else {
            p.callout.plain { "This run has recorded no steps, so it has no times to show." }
        }
        (tree::section(run))
        (events::decisions(run))
        (events::history(run))
        (events::notes(run))
        @if run.record.skipped > 0 {
            p.soft {
                "Left out: " (say::count(run.record.skipped, "line"))
                " of the logs, cut short or unknown to this release."
            }
        }
    };
    page::page("report", start.command, page::badge(tone, run.state.word()), &facts, body)
}

fn date(time: f64) -> String {
    // The year 10000 has no such form.
    let since = Duration::from_secs((time as u64).min(250_000_000_000));
    let text = humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + since).to_string();
    text.replace('T', " ").replace('Z', " UTC")
}
