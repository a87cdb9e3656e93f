//! `abreast kernel`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;

use clap::Parser;

use crate::context::command;
use crate::launch::Options;
use crate::{Context, Exit, Failure};

const EXAMPLES: &str = "\
Examples:
  abreast kernel                    A kernel with a worker on each free device
  abreast kernel --name two -n 2    A second one, with two workers";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// What Jupyter knows it by
    #[arg(long, default_value = "abreast")]
    name: String,

    /// Flags of `abreast run`, for each start of the kernel
    #[arg(value_name = "FLAGS", trailing_var_arg = true, allow_hyphen_values = true)]
    flags: Vec<OsString>,
}

#[derive(Parser)]
#[command(name = "abreast kernel")]
struct Flags {
    #[command(flatten)]
    options: Options,
}

pub fn main(args: Args, context: &Context) -> Result<Exit, Failure> {
    // Jupyter would show a wrong flag only as a kernel that has died.
    let words = std::iter::once("abreast kernel".into()).chain(args.flags.iter().cloned());
    if let Err(error) = Flags::try_parse_from::<_, OsString>(words) {
        let _ = error.print();
        return Ok(Exit::USAGE);
    }
    let mut installer = command(&context.python_words("abreast._commands.notebook.spec")?, &[]);
    Err(installer.arg(args.name).args(args.flags).exec().into())
}
