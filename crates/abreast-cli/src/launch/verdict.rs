//! Puts a fault into words.

use std::io::Write;

use abreast_core::message::Kind;
use abreast_devices::memory::Shortage;
use signal_hook::consts::{SIGBUS, SIGKILL};

use super::Output;
use super::ending::{Cause, Fault};
use super::event::Status;
use super::logs::Logs;
use crate::{Failure, say};

const SAVING_MEMORY: &str = "each worker holds its own copy of the model and of the script's data: \
    use fewer workers (`-n`) or fewer loader processes, or ask for more memory";

/// Prints a script's last words, as Python would have.
pub fn print(text: &str) {
    let _ = anstream::stderr().write_all(text.as_bytes());
}

/// Prints the error of a faulty worker, or else the end of its log, and says what happened.
pub fn explain(fault: &Fault, shortage: Option<&Shortage>, logs: &Logs, lead: Output) -> Failure {
    let rank = fault.ranks[0];
    let is_logged = rank > 0 || lead == Output::Logged;
    let who = match fault.ranks.len() {
        1 => format!("worker {rank} of {}", fault.workers),
        all if all == fault.workers => format!("worker {rank}, like every other worker,"),
        _ => format!("worker {rank}, like {},", say::workers(&fault.ranks[1..])),
    };
    let what = match &fault.cause {
        Cause::Reported(report) if report.kind == Kind::Exit => {
            Status::Code(report.code).to_string()
        }
        Cause::Reported(_) => "failed with the error above".to_owned(),
        Cause::Died(status) => status.to_string(),
        Cause::LeftEarly { .. } => "ended while the others still needed it".to_owned(),
        Cause::Hung => "hung, and `--hang-timeout` ran out".to_owned(),
    };
    let when = fault.step.map_or(String::new(), |step| format!(" after step {step}"));
    let mut failure = Failure::new(format!("{who} {what}{when}")).exit(fault.cause.exit());

    match &fault.cause {
        Cause::Reported(report) | Cause::LeftEarly { echo: report } if !report.text.is_empty() => {
            print(&report.text);
        }
        Cause::Reported(_) | Cause::Died(_) if is_logged && !logs.tail(rank).is_empty() => {
            say::note(format_args!("the last output of worker {rank}:"));
            print(&logs.tail(rank));
        }
        _ => {}
    }

    failure = match (&fault.cause, shortage) {
        (_, Some(shortage)) => failure.cause(shortage).hint(SAVING_MEMORY),
        (Cause::Reported(report), _) if fault.workers > 1 && is_refused_memory(&report.text) => {
            failure.cause("it ran out of host memory").hint(SAVING_MEMORY)
        }
        (Cause::Died(Status::Signal(SIGKILL)), _) => failure
            .cause(
                "that comes from outside: a user, a scheduler, or a daemon that guards host memory",
            )
            .hint(match fault.step {
                Some(_) => {
                    "the same command goes on from the last checkpoint, as `--restarts K` does"
                }
                None => "with `abreast.resume` in the script, `--restarts K` carries on after this",
            }),
        (Cause::Died(Status::Signal(SIGBUS)), _) => {
            failure.hint("a full /dev/shm does this; in Docker, pass `--shm-size=1g`")
        }
        _ => failure,
    };
    match logs.path(rank).filter(|path| is_logged && path.exists()) {
        Some(path) => failure.hint(format!("that worker's output is in {}", path.display())),
        None => failure,
    }
}

/// Whether a traceback is Python's, NumPy's or torch's for an allocation that the host refused.
fn is_refused_memory(traceback: &str) -> bool {
    let is_memory_error = |line: &str| {
        let name = line.split(':').next().unwrap_or_default();
        matches!(name.rsplit('.').next(), Some("MemoryError" | "_ArrayMemoryError"))
    };
    traceback.contains("DefaultCPUAllocator: can't allocate memory")
        || traceback.lines().any(is_memory_error)
}
