//! `abreast check`: runs a script's first steps twice on one worker and once on several, and
//! compares what the runs recorded.

mod outcome;
mod page;
mod words;

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use abreast_core::compare::{Comparison, Step};

use self::outcome::{Outcome, Verdict};
use crate::launch::{self, Count, Launch, Options, Output, Program, Target};
use crate::{Context, Exit, Failure, OrFail, say};

const DEFAULT_WORKERS: usize = 2;

const EXAMPLES: &str = "\
Examples:
  abreast check train.py --lr 0.1            One worker against two
  abreast check -n 3 --steps 30 train.py     Uneven shares, and for longer
  abreast check --html train.py              Plot the differences as well
  abreast check --batch-norm local train.py  See what a trade changes

Exit codes: 0 same, 1 different, 2 could not run or could not tell.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(mut_arg("workers", |arg| arg.help("How many workers to compare with one; `auto` is 2")))]
#[command(mut_arg("restarts", |arg| arg.hide(true)))]
pub struct Args {
    /// How many steps to compare
    #[arg(long, value_name = "COUNT", default_value = "10", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,

    /// Plot the differences by step and layer in a page [default: abreast-check.html]
    #[arg(long, value_name = "FILE", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "abreast-check.html")]
    pub html: Option<PathBuf>,

    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    target: Target,
}

pub fn main(args: Args, context: &Context) -> Result<Exit, Failure> {
    let checked = check(&args, context);
    let (text, exit) = match &checked {
        Ok(outcome) if args.json => (outcome.json().to_string(), outcome.verdict.exit()),
        Ok(outcome) => (words::describe(outcome), outcome.verdict.exit()),
        Err(Stop::Interrupted(exit)) => return Ok(*exit),
        Err(Stop::Failed(failure)) => {
            if args.json {
                print(&outcome::json_of_failure(failure).to_string());
            }
            return Err(failure.clone().exit(Verdict::Failed.exit()));
        }
    };
    print(&text);
    if let (Some(path), Ok(outcome)) = (&args.html, &checked) {
        let page = page::render(outcome, &format!("{:#}", args.target.program()?));
        crate::page::write(path, &page).map_err(|failure| failure.exit(Verdict::Failed.exit()))?;
        say::note(format_args!("wrote {}", path.display()));
    }
    Ok(exit)
}

fn print(text: &str) {
    // With nobody reading, the exit code still gives the verdict.
    let _ = writeln!(anstream::stdout(), "{text}");
}

/// Why there is no outcome.
enum Stop {
    Failed(Failure),
    Interrupted(Exit),
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

fn check(args: &Args, context: &Context) -> Result<Outcome, Stop> {
    let program = args.target.program()?;
    let seed = args.options.seed.unwrap_or_else(launch::fresh_seed);
    let workers = match args.options.workers {
        Count::Auto => DEFAULT_WORKERS,
        Count::Exactly(workers) => workers,
    };
    let scratch = tempfile::Builder::new()
        .prefix("abreast-check-")
        .permissions(launch::owner_only())
        .tempdir();
    let scratch = scratch.or_fail(|| "cannot make a folder for the recordings")?;
    let runs = Runs { program: &program, steps: args.steps, scratch: scratch.path(), context };
    let split = Options {
        workers: Count::Exactly(workers),
        seed: Some(seed),
        restarts: 0,
        ..args.options.clone()
    };
    let plain = Options {
        workers: Count::Exactly(1),
        seed: Some(seed),
        devices: args.options.devices.clone(),
        ..Options::default()
    };
    let outcome = |verdict, comparison, stopped| Outcome {
        verdict,
        workers,
        seed,
        comparison,
        repetition: None,
        stopped,
    };

    say::note(format_args!("running `{program}` on one worker, with seed {seed}"));
    let first = runs.record("first", &plain)?.finished("on one worker")?;
    if first.step(0, 1)?.is_none() {
        return Err(Failure::new(format!("`{program}` left nothing to compare"))
            .cause("it ended before it called a module with weights or ran a backward pass")
            .hint("pass the arguments that make it train")
            .into());
    }
    say::note("running it again, to see whether it repeats");
    let second = runs.record("second", &plain)?.finished("a second time")?;
    let repetition = first.compare(&second, 1)?;
    if repetition.first_real().is_some() {
        return Ok(outcome(Verdict::Unrepeatable, repetition, None));
    }

    say::note(format_args!("running it on {}", say::count(workers, "worker")));
    let shared = runs.record("shared", &split)?;
    let shared =
        if shared.never_started() { shared.finished("on several workers")? } else { shared };
    let comparison = first.compare(&shared, workers)?;
    let same = comparison.first_real().is_none() && shared.failure.is_none();
    let verdict = if same { Verdict::Same } else { Verdict::Different };
    Ok(Outcome { repetition: Some(repetition), ..outcome(verdict, comparison, shared.failure) })
}

/// What the three runs have in common.
struct Runs<'a> {
    program: &'a Program,
    steps: u32,
    scratch: &'a Path,
    context: &'a Context,
}

impl Runs<'_> {
    fn record(&self, name: &str, options: &Options) -> Result<Recording, Stop> {
        let folder = self.scratch.join(name);
        fs_err::create_dir(&folder).or_fail(|| "cannot make a folder for a recording")?;
        // Only the first run meets files that are not the check's own.
        let kept = self.scratch.join("kept");
        let is_first = File::create_new(&kept).is_ok();
        let launch = Launch {
            environment: vec![
                ("ABREAST_RECORD".into(), folder.clone().into()),
                ("ABREAST_RECORD_STEPS".into(), self.steps.to_string().into()),
                // TF32 rounds float32 a thousand times more coarsely, and by batch size.
                ("NVIDIA_TF32_OVERRIDE".into(), "0".into()),
                ("WANDB_MODE".into(), "disabled".into()),
                (
                    "ABREAST_KEPT_LIST".into(),
                    if is_first { kept.clone().into() } else { "".into() },
                ),
            ],
            output: Output::Logged,
            announce: false,
            ..Launch::new(self.program.clone(), options.clone())
        };
        let outcome = launch.run(self.context);
        let copies = std::fs::read(&kept).ok().filter(|_| is_first).unwrap_or_default();
        for copy in String::from_utf8_lossy(&copies).lines() {
            say::warning(format_args!(
                "the script starts afresh here, and wrote over a file of its run; `{copy}` is a copy"
            ));
        }
        let failure = match outcome {
            Ok(Exit::SUCCESS) => None,
            Ok(exit) if exit.0 > 128 => return Err(Stop::Interrupted(exit)),
            Ok(Exit(code)) => Some(Failure::new(format!("the script exited with code {code}"))),
            Err(failure) => Some(failure),
        };
        Ok(Recording { folder, failure })
    }
}

/// What a run left behind.
struct Recording {
    folder: PathBuf,
    failure: Option<Failure>,
}

impl Recording {
    fn finished(self, how: &str) -> Result<Self, Failure> {
        match self.failure {
            Some(failure) => Err(failure.within(format!("cannot run the script {how}"))),
            None => Ok(self),
        }
    }

    /// Whether the launcher refused it, which says nothing about the script.
    fn never_started(&self) -> bool {
        let refusals = [Exit::UNAVAILABLE, Exit::USAGE];
        self.failure.as_ref().is_some_and(|failure| refusals.contains(&failure.code()))
    }

    fn step(&self, worker: usize, number: usize) -> Result<Option<Step>, Failure> {
        let path = self.folder.join(Step::file_name(worker, number));
        let what = || format!("cannot read the recording {}", path.display());
        match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            bytes => Step::decode(&bytes.or_fail(what)?).map(Some).or_fail(what),
        }
    }

    /// Holds only one step of each worker in memory at a time.
    fn compare(&self, other: &Self, workers: usize) -> Result<Comparison, Failure> {
        let mut comparison = Comparison::default();
        for number in 1.. {
            let plain = self.step(0, number)?;
            let steps = (0..workers).map(|worker| other.step(worker, number));
            let steps = steps.collect::<Result<Vec<_>, _>>()?;
            let cut_short = other.failure.is_some();
            if steps.iter().all(Option::is_none) && (plain.is_none() || cut_short) {
                break;
            }
            let steps: Vec<_> = steps.into_iter().map(Option::unwrap_or_default).collect();
            comparison.add(&plain.unwrap_or_default(), &steps, cut_short);
        }
        Ok(comparison)
    }
}
