//! Rounds, out of which every collective is built: write your own slot, meet, read any slot.
//!
//! Rounds alternate between two banks of slots, so one meeting a round is enough. The slots are
//! lent out as slices that borrow the lane, and meeting takes `&mut self`: no slice can outlive
//! the round in which the barrier makes it safe.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::barrier::{Barrier, Missed, Wait};
use crate::cores::Cores;
use crate::process::Process;
use crate::segment::{CHUNK_BYTES, Label, Segment, Slot};
use crate::step::Step;
use crate::{Attempt, Error};

/// Spinning for milliseconds gains nothing on a quiet machine. On a busy one it costs a fifth of a
/// step, as it keeps a core from the peer that is awaited.
const SPIN: Duration = Duration::from_micros(250);
/// Between two looks. Reading the clock takes more from a hyperthread next door than pausing does.
const PAUSES: usize = 8;
/// How often a sleeping worker looks for dead peers.
const PATROL: Duration = Duration::from_millis(100);

/// The lane of the caller's own collectives.
pub(crate) const FOREGROUND: usize = 0;
/// The lane of the sums that run on a thread.
pub(crate) const BACKGROUND: usize = 1;

#[derive(Debug)]
pub(crate) struct Lane {
    segment: Arc<Segment>,
    index: usize,
    barrier: Barrier,
    member: Member,
    last_patrol: Instant,
    /// How many meetings have taken place.
    meetings: u64,
    /// How long to wait at the first meeting of a collective.
    pub(crate) timeout: Option<Duration>,
    /// The time spent at such first meetings, waiting for the others to come.
    pub(crate) waited: Duration,
}

/// What a worker knows about itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Member {
    pub(crate) rank: usize,
    pub(crate) process: Option<Process>,
    pub(crate) cores: Cores,
}

impl Lane {
    /// The caller holds the member's seat, and makes each lane of it once.
    pub(crate) fn new(segment: Arc<Segment>, index: usize, member: Member) -> Self {
        let barrier = Barrier::new(segment.members().len());
        Self {
            segment,
            index,
            barrier,
            member,
            last_patrol: Instant::now(),
            meetings: 0,
            timeout: None,
            waited: Duration::ZERO,
        }
    }

    pub(crate) fn rank(&self) -> usize {
        self.member.rank
    }

    pub(crate) fn workers(&self) -> usize {
        self.barrier.workers()
    }

    pub(crate) fn keep(&mut self, workers: usize) {
        self.barrier.keep(workers);
    }

    pub(crate) fn waiting(&self) -> usize {
        self.barrier.waiting(self.segment.barrier(self.index))
    }

    /// Where to write what the others will read after the next meeting.
    pub(crate) fn outbox(&mut self) -> &mut [u8] {
        &mut self.own_slot().data.0
    }

    pub(crate) fn set_note(&mut self, note: u64) {
        self.own_slot().label.note = note;
    }

    /// What a worker had in its outbox at the last meeting.
    pub(crate) fn inbox(&self, rank: usize) -> &[u8] {
        // SAFETY: See `readable`. Callers of `claim` vouch that nobody is here meanwhile.
        unsafe { &(*self.readable(rank)).data.0 }
    }

    pub(crate) fn note(&self, rank: usize) -> u64 {
        self.label(rank).note
    }

    /// One stretch of every worker's inbox, to read and to write. Each worker finds what was
    /// written in its outbox, after the next meeting.
    ///
    /// # Safety
    ///
    /// In this round no worker may call `inbox`, or claim a stretch that overlaps this one.
    pub(crate) unsafe fn claim(&mut self, stretch: Range<usize>) -> Vec<&mut [u8]> {
        assert!(stretch.start <= stretch.end && stretch.end <= CHUNK_BYTES);
        // SAFETY: See `readable`; and the caller vouches that this stretch is its alone.
        let claimed = |rank| unsafe {
            let data = (&raw mut (*self.readable(rank)).data).cast::<u8>();
            std::slice::from_raw_parts_mut(data.add(stretch.start), stretch.len())
        };
        (0..self.workers()).map(claimed).collect()
    }

    fn label(&self, rank: usize) -> Label {
        // SAFETY: See `readable`.
        unsafe { (*self.readable(rank)).label }
    }

    /// The slot is aligned, inside the mapping and valid for any bits. Its owner does not touch it
    /// until this worker meets again, which it cannot while the lane is borrowed.
    fn readable(&self, rank: usize) -> *mut Slot {
        self.segment.slot(self.index, self.barrier.readable_bank(), rank)
    }

    fn own_slot(&mut self) -> &mut Slot {
        let slot = self.segment.slot(self.index, self.barrier.writable_bank(), self.rank());
        // SAFETY: Nobody else touches this slot until this worker meets again, which it cannot
        // while the lane is borrowed.
        unsafe { &mut *slot }
    }

    /// Ends a round. The first round of a collective passes its step, to be compared.
    ///
    /// Only that round can time out or find a mismatch, so either leaves the caller's data as it
    /// was. After it all workers are known to be inside the same collective.
    pub(crate) fn meet(&mut self, first_of: Option<&Step<'_>>) -> Result<(), Error> {
        let Some(step) = first_of else { return self.wait_for_all(None) };
        let signature = step.signature();
        self.own_slot().label.signature = signature;
        let arrived = Instant::now();
        let met = self.wait_for_all(self.timeout);
        self.waited += arrived.elapsed();
        met?;
        if (0..self.workers()).all(|rank| self.label(rank).signature == signature) {
            return Ok(());
        }
        // All see the same signatures, so all are here.
        Err(Error::OutOfStep { attempts: self.compare(step.attempt())? })
    }

    fn compare(&mut self, own: Attempt) -> Result<Vec<Attempt>, Error> {
        let text = format!("{}\n{}", own.collective, own.tag);
        let len = text.len().min(CHUNK_BYTES);
        self.outbox()[..len].copy_from_slice(&text.as_bytes()[..len]);
        self.set_note(len as u64);
        self.wait_for_all(None)?;
        let attempt = |rank| {
            let text = String::from_utf8_lossy(&self.inbox(rank)[..self.note(rank) as usize]);
            let (collective, tag) = text.split_once('\n').unwrap_or_default();
            Attempt { tag: tag.to_owned(), collective: collective.to_owned() }
        };
        Ok((0..self.workers()).map(attempt).collect())
    }

    fn wait_for_all(&mut self, timeout: Option<Duration>) -> Result<(), Error> {
        let Self { segment, member, last_patrol, .. } = self;
        segment.arrivals(member.rank).note(self.index, self.meetings + 1);
        // The background thread only runs where cores are to spare, and is not where its worker is.
        let in_background = self.index == BACKGROUND;
        if !in_background {
            member.cores.show(segment);
        }
        let mut began = None;
        let wait = || {
            let now = Instant::now();
            let (since, may_spin) =
                *began.get_or_insert_with(|| (now, in_background || member.cores.settle(segment)));
            let waited = now - since;
            if may_spin && waited < SPIN {
                (0..PAUSES).for_each(|_| std::hint::spin_loop());
                return Wait::Spin;
            }
            let left = timeout.map_or(PATROL, |limit| limit.saturating_sub(waited));
            if (waited >= PATROL || left.is_zero()) && now - *last_patrol >= PATROL {
                *last_patrol = now;
                if let Some(rank) = member.process.and_then(|own| own.find_dead(segment)) {
                    segment.mark_gone(rank);
                    return Wait::Spin;
                }
            }
            if left.is_zero() { Wait::GiveUp } else { Wait::Sleep(left.min(PATROL)) }
        };
        self.barrier.meet(segment.barrier(self.index), wait).map_err(|missed| match missed {
            Missed::GaveUp => Error::TimedOut,
            Missed::Broken => Error::WorkerLost { rank: segment.first_gone().unwrap_or_default() },
        })?;
        self.meetings += 1;
        Ok(())
    }
}
