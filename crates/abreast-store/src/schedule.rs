//! When the next checkpoint is due, for Rust programs and Python scripts alike.

use std::time::{Duration, Instant};

/// How often checkpoints are saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Every {
    /// After each multiple of this many steps; 0 saves only at the end and on request.
    Steps(u64),
    /// After the first step that ends this long after the last save.
    Time(Duration),
}

/// Knows when the last save was. Each process has its own clock, so a run asks only its lead's.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    every: Every,
    saved_step: u64,
    saved_at: Instant,
}

impl Schedule {
    /// Counts from step 0, and from now.
    pub fn new(every: Every) -> Self {
        Self { every, saved_step: 0, saved_at: Instant::now() }
    }

    /// Counts from `step`, which has just been saved or restored.
    pub fn saved(&mut self, step: u64) {
        (self.saved_step, self.saved_at) = (step, Instant::now());
    }

    /// Whether to save, with `step` steps finished. A save that is put off stays due.
    pub fn is_due(&self, step: u64) -> bool {
        match self.every {
            Every::Steps(0) => false,
            Every::Steps(steps) => step / steps > self.saved_step / steps,
            Every::Time(time) => step > self.saved_step && self.saved_at.elapsed() >= time,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn due_after(every: Every, saved: u64) -> Vec<u64> {
        let mut schedule = Schedule::new(every);
        schedule.saved(saved);
        (saved..8).filter(|&step| schedule.is_due(step)).collect()
    }

    #[test]
    fn a_save_is_due_from_the_next_multiple_until_it_is_made() {
        assert_eq!(due_after(Every::Steps(3), 4), [6, 7]);
        assert_eq!(due_after(Every::Steps(3), 6), [0; 0]);
        assert_eq!(due_after(Every::Steps(0), 0), [0; 0]);
    }

    #[test]
    fn a_timed_save_needs_its_time_and_a_new_step() {
        assert_eq!(due_after(Every::Time(Duration::ZERO), 5), [6, 7]);
        assert_eq!(due_after(Every::Time(Duration::MAX), 5), [0; 0]);
    }
}
