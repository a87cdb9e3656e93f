//! The only synchronisation in this crate: one 32-bit word at which all workers meet.
//!
//! The word counts arrivals and never resets. With `n` workers, meeting `k` is complete once the
//! count reaches `k * n`. Every change to the word is a read-modify-write, so whoever sees a
//! complete count also sees what each worker wrote before it arrived.
//!
//! A worker may take its arrival back while the meeting is incomplete. Nobody reads its data until
//! then, so a wait that is given up leaves no trace. Two low bits say that someone sleeps on the
//! word and that a worker is gone. Sleepers compare the whole word, so they miss neither.
//!
//! The code is generic over [`Word`] so that the model check runs exactly what ships.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release};
use std::time::Duration;

use rustix::thread::futex;

const SLEEPER: u32 = 1;
const BROKEN: u32 = 2;
const ARRIVAL: u32 = 4;

/// An atomic word on which one can sleep.
pub(crate) trait Word {
    fn load(&self, order: Ordering) -> u32;
    fn fetch_add(&self, value: u32, order: Ordering) -> u32;
    fn fetch_or(&self, value: u32, order: Ordering) -> u32;
    fn fetch_and(&self, value: u32, order: Ordering) -> u32;
    fn compare_exchange(&self, old: u32, new: u32, order: Ordering) -> bool;
    /// Sleeps if the word holds `expected`, for at most `limit`. It may return early.
    fn sleep(&self, expected: u32, limit: Duration);
    fn wake_all(&self);
}

impl Word for AtomicU32 {
    fn load(&self, order: Ordering) -> u32 {
        self.load(order)
    }

    fn fetch_add(&self, value: u32, order: Ordering) -> u32 {
        self.fetch_add(value, order)
    }

    fn fetch_or(&self, value: u32, order: Ordering) -> u32 {
        self.fetch_or(value, order)
    }

    fn fetch_and(&self, value: u32, order: Ordering) -> u32 {
        self.fetch_and(value, order)
    }

    fn compare_exchange(&self, old: u32, new: u32, order: Ordering) -> bool {
        self.compare_exchange(old, new, order, Relaxed).is_ok()
    }

    // Without the `PRIVATE` flag a futex works across processes. Each error (a changed word, a
    // signal, the limit) means "look again", which the caller does anyway.
    fn sleep(&self, expected: u32, limit: Duration) {
        let limit = futex::Timespec::try_from(limit).ok();
        let _ = futex::wait(self, futex::Flags::empty(), expected, limit.as_ref());
    }

    fn wake_all(&self) {
        let _ = futex::wake(self, futex::Flags::empty(), i32::MAX as u32);
    }
}

/// What a waiting worker does next.
pub(crate) enum Wait {
    Spin,
    Sleep(Duration),
    GiveUp,
}

/// Why a meeting did not take place. The worker's arrival has been taken back.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Missed {
    GaveUp,
    Broken,
}

/// One worker's side of the barrier.
#[derive(Debug)]
pub(crate) struct Barrier {
    per_meeting: u32,
    /// The count at which the last meeting was complete.
    reached: u32,
    bank: usize,
}

impl Barrier {
    pub(crate) fn new(workers: usize) -> Self {
        Self { per_meeting: workers as u32 * ARRIVAL, reached: 0, bank: 0 }
    }

    /// How many come to a meeting.
    pub(crate) fn workers(&self) -> usize {
        (self.per_meeting / ARRIVAL) as usize
    }

    /// From the next meeting on only so many come. All of them must call it after the same one.
    pub(crate) fn keep(&mut self, workers: usize) {
        self.per_meeting = workers as u32 * ARRIVAL;
    }

    /// The bank that this worker may write before the next meeting. All have finished reading it,
    /// because they came to the last meeting.
    pub(crate) fn writable_bank(&self) -> usize {
        self.bank
    }

    /// The bank that all wrote before the last meeting. Nobody writes it again before the next.
    pub(crate) fn readable_bank(&self) -> usize {
        self.bank ^ 1
    }

    /// How many of the others are at the next meeting already. All, if one is gone.
    pub(crate) fn waiting(&self, word: &impl Word) -> usize {
        let seen = word.load(Relaxed);
        let arrivals = match seen & BROKEN {
            0 => seen.wrapping_sub(self.reached),
            _ => self.per_meeting - ARRIVAL,
        };
        (arrivals / ARRIVAL) as usize
    }

    /// Returns once all workers have arrived. Until then `wait` says how to pass the time.
    pub(crate) fn meet(
        &mut self,
        word: &impl Word,
        mut wait: impl FnMut() -> Wait,
    ) -> Result<(), Missed> {
        let target = self.reached.wrapping_add(self.per_meeting);
        // The count wraps, but is never a whole meeting away from the target.
        let complete = |seen: u32| seen.wrapping_sub(target).cast_signed() >= 0;

        let mut seen = word.fetch_add(ARRIVAL, AcqRel).wrapping_add(ARRIVAL);
        if complete(seen) && seen & SLEEPER != 0 {
            word.fetch_and(!SLEEPER, Relaxed);
            word.wake_all();
        }
        while !complete(seen) {
            let broken = seen & BROKEN != 0;
            match if broken { Wait::GiveUp } else { wait() } {
                Wait::Spin => {}
                Wait::Sleep(limit) => {
                    if word.compare_exchange(seen, seen | SLEEPER, Relaxed) {
                        word.sleep(seen | SLEEPER, limit);
                    }
                }
                Wait::GiveUp => {
                    if word.compare_exchange(seen, seen.wrapping_sub(ARRIVAL), Relaxed) {
                        return Err(if broken { Missed::Broken } else { Missed::GaveUp });
                    }
                }
            }
            seen = word.load(Acquire);
        }
        self.reached = target;
        self.bank ^= 1;
        Ok(())
    }
}

/// Fails every meeting that is not yet complete, now and later.
pub(crate) fn break_up(word: &impl Word) {
    word.fetch_or(BROKEN, Release);
    word.wake_all();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_count_may_wrap() {
        let start = 0u32.wrapping_sub(ARRIVAL);
        let word = AtomicU32::new(start);
        let mut barrier = Barrier { reached: start, ..Barrier::new(2) };
        assert_eq!(barrier.meet(&word, || Wait::GiveUp), Err(Missed::GaveUp));
        word.fetch_add(ARRIVAL, Relaxed);
        assert_eq!(barrier.meet(&word, || Wait::GiveUp), Ok(()));
    }
}
