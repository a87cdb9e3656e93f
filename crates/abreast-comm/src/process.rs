//! Notices that a worker has died when no supervisor is there to say so.
//!
//! A process is known by its id and its start time, so a reused id is not taken for it. Where
//! `/proc` is missing, or belongs to another container, nothing is known and nobody is called dead.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use procfs_core::FromRead;
use procfs_core::process::Stat;

use crate::segment::{Seat, Segment};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Process {
    pub(crate) pid: u32,
    started: u64,
    /// The device number of the `/proc` in which `pid` has its meaning.
    procfs: u64,
}

impl Process {
    pub(crate) fn current() -> io::Result<Self> {
        let stat = stat("self")?;
        let procfs = std::fs::metadata("/proc/self")?.dev();
        Ok(Self { pid: stat.pid as u32, started: stat.starttime, procfs })
    }

    pub(crate) fn sit(&self, seat: &Seat) {
        seat.started.store(self.started, Relaxed);
        seat.procfs.store(self.procfs, Relaxed);
        seat.pid.store(self.pid, Release);
    }

    /// The rank of a worker that joined and has since died, as far as this process can see.
    pub(crate) fn find_dead(&self, segment: &Segment) -> Option<usize> {
        segment.members().iter().position(|seat| self.sees_dead(seat))
    }

    pub(crate) fn sees_dead(&self, seat: &Seat) -> bool {
        let pid = seat.pid.load(Acquire);
        if pid == 0 || seat.procfs.load(Relaxed) != self.procfs {
            return false;
        }
        match stat(&pid.to_string()) {
            Ok(stat) => {
                matches!(stat.state, 'Z' | 'X') || stat.starttime != seat.started.load(Relaxed)
            }
            Err(error) => error.kind() == ErrorKind::NotFound,
        }
    }
}

fn stat(process: &str) -> io::Result<Stat> {
    let line = std::fs::read(format!("/proc/{process}/stat"))?;
    Stat::from_read(&line[..]).map_err(io::Error::other)
}
