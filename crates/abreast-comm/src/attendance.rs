//! Shows a supervisor, and the ledger, who waits for whom. No collective depends on it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::Segment;
use crate::segment::LANES;

/// For each lane, the number of the latest meeting that one worker has come to.
#[repr(C, align(128))]
pub(crate) struct Arrivals([AtomicU64; LANES]);

impl Arrivals {
    pub(crate) fn note(&self, lane: usize, meeting: u64) {
        self.0[lane].store(meeting, Relaxed);
    }

    pub(crate) fn latest(&self, lane: usize) -> u64 {
        self.0[lane].load(Relaxed)
    }
}

/// How far some workers have come. It is read while they run, so only a lasting state is telling.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attendance {
    /// How many meetings all of them have come to.
    pub meetings: u64,
    /// Those who have not come to a meeting at which another one waits.
    pub late: Vec<usize>,
}

impl Segment {
    /// Compares the workers with these `ranks`.
    pub fn attendance(&self, ranks: &[usize]) -> Attendance {
        let mut attendance = Attendance::default();
        for lane in 0..LANES {
            let come_to = |&rank: &usize| (self.arrivals(rank).latest(lane), rank);
            let seen: Vec<_> = ranks.iter().map(come_to).collect();
            let (Some(last), Some(first)) = (seen.iter().min(), seen.iter().max()) else { break };
            attendance.meetings += last.0;
            attendance.late.extend(seen.iter().filter(|s| s.0 < first.0).map(|&(_, rank)| rank));
        }
        attendance.late.sort_unstable();
        attendance.late.dedup();
        attendance
    }
}
