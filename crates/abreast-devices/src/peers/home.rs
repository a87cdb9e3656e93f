//! A user's own secret: a file in their home folder, which the machines of a cluster often share.

use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::random;

/// What `statfs` calls NFS, Lustre, GPFS, BeeGFS, CephFS, PanFS and WekaFS.
const SHARED_FILE_SYSTEMS: [u32; 7] =
    [0x6969, 0x0bd0_0bd0, 0x4750_4653, 0x1983_0326, 0x00c3_6400, 0xaad7_aaea, 0x1803_1977];
const FEWEST_BYTES: usize = 32;

pub struct HomeSecret {
    pub bytes: Vec<u8>,
    /// Whether it is on a file system that is made for several machines.
    pub is_shared: bool,
}

/// Not under `XDG_STATE_HOME`, which is often set to a machine's own disk.
pub fn path(home: &Path) -> PathBuf {
    home.join(".local/state/abreast/secret")
}

impl HomeSecret {
    /// Reads the file, which the first rank to come makes.
    pub fn at(path: &Path) -> io::Result<Self> {
        let mut file = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => make(path)?,
            opened => opened?,
        };
        let status = file.metadata()?;
        if status.uid() != rustix::process::geteuid().as_raw() || status.mode() & 0o077 != 0 {
            return Err(io::Error::other("it is open to other users"));
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        if bytes.len() < FEWEST_BYTES {
            return Err(io::Error::other(format!("it has fewer than {FEWEST_BYTES} bytes")));
        }
        let kind = rustix::fs::fstatfs(&file)?.f_type as u32;
        Ok(Self { bytes, is_shared: SHARED_FILE_SYSTEMS.contains(&kind) })
    }
}

/// The file appears whole, and of ranks that make it at once, one wins.
fn make(path: &Path) -> io::Result<File> {
    let folder = path.parent().unwrap_or(path);
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(draft, "{}", blake3::Hash::from_bytes(random()?))?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
        _ => File::open(path),
    }
}
