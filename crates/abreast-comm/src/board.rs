//! The board: a few shared bytes where each worker shows its supervisor what it is doing.
//!
//! The supervisor reads it to tell a hang from a long wait, and to say at which step a fault came.
//! Writing costs no system call, and no collective depends on it.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::MmapRaw;
use rustix::fs::{self, MemfdFlags, SealFlags};

/// Something that may take long. Only the last can be a hang.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// Running code that the others are meant to wait for, such as `abreast.once`.
    Alone,
    /// Waiting for someone to type.
    Prompting,
    /// Writing a checkpoint.
    Saving,
    /// Its GPU has not finished a collective that all workers have enqueued.
    OnDevice,
}

/// What a worker says of itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Doing {
    /// The steps that it has finished, if its script counts them with `abreast.resume`.
    pub step: Option<u64>,
    /// See [`Activity::Alone`].
    pub alone: bool,
    /// See [`Activity::Prompting`].
    pub prompting: bool,
    /// See [`Activity::Saving`].
    pub saving: bool,
    /// See [`Activity::OnDevice`].
    pub on_device: bool,
}

/// One worker's cache line. A program may be older than its launcher, so only add to the end.
#[repr(C, align(64))]
struct Words {
    /// One more than the steps finished.
    step: AtomicU64,
    /// How many of each [`Activity`] are under way.
    activities: [AtomicU64; 4],
}

/// The supervisor's side: every worker's row. Workers inherit its descriptor.
#[derive(Debug)]
pub struct Board {
    memory: File,
    map: MmapRaw,
}

impl Board {
    /// A board on which nobody shows anything yet.
    pub fn create(workers: usize) -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let memory = File::from(fs::memfd_create("abreast-board", flags)?);
        memory.set_len((workers * size_of::<Words>()) as u64)?;
        fs::fcntl_add_seals(&memory, SealFlags::SHRINK)?;
        Ok(Self { map: MmapRaw::map_raw(&memory)?, memory })
    }

    /// What the workers are doing, by rank.
    pub fn read(&self) -> Vec<Doing> {
        let doing = |row: &Words| {
            let step = row.step.load(Relaxed).checked_sub(1);
            let [alone, prompting, saving, on_device] =
                row.activities.each_ref().map(|n| n.load(Relaxed) > 0);
            Doing { step, alone, prompting, saving, on_device }
        };
        rows(&self.map).iter().map(doing).collect()
    }
}

impl AsFd for Board {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.memory.as_fd()
    }
}

/// A worker's side: its own row. The default one is on no board, and shows nothing.
#[derive(Debug, Default)]
pub struct Row(Option<(MmapRaw, usize)>);

impl Row {
    /// The row of worker `rank` on the [`Board`] behind `fd`, which may then be closed.
    pub fn open(fd: BorrowedFd<'_>, rank: usize) -> io::Result<Self> {
        let is_sealed = fs::fcntl_get_seals(fd)?.contains(SealFlags::SHRINK);
        match is_sealed.then(|| MmapRaw::map_raw(&fd)).transpose()? {
            Some(map) if rank < rows(&map).len() => Ok(Self(Some((map, rank)))),
            _ => Err(io::Error::new(ErrorKind::InvalidData, format!("no board has a row {rank}"))),
        }
    }

    /// Shows how many steps this worker has finished.
    pub fn show_step(&self, finished: u64) {
        if let Some(words) = self.words() {
            words.step.store(finished.saturating_add(1), Relaxed);
        }
    }

    /// Shows `activity` until it has been [ended](Self::end) as often as it has been begun.
    pub fn begin(&self, activity: Activity) {
        if let Some(words) = self.words() {
            words.activities[activity as usize].fetch_add(1, Relaxed);
        }
    }

    /// Undoes one [`Self::begin`].
    pub fn end(&self, activity: Activity) {
        if let Some(words) = self.words() {
            words.activities[activity as usize].fetch_sub(1, Relaxed);
        }
    }

    /// Shows `activity` while `work` runs.
    pub fn showing<T>(&self, activity: Activity, work: impl FnOnce() -> T) -> T {
        self.begin(activity);
        let outcome = work();
        self.end(activity);
        outcome
    }

    fn words(&self) -> Option<&Words> {
        self.0.as_ref().map(|(map, rank)| &rows(map)[*rank])
    }
}

#[allow(unsafe_code)]
fn rows(map: &MmapRaw) -> &[Words] {
    // SAFETY: The mapping starts on a page, and its file is sealed against shrinking. A row is made
    // of atomics, for which any bits and any concurrent use are valid.
    unsafe { std::slice::from_raw_parts(map.as_ptr().cast(), map.len() / size_of::<Words>()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_shows_its_step_and_an_activity_until_the_outermost_ends() {
        let board = Board::create(2).unwrap();
        let (row, idle) = (Row::open(board.as_fd(), 1).unwrap(), Doing::default());
        row.show_step(0);
        row.showing(Activity::Saving, || {
            row.showing(Activity::Saving, || ());
            assert_eq!(board.read(), [idle, Doing { step: Some(0), saving: true, ..idle }]);
        });
        assert_eq!(board.read()[1], Doing { step: Some(0), ..idle });
        assert!(Row::open(board.as_fd(), 2).is_err());
    }
}
