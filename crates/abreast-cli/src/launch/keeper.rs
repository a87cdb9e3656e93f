//! The keeper: a small process between the launcher and the workers, so that nothing outlives a run.
//!
//! A killed launcher can clean up nothing, and the kernel's parent-death signal reaches children
//! only. So the workers are children of a keeper, which has a session of its own and adopts every
//! orphan below it. It reports each exit to the launcher over a socket. When the socket closes,
//! for whatever reason, it kills all its descendants. If the keeper is killed instead, its workers
//! die with it and the launcher sweeps up the rest.
//!
//! The terminal does not control the keeper's session. The lead can still read and write it, but
//! signals reach the workers only through the launcher, and so exactly once.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;

use rustix::io::Errno;
use rustix::process::{self, WaitOptions};
use serde::{Deserialize, Serialize};

use super::event::Status;
use super::lines::Lines;
use super::{processes, signals, sys};
use crate::{Context, Exit, Failure, context};

/// What the keeper starts. Descriptors are named by number, as it inherits them all.
#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    pub words: Vec<OsString>,
    /// Set for all workers, or removed where there is no value.
    pub environment: Vec<(OsString, Option<OsString>)>,
    pub workers: Vec<WorkerPlan>,
    /// Start the lead alone, with everyone's descriptors; it forks the others.
    pub lead_forks: bool,
}

/// What one worker has of its own. The Python bootstrap reads these too.
#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerPlan {
    pub environment: BTreeMap<String, String>,
    /// Standard input, output and error; the launcher's own where there is none.
    pub streams: [Option<RawFd>; 3],
    pub kept: Vec<RawFd>,
}

impl WorkerPlan {
    fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.streams.iter().flatten().chain(&self.kept).copied()
    }
}

/// What the keeper tells the launcher, one JSON line each.
#[derive(Debug, Serialize, Deserialize)]
pub enum News {
    Started { rank: usize, pid: i32 },
    NotStarted { why: String },
    Reaped { pid: i32, status: Status },
}

/// The keepers of this process, which a sweep after another one's death must spare.
static KEEPERS: Mutex<Vec<i32>> = Mutex::new(Vec::new());

/// The launcher's hold on a keeper. Dropping it ends every process of the run, and waits for that.
pub struct Keeper {
    process: Child,
    socket: UnixStream,
    pub news: Lines,
}

impl Keeper {
    pub fn start(plan: &Plan, context: &Context) -> Result<Self, Failure> {
        // Some sandboxes refuse; only the sweep after a killed keeper is then lost.
        let _ = process::set_child_subreaper(Some(process::getpid()));
        let (mut socket, theirs) = UnixStream::pair()?;
        let mut command = context.itself()?;
        command.arg("keep").arg(theirs.as_raw_fd().to_string());
        let descriptors = plan.workers.iter().flat_map(WorkerPlan::descriptors);
        sys::bequeath(&mut command, descriptors.chain([theirs.as_raw_fd()]).collect());
        sys::in_new_session(&mut command);

        let mut keepers = KEEPERS.lock().expect("no holder panics");
        let process = command.spawn()?;
        keepers.push(process.id() as i32);
        drop(theirs);
        // A keeper that died at once is noticed when its news ends.
        let _ = send(&mut socket, plan);
        Ok(Self { process, news: Lines::new(socket.try_clone()?.into())?, socket })
    }

    /// Continues the keeper if someone has stopped it, as no exit would be heard of meanwhile.
    pub fn rouse(&self) {
        let pid = process::Pid::from_child(&self.process);
        if processes::is_stopped(pid) {
            let _ = process::kill_process(pid, process::Signal::CONT);
        }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let pid = process::Pid::from_child(&self.process);
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        let _ = process::kill_process(pid, process::Signal::CONT);
        let swept = self.process.wait().is_ok_and(|status| status.success());
        let mut keepers = KEEPERS.lock().expect("no holder panics");
        keepers.retain(|&keeper| keeper != pid.as_raw_pid());
        if !swept {
            let own_session = process::getsid(None).map_or(0, process::Pid::as_raw_pid);
            processes::sweep(|child| {
                child.session != own_session && !keepers.contains(&child.pid.as_raw_pid())
            });
        }
    }
}

#[derive(clap::Args)]
pub struct Args {
    socket: RawFd,
}

/// The keeper's own life, which lasts as long as it has a descendant.
pub fn main(args: Args) -> Result<Exit, Failure> {
    let mut socket = UnixStream::from(sys::inherit(args.socket)?);
    // Schedulers signal every process of a job. A handler, unlike ignoring, is not inherited.
    // And if SIGCHLD came ignored, no exit could be waited for.
    for signal in signals::ending().chain([signal_hook::consts::SIGCHLD]) {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    let _ = process::set_child_subreaper(Some(process::getpid()));
    // Even a keeper that has been stopped must sweep when the launcher dies.
    process::set_parent_process_death_signal(Some(process::Signal::CONT))?;

    let mut orders = BufReader::new(socket.try_clone()?);
    let mut line = String::new();
    if orders.read_line(&mut line).is_err() || !line.ends_with('\n') {
        return Ok(Exit::SUCCESS);
    }
    let started = start(&serde_json::from_str(&line)?, &mut socket);
    if let Err(error) = started {
        let _ = send(&mut socket, &News::NotStarted { why: error.to_string() });
    }

    thread::spawn(move || {
        let _ = io::copy(&mut orders, &mut io::sink());
        processes::sweep(|_| true);
        std::process::exit(0);
    });
    loop {
        match process::wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) => {
                let news = News::Reaped { pid: pid.as_raw_pid(), status: status.into() };
                let _ = send(&mut socket, &news);
            }
            Ok(None) | Err(Errno::INTR) => {}
            Err(_) => return Ok(Exit::SUCCESS),
        }
    }
}

/// Starts the workers in one process group, which is named after the lead.
fn start(plan: &Plan, socket: &mut UnixStream) -> io::Result<()> {
    let mut inherited = BTreeMap::<RawFd, OwnedFd>::new();
    for number in plan.workers.iter().flat_map(WorkerPlan::descriptors) {
        if let std::collections::btree_map::Entry::Vacant(entry) = inherited.entry(number) {
            entry.insert(sys::inherit(number)?);
        }
    }
    let stream = |number: Option<RawFd>| match number {
        Some(number) => inherited[&number].try_clone().map(Stdio::from),
        None => Ok(Stdio::inherit()),
    };

    let mut group = 0;
    let started_here = if plan.lead_forks { &plan.workers[..1] } else { &plan.workers };
    for (rank, worker) in started_here.iter().enumerate() {
        let mut command = context::command(&plan.words, &plan.environment);
        command.process_group(group);
        let [input, output, errors] = worker.streams.map(stream);
        command.envs(&worker.environment).stdin(input?).stdout(output?).stderr(errors?);
        if plan.lead_forks {
            command.env("ABREAST_FORKS", serde_json::to_string(&plan.workers)?);
            sys::bequeath(&mut command, inherited.keys().copied().collect());
        } else {
            sys::bequeath(&mut command, worker.kept.clone());
        }
        sys::die_with_parent(&mut command);
        let pid = command.spawn()?.id() as i32;
        group = if rank == 0 { pid } else { group };
        send(socket, &News::Started { rank, pid })?;
    }
    Ok(())
}

fn send(socket: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    socket.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}
