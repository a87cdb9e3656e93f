//! `abreast checkpoint`: looks into checkpoints, and converts them to and from plain files.

mod convert;
mod diff;
mod inspect;

use std::fmt::Display;
use std::io::Write;
use std::path::Path;

use abreast_store::{Checkpoint, Error, PROGRESS, Restored, State, Value};
use clap::Subcommand;

use crate::{Exit, Failure, say};

/// The object that plain files of weights go to and come from.
const MODEL: &str = "model";

const EXAMPLES: &str = "\
Examples:
  abreast checkpoint list checkpoints/
  abreast checkpoint export checkpoints/ model.safetensors
  abreast checkpoint import old.pt checkpoints/

A PATH is one checkpoint, or a folder of them.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, arg_required_else_help = true)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List the checkpoints in a folder, oldest first
    List(inspect::ListArgs),
    /// Show the tensors and values of a checkpoint
    Show(inspect::ShowArgs),
    /// Check every file against its checksum; exits with 1 if any checkpoint is damaged
    Verify(inspect::VerifyArgs),
    /// Compare two checkpoints or files of weights; exits with 1 if they differ
    Diff(diff::Args),
    /// Write a plain state_dict, as .safetensors or .pt
    Export(convert::ExportArgs),
    /// Rescue the weights of a .pt file, with no GPU and without running code from it
    Import(convert::ImportArgs),
}

pub fn main(args: Args) -> Result<Exit, Failure> {
    match args.command {
        Command::List(args) => inspect::list(&args),
        Command::Show(args) => inspect::show(&args),
        Command::Verify(args) => inspect::verify(&args),
        Command::Diff(args) => diff::main(&args),
        Command::Export(args) => convert::export(&args),
        Command::Import(args) => convert::import(&args),
    }
}

fn failure(error: Error) -> Failure {
    let hint = error.hint();
    hint.into_iter().fold(error.into(), Failure::hint)
}

/// The checkpoint that a run would resume from, or the one that `path` is.
fn newest(path: &Path) -> Result<(Checkpoint, State), Failure> {
    let found = Checkpoint::find(path).map_err(failure)?;
    let Restored { newest, mut damaged } = Restored::among(&found).map_err(failure)?;
    let fatal = if newest.is_none() { damaged.pop() } else { None };
    damaged.iter().for_each(|error| say::warning(printable(error.summary())));
    newest.ok_or_else(|| failure(fatal.unwrap_or(Error::NoCheckpoint { path: path.to_owned() })))
}

/// The object of this name, or a failure that lists those that there are.
fn object<'a>(of: &Checkpoint, state: &'a State, name: &str) -> Result<&'a Value, Failure> {
    state.get(name).ok_or_else(|| {
        Failure::new(format!("`{}` has no object `{name}`", of.path().display()))
            .cause(format!("it holds {}", quoted(named(state))))
            .hint("choose one with `--object`")
    })
}

fn named(state: &State) -> impl Iterator<Item = &str> {
    state.objects.iter().map(|(name, _)| name.as_str()).filter(|&name| name != PROGRESS)
}

fn quoted(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let names: Vec<_> = names.into_iter().map(|name| format!("`{}`", name.as_ref())).collect();
    printable(brief(names.join(", ")))
}

/// Names come from files of any origin, and must not steer the terminal.
fn printable(text: impl Display) -> String {
    let shown = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    text.to_string().chars().map(shown).collect()
}

/// Prints a line of data. A reader that has had enough, such as `head`, is no error.
fn print(line: impl Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

fn print_table<const N: usize>(indent: &str, rows: &[[String; N]]) {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0).min(64));
    for row in rows {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        print(format_args!("{indent}{}", printable(cells.collect::<String>().trim_end())));
    }
}

/// At most a line's worth of a value.
fn brief(value: impl Display) -> String {
    let text = value.to_string();
    if text.chars().count() > 72 { format!("{text:.71}…") } else { text }
}
