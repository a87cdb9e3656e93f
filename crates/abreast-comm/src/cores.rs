//! Decides whether spinning can pay: only while the awaited workers run on other cores.
//!
//! Having enough cores does not settle it. Linux tends to wake a sleeper on the core of whoever
//! woke it, so two workers that are not pinned can end up taking turns on one core and stay there.
//! Each worker therefore shows where it runs, and one that finds itself in a peer's place moves.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use crate::segment::Segment;

/// If the other cores are busy the scheduler moves a worker back. This bounds the tug of war.
const BETWEEN_MOVES: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Cores {
    rank: usize,
    /// The cores' worth of time that the cgroup allows, where that is a limit.
    quota: Option<usize>,
    last_move: Option<Instant>,
}

impl Cores {
    /// Enters the CPUs that this worker may use in the segment.
    pub(crate) fn declare(segment: &Segment, rank: usize) -> Self {
        let allowed = sched_getaffinity(None).unwrap_or_default();
        members(&allowed).for_each(|cpu| segment.add_cpu(cpu));
        let usable = std::thread::available_parallelism().ok().map(usize::from);
        let quota = usable.filter(|&usable| usable < allowed.count() as usize);
        Self { rank, quota, last_move: None }
    }

    /// How many cores all workers have together.
    pub(crate) fn count(&self, segment: &Segment) -> usize {
        segment.cpus().min(self.quota.unwrap_or(usize::MAX))
    }

    /// Shows the others where this worker runs, and returns that CPU.
    pub(crate) fn show(&self, segment: &Segment) -> usize {
        let (cpu, shown) = (sched_getcpu(), &segment.seats()[self.rank].cpu);
        // A store would take the cache line from the others even if it changed nothing.
        if shown.load(Relaxed) != cpu as u32 + 1 {
            shown.store(cpu as u32 + 1, Relaxed);
        }
        cpu
    }

    /// Whether this worker has a core to itself, having moved to a free one if need be.
    pub(crate) fn settle(&mut self, segment: &Segment) -> bool {
        if segment.members().len() > self.count(segment) {
            return false;
        }
        let rank = self.rank;
        let taken = |cpu: usize| {
            let mut seats = segment.members().iter().enumerate();
            seats.any(|(other, seat)| other != rank && seat.cpu.load(Relaxed) == cpu as u32 + 1)
        };
        if !taken(self.show(segment)) {
            return true;
        }
        if self.last_move.is_some_and(|at| at.elapsed() < BETWEEN_MOVES) {
            return false;
        }
        self.last_move = Some(Instant::now());
        let Ok(allowed) = sched_getaffinity(None) else { return false };
        let Some(free) = members(&allowed).find(|&cpu| !taken(cpu)) else { return false };

        // Shown first, or the peer, which runs as soon as this thread leaves, would move too.
        segment.seats()[rank].cpu.store(free as u32 + 1, Relaxed);
        let mut only = CpuSet::new();
        only.set(free);
        // Narrowing the mask moves the thread, and widening it again leaves it there.
        sched_setaffinity(None, &only).is_ok() && sched_setaffinity(None, &allowed).is_ok()
    }
}

fn members(set: &CpuSet) -> impl Iterator<Item = usize> {
    (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu))
}
