//! The abreast command.
//!
//! It is a library, so that the wheel's entry point and the native binary are the same program.
//! Each command is a module with an `Args` and a `main(Args, &Context) -> Result<Exit, Failure>`.
//! Data goes to standard output; progress and errors go to standard error.

mod check;
mod checkpoint;
mod completions;
mod context;
mod demo;
mod devices;
mod doctor;
mod exit;
mod failure;
mod figures;
mod inventory;
mod kernel;
pub mod launch;
mod page;
mod report;
mod run;
mod runs;
pub mod say;
mod settings;
mod top;

use std::ffi::OsString;
use std::path::Path;

use clap::{CommandFactory, Parser, Subcommand};

pub use crate::context::Context;
pub use crate::exit::Exit;
pub use crate::failure::{Failure, OrFail};
pub use crate::settings::{is_on, time_limit};

const EXAMPLES: &str = "\
Examples:
  abreast run train.py        Train on as many devices as pay
  abreast run -n 3 train.py   Train on three
  abreast help run            Read about a command";

/// Run a one-device PyTorch script on any number of devices, with the same result.
#[derive(Parser)]
#[command(name = "abreast", bin_name = "abreast", version, arg_required_else_help = true)]
#[command(after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a script on several devices
    Run(run::Args),
    /// Watch this machine's runs and devices
    Top(top::Args),
    /// Make a page that shows where a run's time went
    Report(report::Args),
    /// Look into checkpoints, and convert them to and from plain files
    Checkpoint(checkpoint::Args),
    /// Show this machine's GPUs and cores, and who is using them
    Devices(devices::Args),
    /// Check that this machine can run several workers well
    Doctor(doctor::Args),
    /// Print a script that lets a shell complete abreast's commands and flags
    Completions(completions::Args),
    /// Compare a script's first steps on one worker and on several
    Check(check::Args),
    /// Train a small network on one worker and on several, and compare
    Demo(demo::Args),
    /// Install a Jupyter kernel that runs each cell on several devices
    Kernel(kernel::Args),
    /// Start the workers of a run, and outlive them; `abreast run` does this
    #[command(hide = true)]
    Keep(launch::keeper::Args),
}

impl Command {
    fn main(self, context: &Context) -> Result<Exit, Failure> {
        match self {
            Self::Run(args) => run::main(args, context),
            Self::Top(args) => top::main(args),
            Self::Report(args) => report::main(args),
            Self::Checkpoint(args) => checkpoint::main(args),
            Self::Devices(args) => devices::main(args, context),
            Self::Doctor(args) => doctor::main(args, context),
            Self::Completions(args) => Ok(completions::main(args, &Cli::command())),
            Self::Check(args) => check::main(args, context),
            Self::Demo(args) => demo::main(args, context),
            Self::Kernel(args) => kernel::main(args, context),
            Self::Keep(args) => launch::keeper::main(args),
        }
    }
}

/// Runs a command line, whose first word is the program's name, and prints any failure.
pub fn main(words: impl IntoIterator<Item = OsString>, context: Context) -> Exit {
    let outcome =
        with_settings(with_page_attached(words.into_iter().collect())).and_then(|words| {
            match Cli::try_parse_from(words) {
                Ok(cli) => cli.command.main(&context),
                Err(error) => {
                    // A closed pipe leaves nowhere to complain.
                    let _ = error.print();
                    Ok(if error.use_stderr() { Exit::USAGE } else { Exit::SUCCESS })
                }
            }
        });
    outcome.unwrap_or_else(|failure| failure.report())
}

/// Reads `--html out.html` as `--html=out.html`. Any other word after that flag is the script.
fn with_page_attached(mut words: Vec<OsString>) -> Vec<OsString> {
    let is_page = |word: &OsString| Path::new(word).extension().is_some_and(|end| end == "html");
    if let Some(at) = words.iter().position(|word| word == "--html")
        && words.get(at + 1).is_some_and(is_page)
        && let Ok(Cli { command: Command::Check(args) }) = Cli::try_parse_from(&words)
        && args.html.is_some()
    {
        let page = words.remove(at + 1);
        words[at].push("=");
        words[at].push(page);
    }
    words
}

/// Adds the flags that settings stand for. A line that is wrong, or asks for help, needs none.
fn with_settings(mut words: Vec<OsString>) -> Result<Vec<OsString>, Failure> {
    let mut cli = Cli::command();
    if let Ok(matches) = cli.try_get_matches_from_mut(&words)
        && let Some((name, given)) = matches.subcommand()
        && let Some(command) = cli.find_subcommand(name)
    {
        words.splice(2..2, settings::words(command, given)?);
    }
    Ok(words)
}
