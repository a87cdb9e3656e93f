//! `abreast run`.

use abreast_devices::cluster::Rank;

use crate::launch::{Launch, Options, Target};
use crate::{Context, Exit, Failure, say};

const EXAMPLES: &str = "\
Examples:
  abreast run train.py --lr 0.1        Use as many devices as pay
  abreast run -n 3 --seed 7 train.py   Repeat a run on three workers
  abreast run --restarts 3 train.py    Carry on after a lost worker
  abreast run -m package.train         Run a module, as `python -m` does

Defaults come from ABREAST_* variables, then from [tool.abreast] in pyproject.toml.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    target: Target,
}

pub fn main(args: Args, context: &Context) -> Result<Exit, Failure> {
    let launch = Launch::new(args.target.program()?, args.options);
    let exit = match Rank::current() {
        Some(rank) => launch.become_rank(&rank, context),
        None => launch.run(context),
    }?;
    // Python's argument parsers refuse an option with this code too.
    if let Some(option) = args.target.misplaced_option().filter(|_| exit == Exit::USAGE) {
        say::note(format_args!("the script was given `{option}`; abreast's options go before it"));
    }
    Ok(exit)
}
