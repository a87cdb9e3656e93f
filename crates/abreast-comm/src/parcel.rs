//! Hands a large block, such as a batch, to the other workers without a copy for each.
//!
//! The block is written once to a memfd. Each reader maps it copy-on-write: pages are shared until
//! written, and writes stay private. Readers keep it as long as they like, and a crash leaves
//! nothing behind.
//!
//! New pages cost several times what the copy does, so large memfds are used again. A reader's lock
//! says that one is still mapped: the kernel holds it until the last mapping goes, a fork's too.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::ops::{Deref, DerefMut};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex};

use memmap2::{MmapMut, MmapOptions};
use rustix::fs::{self, FlockOperation, MemfdFlags, SealFlags};

use crate::Ticket;

/// Linux allows a process about 65,000 mappings. Beyond this many, parcels are copied instead.
const MAX_MAPPED: usize = 16_000;
static MAPPED: AtomicUsize = AtomicUsize::new(0);

const FIXED_SIZE: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW);

const WORTH_KEEPING_BYTES: usize = 1 << 20;
const MOST_SPARE: usize = 6;
/// The files of parcels that are no longer on offer, oldest first.
static SPARE: Mutex<Vec<Block>> = Mutex::new(Vec::new());

/// So they do on Linux. A sandbox's own kernel might let a batch change under its reader.
static MAPPINGS_HOLD_LOCKS: LazyLock<bool> = LazyLock::new(|| {
    let try_it = || {
        let block = Block::new(1)?;
        let _mapped = Contents::open(&Ticket::new(block.file.as_fd())?)?;
        io::Result::Ok(!block.is_unused())
    };
    try_it().unwrap_or(false)
});

#[derive(Debug)]
struct Block {
    file: File,
    len: usize,
    /// A fork has the same files, and must leave them alone.
    process: u32,
}

impl Block {
    fn new(len: usize) -> io::Result<Block> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(fs::memfd_create("abreast-parcel", flags)?);
        file.set_len(len as u64)?;
        fs::fcntl_add_seals(&file, FIXED_SIZE)?;
        Ok(Block { file, len, process: std::process::id() })
    }

    fn spare(len: usize) -> Option<Block> {
        let mut spare = SPARE.try_lock().ok().filter(|_| *MAPPINGS_HOLD_LOCKS)?;
        let found = spare.iter().position(|block| block.len == len && block.is_unused())?;
        Some(spare.remove(found))
    }

    fn is_unused(&self) -> bool {
        self.process == std::process::id()
            && fs::flock(&self.file, FlockOperation::NonBlockingLockExclusive).is_ok()
            && fs::flock(&self.file, FlockOperation::Unlock).is_ok()
    }
}

/// Bytes on offer to other processes. Keep it until all have opened its [`Ticket`].
#[derive(Debug)]
pub struct Parcel(Option<Block>);

impl Parcel {
    /// Copies `bytes` into shared memory.
    pub fn new(bytes: &[u8]) -> io::Result<Parcel> {
        let block = Block::spare(bytes.len()).map_or_else(|| Block::new(bytes.len()), Ok)?;
        block.file.write_all_at(bytes, 0)?;
        Ok(Parcel(Some(block)))
    }

    /// What [`Contents::open`] takes.
    pub fn ticket(&self) -> io::Result<Ticket> {
        Ticket::new(self.0.as_ref().expect("only `drop` takes it").file.as_fd())
    }
}

impl Drop for Parcel {
    fn drop(&mut self) {
        if let Some(block) = self.0.take().filter(|block| block.len >= WORTH_KEEPING_BYTES)
            && let Ok(mut spare) = SPARE.try_lock()
        {
            if spare.len() == MOST_SPARE {
                spare.remove(0);
            }
            spare.push(block);
        }
    }
}

/// One reader's own view of a [`Parcel`], which starts on a page. It holds no descriptor.
#[derive(Debug)]
pub struct Contents(MmapMut);

impl Contents {
    /// Maps a parcel that is still on offer.
    #[allow(unsafe_code)]
    pub fn open(ticket: &Ticket) -> io::Result<Contents> {
        let mut file = File::from(ticket.open()?);
        if !fs::fcntl_get_seals(&file)?.contains(FIXED_SIZE) {
            return Err(io::Error::new(ErrorKind::InvalidData, "the ticket is not a parcel's"));
        }
        let map = if MAPPED.load(Relaxed) < MAX_MAPPED {
            fs::flock(&file, FlockOperation::LockShared)?;
            // SAFETY: The seals keep the file's size, and the lock its bytes.
            unsafe { MmapOptions::new().map_copy(&file)? }
        } else {
            // The kernel merges neighbouring anonymous mappings, so these do not add up.
            let mut copy = MmapMut::map_anon(file.metadata()?.len() as usize)?;
            file.read_exact(&mut copy)?;
            copy
        };
        MAPPED.fetch_add(1, Relaxed);
        Ok(Contents(map))
    }
}

impl Deref for Contents {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Contents {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Contents {
    fn drop(&mut self) {
        MAPPED.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn contents_are_private_and_outlive_the_parcel() {
        let parcel = Parcel::new(b"batch").unwrap();
        let ticket = parcel.ticket().unwrap().to_string().parse().unwrap();
        let [mut edited, kept] = [(); 2].map(|()| Contents::open(&ticket).unwrap());
        drop(parcel);
        edited[0] = b'm';
        assert_eq!([&*edited, &*kept], [b"match", b"batch"]);

        let _in_its_place = Parcel::new(b"other").unwrap();
        assert!(Contents::open(&ticket).is_err());
    }

    #[test]
    fn a_large_file_is_used_again_only_once_nobody_maps_it() {
        let send = |byte| {
            let parcel = Parcel::new(&vec![byte; WORTH_KEEPING_BYTES]).unwrap();
            let ticket = parcel.ticket().unwrap();
            (Contents::open(&ticket).unwrap(), ticket)
        };
        let ((kept, first), (dropped, second)) = (send(1), send(2));
        drop(dropped);
        let (latest, third) = send(3);
        assert!(first != second && third == second);
        assert!(kept.iter().all(|&byte| byte == 1) && latest.iter().all(|&byte| byte == 3));
    }

    #[test]
    fn more_can_be_kept_than_are_mapped() {
        let parcel = Parcel::new(b"batch").unwrap();
        let ticket = parcel.ticket().unwrap();
        let kept: Vec<_> = (0..MAX_MAPPED + 9).map(|_| Contents::open(&ticket).unwrap()).collect();
        assert!(kept.iter().all(|contents| **contents == *b"batch"));
    }
}
