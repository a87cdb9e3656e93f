//! Reads the process table, and ends whole families of processes.

use std::collections::HashMap;
use std::time::{Duration, Instant};
use std::{fs, thread};

use procfs_core::FromRead;
use procfs_core::process::Stat;
use rustix::process::{self, Pid, Signal, WaitOptions};

/// Helpers that remove a dead process's files from `/dev/shm`, and then exit by themselves.
const JANITORS: [&str; 2] = ["resource_tracker import main", "torch_shm_manager"];
/// Torch's janitor lingers for two seconds.
const JANITORS_TIME: Duration = Duration::from_secs(3);
/// A process stuck in the kernel dies when it gets out, which may be never.
const LONGEST_SWEEP: Duration = Duration::from_secs(30);

/// One row of the process table.
#[derive(Clone, Copy, Debug)]
pub struct Process {
    pub pid: Pid,
    pub session: i32,
    parent: i32,
    state: char,
    threads: i64,
}

impl Process {
    fn read(pid: Pid) -> Option<Self> {
        let stat = Stat::from_file(format!("/proc/{pid}/stat")).ok()?;
        let Stat { session, ppid: parent, state, num_threads: threads, .. } = stat;
        Some(Self { pid, session, parent, state, threads })
    }

    fn is_dead(&self) -> bool {
        matches!(self.state, 'Z' | 'X') && self.threads <= 1
    }

    fn is_janitor(&self) -> bool {
        let words = fs::read(format!("/proc/{}/cmdline", self.pid)).unwrap_or_default();
        let mut words = words.split(|&byte| byte == 0).map(String::from_utf8_lossy);
        // A process forked from a worker has the worker's words, so look at the first ones alone.
        words.by_ref().take(5).any(|word| JANITORS.iter().any(|name| word.contains(name)))
    }
}

/// Whether a signal has stopped the process. One that a debugger holds does not count.
pub fn is_stopped(pid: Pid) -> bool {
    Process::read(pid).is_some_and(|process| process.state == 'T')
}

/// Kills the children of this process that `doomed` picks, with all their descendants.
///
/// This process must be a subreaper. Then whatever a dying process leaves behind becomes its
/// child, even if that has a new session, and is found in the next round.
pub fn sweep(doomed: impl Fn(&Process) -> bool) {
    let started = Instant::now();
    let mut pause = Duration::from_millis(1);
    // The table is not read in one instant: a process can move to a parent that was read earlier.
    let mut empty_rounds = 0;
    while empty_rounds < 2 && started.elapsed() < LONGEST_SWEEP {
        let (dead, living): (Vec<_>, Vec<_>) =
            family(&doomed).into_iter().partition(Process::is_dead);
        for member in dead {
            let _ = process::waitpid(Some(member.pid), WaitOptions::NOHANG);
        }
        for member in &living {
            let spared = started.elapsed() < JANITORS_TIME && member.is_janitor();
            // It may have gone already, or belong to another user.
            let _ =
                process::kill_process(member.pid, if spared { Signal::CONT } else { Signal::KILL });
        }
        empty_rounds = if living.is_empty() { empty_rounds + 1 } else { 0 };
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}

fn family(chosen: impl Fn(&Process) -> bool) -> Vec<Process> {
    let mut children = HashMap::<_, Vec<_>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let pid = entry.file_name().to_str().and_then(|name| Pid::from_raw(name.parse().ok()?));
        if let Some(process) = pid.and_then(Process::read) {
            children.entry(process.parent).or_default().push(process);
        }
    }
    let mut family = children.remove(&process::getpid().as_raw_pid()).unwrap_or_default();
    family.retain(chosen);
    let mut next = 0;
    while let Some(member) = family.get(next) {
        family.extend(children.remove(&member.pid.as_raw_pid()).unwrap_or_default());
        next += 1;
    }
    family
}
