//! Starts a program on several workers, and sees it through to its end.
//!
//! ```text
//! launcher ── keeper ─┬─ worker 0, the lead, which has the terminal
//!                     └─ workers 1 to N, whose output goes to logs
//! ```
//!
//! A run is one `attempt`, or several if it restarts. The `supervisor` makes an attempt's
//! decisions, `ending` finds the cause of its end, and the `keeper` leaves no process behind.

mod attempt;
mod chronicle;
mod crew;
mod ending;
mod environment;
mod event;
mod folder;
mod input;
pub(crate) mod keeper;
mod lines;
mod logs;
mod options;
mod processes;
mod program;
mod rank;
mod seats;
mod signals;
mod stack;
mod supervisor;
mod sys;
mod terminal;
mod verdict;
mod watchdog;

use std::ffi::OsString;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsRawFd, IntoRawFd};

use abreast_devices::memory;
pub use abreast_devices::memory::available as available_memory;
use signal_hook::consts::{SIGINT, SIGKILL};

use self::attempt::Attempt;
use self::chronicle::Chronicle;
use self::crew::Crew;
use self::ending::{Cause, Ending, Fault, SEED_REQUEST};
use self::event::Status;
use self::folder::Folder;
pub(crate) use self::folder::is_running;
pub use self::folder::{owner_only, runs_dir};
use self::logs::Logs;
pub use self::options::{BatchNorm, Count, Draws, Options};
pub use self::program::{Program, Target};
pub use self::seats::{DeviceOptions, Devices};
use self::signals::Signals;
pub use self::sys::{die_with, skip_native_exit_handlers};
use crate::{Context, Exit, Failure, say};

/// A run that is yet to start.
#[derive(Clone, Debug)]
pub struct Launch {
    /// What the workers run.
    pub program: Program,
    /// How they run it.
    pub options: Options,
    /// More variables for every worker. They override the launcher's own, such as the thread count.
    pub environment: Vec<(OsString, OsString)>,
    /// Where the lead's output goes.
    pub output: Output,
    /// Whether to start with a line that gives the workers, the seed and the logs, keep a record,
    /// and end with a summary.
    pub announce: bool,
}

/// Where the lead's standard output and standard error go. An error is shown in either case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    /// To the launcher's own streams.
    Shown,
    /// To a log, as the other workers' do.
    Logged,
}

/// A seed that no earlier run is likely to have had.
pub fn fresh_seed() -> u32 {
    (RandomState::new().hash_one(()) % 1_000_000_000) as u32
}

impl Launch {
    /// The run that `abreast run` would start.
    pub fn new(program: Program, mut options: Options) -> Self {
        if let (Count::Auto, Some(plan)) = (options.workers, &options.plan) {
            options.workers = Count::Exactly(plan.workers);
        }
        Self { program, options, environment: Vec::new(), output: Output::Shown, announce: true }
    }

    /// Runs to the end, and leaves no process behind.
    ///
    /// `Ok` has the code that the script chose, or that of the signal which stopped it. `Err` means
    /// that it could not start, or that a worker failed, whose own error has then been printed.
    pub fn run(&self, context: &Context) -> Result<Exit, Failure> {
        if let (Count::Exactly(count), Some(plan)) = (self.options.workers, &self.options.plan)
            && count != plan.workers
        {
            return Err(Failure::usage(format!(
                "cannot follow `--plan {plan}` on {count} workers"
            ))
            .cause(format!("the plan starts with {}", plan.workers))
            .hint("leave out `-n`"));
        }
        make_room_for_descriptors();
        let seed = self.options.seed.unwrap_or_else(fresh_seed);
        let seating = seats::choose(self, context, false)?;
        let folder = open_folder();
        let recorded = folder.as_ref().filter(|_| self.announce).map(|folder| &*folder.path);
        let mut chronicle = Chronicle::open(recorded, &self.program, seed);
        let outcome = self.attempts(seating, seed, folder.as_ref(), &mut chronicle, context);
        chronicle.close(&outcome);
        outcome
    }

    fn attempts(
        &self,
        mut seating: seats::Seating,
        mut seed: u32,
        folder: Option<&Folder>,
        chronicle: &mut Chronicle,
        context: &Context,
    ) -> Result<Exit, Failure> {
        let mut logs = Logs::new(folder.map(|folder| folder.path.clone()));
        let mut memory = memory::Watch::start();
        let mut faults: Vec<(Fault, bool)> = Vec::new();
        let mut is_seed_open = self.options.seed.is_none();

        loop {
            let workers = seating.seats.len();
            let threads = environment::threads(workers);
            if self.announce {
                announce(workers, &seating.place, threads, seed, folder);
            }
            let mut signals = Signals::take_over()?;
            let mut common = environment::common(self, seed, threads);
            common.push(chronicle.attempt(workers, &seating.place));
            common.push((SEED_REQUEST.0.into(), is_seed_open.then(|| SEED_REQUEST.1.into())));
            let ending = Crew::start(self, common, seating.seats, context)
                .and_then(|crew| {
                    Attempt::new(crew, self.options.hang_timeout, &mut signals, &mut logs).run()
                })
                .map_err(|why| why.within(format!("cannot start `{}`", self.program)))?;
            let mut fault = match ending {
                Ending::Failed(fault) => fault,
                Ending::WantsSeed(first) => {
                    if !input::can_replay() {
                        return Err(Failure::new(format!("this run began with seed {first}"))
                            .cause("a new start with it could not read the piped input again")
                            .hint(format!("pass `--seed {first}`")));
                    } else if let Some(signal) = signals.pending().into_iter().find(is_ending) {
                        return Ok(Exit::signalled(signal));
                    }
                    drop(signals);
                    say::note(format_args!("the checkpoint has seed {first}; starting again"));
                    (seed, is_seed_open) = (first, false);
                    chronicle.begin(&self.program, seed);
                    seating = seats::choose(self, context, !faults.is_empty())?;
                    continue;
                }
                Ending::Finished { exit, text } => {
                    if exit != Exit::SUCCESS && self.output == Output::Logged {
                        verdict::print(&logs.tail(0));
                    }
                    verdict::print(&text);
                    return Ok(exit);
                }
                Ending::Abandoned => {
                    say::note("killed the workers");
                    return Ok(Exit::signalled(SIGINT));
                }
            };
            fault.unwanted |= signals.pending().iter().any(is_ending);
            // While the next attempt waits for devices, a signal has its usual effect.
            drop(signals);

            let shortage = memory.shortage().filter(|_| may_be_out_of_memory(&fault));
            let failure = verdict::explain(&fault, shortage.as_ref(), &logs, self.output);
            chronicle.fault(&fault, &failure);
            let is_repeat = faults.last().is_some_and(|(earlier, was_short)| {
                let short_again = *was_short && shortage.is_some() && earlier.step == fault.step;
                short_again || fault.repeats(earlier)
            });
            let (made, allowed) = (faults.len(), self.options.restarts as usize);
            if fault.unwanted || allowed == 0 {
                return Err(failure);
            } else if is_repeat {
                return Err(failure.cause("it repeats at the same step, so it is not retried"));
            } else if made == allowed {
                return Err(failure.cause(format!("no restart is left of `--restarts {allowed}`")));
            } else if !input::can_replay() {
                return Err(failure.cause("a restart could not read the piped input again"));
            }
            say::warning(failure.summary());
            say::note(format_args!("restarting ({} of {allowed})", made + 1));
            faults.push((fault, shortage.is_some()));
            seating = seats::choose(self, context, true)?;
        }
    }
}

fn is_ending(signal: &i32) -> bool {
    signals::ending().any(|each| each == *signal)
}

/// A worker was killed, or reports that one of its loader processes was.
fn may_be_out_of_memory(fault: &Fault) -> bool {
    match &fault.cause {
        Cause::Died(status) => *status == Status::Signal(SIGKILL),
        Cause::Reported(report) => report.text.contains("killed by signal: Killed"),
        Cause::LeftEarly { .. } | Cause::Hung => false,
    }
}

fn open_folder() -> Option<Folder> {
    let runs = runs_dir().ok_or_else(|| std::io::Error::other("there is no home directory"));
    let complain = |error: &_| {
        say::warning(format_args!("this run keeps no logs: {error}; set ABREAST_RUNS_DIR"));
    };
    runs.and_then(|runs| Folder::create(&runs)).inspect_err(complain).ok()
}

fn announce(workers: usize, place: &str, threads: usize, seed: u32, folder: Option<&Folder>) {
    let each = if workers == 1 { "" } else { " each" };
    let logs =
        folder.map_or(String::new(), |folder| format!(", logs in {}", folder.path.display()));
    let (workers, threads) = (say::count(workers, "worker"), say::count(threads, "thread"));
    say::note(format_args!("{workers} on {place}, {threads}{each}, seed {seed}{logs}"));
}

/// Fills any closed standard stream, so that none of the run's pipes is taken for one.
fn make_room_for_descriptors() {
    while let Ok(null) = File::options().read(true).write(true).open("/dev/null")
        && null.as_raw_fd() < 3
    {
        let _ = rustix::io::fcntl_setfd(&null, rustix::io::FdFlags::empty());
        let _ = null.into_raw_fd();
    }
}
