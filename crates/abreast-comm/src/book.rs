//! The shared memory behind a [`Ledger`](crate::Ledger): where each worker is, a table of
//! entries, and the bytes that they point to.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Deref;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};

use crate::{MAX_WORKERS, Ticket};

const BUCKETS: usize = 1 << 11;
/// Bytes further back than this are given back to the kernel.
const KEPT_BYTES: u64 = 16 << 20;
/// The lock is held for a few instructions, so a holder that takes this long has died.
const STALE_LOCK: Duration = Duration::from_secs(2);

/// It is only used under the book's lock.
#[repr(transparent)]
pub(crate) struct Word(AtomicU64);

impl Word {
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub(crate) fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    /// Returns the value before.
    pub(crate) fn add(&self, value: u64) -> u64 {
        self.0.fetch_add(value, Relaxed)
    }
}

/// Where one worker is.
#[repr(C)]
pub(crate) struct Place {
    /// The meeting and the job of its latest two visits, the latest first.
    pub(crate) visits: [[Word; 2]; 2],
    /// The meeting at which it waits, or 0; and whether all have been to that site before.
    pub(crate) waits_at: Word,
    pub(crate) is_common: Word,
    /// The key of the entry that would end its wait.
    pub(crate) waits_for: Word,
}

/// A job that one worker has taken on, and what came of it.
#[repr(C)]
pub(crate) struct Entry {
    pub(crate) key: Word,
    /// It is free once a later collective has taken place, or nobody is left to read it.
    pub(crate) epoch: Word,
    pub(crate) unread: Word,
    pub(crate) serial: Word,
    pub(crate) actor: Word,
    pub(crate) is_unanimous: Word,
    pub(crate) is_posted: Word,
    pub(crate) value: [Word; 2],
}

impl Entry {
    fn is_free(&self, epoch: u64) -> bool {
        self.epoch.get() < epoch || self.unread.get() == 0
    }
}

#[repr(C)]
pub(crate) struct Pages {
    lock: AtomicU64,
    pub(crate) entries_made: Word,
    bytes_written: Word,
    pub(crate) places: [Place; MAX_WORKERS],
    buckets: [[Entry; 8]; BUCKETS],
}

impl Pages {
    pub(crate) fn find(&self, key: u64, epoch: u64) -> Option<&Entry> {
        self.bucket(key).iter().find(|entry| entry.key.get() == key && !entry.is_free(epoch))
    }

    /// A free entry for `key`, or else the oldest of those in its way.
    pub(crate) fn room(&self, key: u64, epoch: u64) -> Result<&Entry, &Entry> {
        let bucket = self.bucket(key);
        let oldest = || bucket.iter().min_by_key(|e| e.serial.get()).expect("it has entries");
        bucket.iter().find(|entry| entry.is_free(epoch)).ok_or_else(oldest)
    }

    fn bucket(&self, key: u64) -> &[Entry] {
        &self.buckets[key as usize % BUCKETS]
    }
}

pub(crate) struct Locked<'a>(&'a Pages);

impl Deref for Locked<'_> {
    type Target = Pages;

    fn deref(&self) -> &Pages {
        self.0
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.0.lock.store(0, Release);
    }
}

/// One process creates it, and the other workers inherit it or open its [`Ticket`].
#[derive(Debug)]
pub struct Book {
    file: File,
    map: MmapRaw,
}

impl Book {
    /// An empty book.
    pub fn create() -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(fs::memfd_create("abreast-book", flags)?);
        file.set_len(size_of::<Pages>() as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        Self::map(file)
    }

    /// Another process's book.
    pub fn open(ticket: &Ticket) -> io::Result<Self> {
        Self::map(ticket.open()?.into())
    }

    /// What [`Self::open`] takes.
    pub fn ticket(&self) -> io::Result<Ticket> {
        Ticket::new(self.file.as_fd())
    }

    fn map(file: File) -> io::Result<Self> {
        let is_sealed = fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        if !is_sealed || file.metadata()?.len() < size_of::<Pages>() as u64 {
            return Err(io::Error::new(ErrorKind::InvalidData, "the ticket is not a book's"));
        }
        Ok(Self { map: MmapOptions::new().len(size_of::<Pages>()).map_raw(&file)?, file })
    }

    #[allow(unsafe_code)]
    pub(crate) fn lock(&self) -> Locked<'_> {
        // SAFETY: The mapping starts on a page and is large enough, and its file is sealed against
        // shrinking. It is made of atomics, for which any bits and any concurrent use are valid.
        let pages = unsafe { &*self.map.as_ptr().cast::<Pages>() };
        let mut since = None;
        while pages.lock.swap(1, Acquire) != 0
            && since.get_or_insert_with(Instant::now).elapsed() < STALE_LOCK
        {
            std::thread::yield_now();
        }
        Locked(pages)
    }

    /// Returns where the bytes are, for [`Self::read`].
    pub(crate) fn write(&self, bytes: &[u8]) -> io::Result<[u64; 2]> {
        let (first, len) = (size_of::<Pages>() as u64, bytes.len() as u64);
        let before = self.lock().bytes_written.add(len);
        self.file.write_all_at(bytes, first + before)?;
        if before > KEPT_BYTES && before / KEPT_BYTES != (before + len) / KEPT_BYTES {
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            fs::fallocate(&self.file, flags, first, before - KEPT_BYTES)?;
        }
        Ok([first + before, len])
    }

    pub(crate) fn read(&self, [offset, len]: [u64; 2]) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len as usize];
        self.file.read_exact_at(&mut bytes, offset)?;
        Ok(bytes)
    }
}
