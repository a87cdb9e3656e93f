//! The memory that a group shares, and its layout.
//!
//! A segment is a sealed memfd: it has no name, does not count against `/dev/shm`, cannot shrink
//! under a mapping, and vanishes with its last user. It holds a header, then for each lane two
//! banks of one slot a worker. Its size depends on the number of workers alone.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use memmap2::MmapRaw;
use rustix::fs::{self, MemfdFlags, SealFlags};

use crate::attendance::Arrivals;
use crate::barrier;

/// The most workers that one group can have.
pub const MAX_WORKERS: usize = 1024;
/// One lane serves the caller, the other the sums that run beside it.
pub(crate) const LANES: usize = 2;
/// The data that a worker passes in one round: little enough to stay in a core's own cache.
pub(crate) const CHUNK_BYTES: usize = 256 << 10;

/// Changes with the layout or the protocol, so that two versions never share a segment.
const MAGIC: u64 = u64::from_le_bytes(*b"abreast2");

/// Keeps a value out of its neighbours' cache lines, and out of the lines fetched with those.
#[repr(C, align(128))]
struct Apart<T>(T);

#[repr(C, align(4096))]
struct Header {
    magic: AtomicU64,
    workers: AtomicU32,
    /// The first so many of them are still in the group.
    members: AtomicU32,
    /// One more than the rank of the first worker that went; 0 while all are there.
    first_gone: AtomicU32,
    /// A bit for each CPU that some worker may run on.
    cpus: [AtomicU64; 16],
    barriers: [Apart<AtomicU32>; LANES],
    seats: [Seat; MAX_WORKERS],
    arrivals: [Arrivals; MAX_WORKERS],
}

/// Which process has a rank. All zero until one joins.
#[repr(C)]
pub(crate) struct Seat {
    pub(crate) taken: AtomicU32,
    pub(crate) pid: AtomicU32,
    pub(crate) started: AtomicU64,
    pub(crate) procfs: AtomicU64,
    /// One more than the CPU on which it last came to a meeting.
    pub(crate) cpu: AtomicU32,
}

/// What one worker shows the others in one round.
#[repr(C, align(128))]
pub(crate) struct Slot {
    pub(crate) label: Label,
    pub(crate) data: Chunk,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Label {
    /// A hash of all that the workers must agree on.
    pub(crate) signature: u64,
    /// A number that may differ by worker, such as the length of a message.
    pub(crate) note: u64,
}

#[repr(C, align(64))]
pub(crate) struct Chunk(pub(crate) [u8; CHUNK_BYTES]);

/// The shared memory of one group of workers.
///
/// One process creates it and hands its descriptor to the workers, who each
/// [`join`](crate::Group::join) it. The descriptor is closed on `exec` unless the caller clears
/// that flag.
#[derive(Debug)]
pub struct Segment {
    fd: OwnedFd,
    map: MmapRaw,
    workers: usize,
}

impl Segment {
    /// Creates the memory for `workers` workers: about 1 MiB each, whatever they will exchange.
    pub fn create(workers: usize) -> io::Result<Segment> {
        if !(1..=MAX_WORKERS).contains(&workers) {
            let why = format!("a group has 1 to {MAX_WORKERS} workers, not {workers}");
            return Err(io::Error::new(ErrorKind::InvalidInput, why));
        }
        let fd =
            fs::memfd_create("abreast-group", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&fd, bytes_for(workers) as u64)?;
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let segment = Segment { map: MmapRaw::map_raw(&fd)?, fd, workers };
        segment.header().workers.store(workers as u32, SeqCst);
        segment.header().members.store(workers as u32, SeqCst);
        segment.header().magic.store(MAGIC, SeqCst);
        Ok(segment)
    }

    /// Maps a segment that another process created, having checked that it is one.
    pub(crate) fn open(fd: BorrowedFd<'_>) -> io::Result<Segment> {
        let foreign = || {
            let why = "it is not the memory of a group, or is from another version of abreast";
            io::Error::new(ErrorKind::InvalidData, why)
        };
        let bytes = fs::fstat(fd)?.st_size as usize;
        let sealed = fs::fcntl_get_seals(fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !sealed || bytes < size_of::<Header>() {
            return Err(foreign());
        }
        let fd = fd.try_clone_to_owned()?;
        let mut segment = Segment { map: MmapRaw::map_raw(&fd)?, fd, workers: 0 };
        segment.workers = segment.header().workers.load(SeqCst) as usize;
        if segment.header().magic.load(SeqCst) != MAGIC
            || segment.workers > MAX_WORKERS
            || bytes != bytes_for(segment.workers)
        {
            return Err(foreign());
        }
        Ok(segment)
    }

    /// How many workers the segment was made for.
    pub fn workers(&self) -> usize {
        self.workers
    }

    /// Says that a worker has ended. Whoever waits for the group, now or later, gets an error that
    /// names the first worker so marked. Collectives that all had already reached still finish.
    /// Nobody misses a worker that the group has [let go](crate::Group::keep).
    pub fn mark_gone(&self, rank: usize) {
        let header = self.header();
        if (self.members().len()..self.workers).contains(&rank) {
            return;
        }
        let _ = header.first_gone.compare_exchange(0, rank as u32 + 1, SeqCst, SeqCst);
        for word in &header.barriers {
            barrier::break_up(&word.0);
        }
    }

    pub(crate) fn first_gone(&self) -> Option<usize> {
        (self.header().first_gone.load(SeqCst) as usize).checked_sub(1)
    }

    pub(crate) fn barrier(&self, lane: usize) -> &AtomicU32 {
        &self.header().barriers[lane].0
    }

    pub(crate) fn seats(&self) -> &[Seat] {
        &self.header().seats[..self.workers]
    }

    /// The seats of the workers that are still in the group.
    pub(crate) fn members(&self) -> &[Seat] {
        &self.seats()[..self.workers.min(self.header().members.load(SeqCst) as usize)]
    }

    pub(crate) fn keep(&self, workers: usize) {
        self.header().members.fetch_min(workers as u32, SeqCst);
    }

    pub(crate) fn arrivals(&self, rank: usize) -> &Arrivals {
        &self.header().arrivals[rank]
    }

    pub(crate) fn add_cpu(&self, cpu: usize) {
        if let Some(bits) = self.header().cpus.get(cpu / 64) {
            bits.fetch_or(1 << (cpu % 64), Relaxed);
        }
    }

    /// How many CPUs the workers that have joined may run on, together.
    pub(crate) fn cpus(&self) -> usize {
        self.header().cpus.iter().map(|bits| bits.load(Relaxed).count_ones() as usize).sum()
    }

    /// Where a slot is. When it may be read or written is for the lane to know.
    pub(crate) fn slot(&self, lane: usize, bank: usize, rank: usize) -> *mut Slot {
        assert!(lane < LANES && bank < 2 && rank < self.workers);
        let slots = self.map.as_mut_ptr().wrapping_add(size_of::<Header>()).cast::<Slot>();
        slots.wrapping_add((lane * 2 + bank) * self.workers + rank)
    }

    #[allow(unsafe_code)]
    fn header(&self) -> &Header {
        // SAFETY: The mapping starts on a page, is at least as long as a header and cannot shrink.
        // A header is made of atomics, for which any bits and any concurrent use are valid.
        unsafe { &*self.map.as_ptr().cast::<Header>() }
    }
}

impl AsFd for Segment {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

fn bytes_for(workers: usize) -> usize {
    size_of::<Header>() + LANES * 2 * workers * size_of::<Slot>()
}
