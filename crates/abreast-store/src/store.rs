//! A folder of checkpoints with one writer.
//!
//! A checkpoint is written and synced under a hidden name, then renamed, and leaves by a rename
//! before its files are deleted. So a crash at any moment leaves whole checkpoints and at most a
//! hidden folder, which the next writer removes. Pruning follows a successful save and spares it.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::checkpoint::{self, Name};
use crate::{Checkpoint, Error, Result, State, disk};

const LOCK: &str = ".lock";
const INCOMING: &str = ".incoming";
const OUTGOING: &str = ".outgoing";

/// How a [`Store`] behaves.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// How many checkpoints stay after a save; `None` keeps all. By default 3.
    pub keep: Option<NonZeroUsize>,
    /// How long to wait for the lock. By default a second, in which a killed run lets go of it.
    pub patience: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self { keep: NonZeroUsize::new(3), patience: Duration::from_secs(1) }
    }
}

/// What a search for the newest good checkpoint found.
#[derive(Debug)]
pub struct Restored {
    /// The checkpoint and its state, if there is a good one.
    pub newest: Option<(Checkpoint, State)>,
    /// An [`Error::Damaged`] for each newer one, to be shown to the user.
    pub damaged: Vec<Error>,
}

impl Restored {
    /// Loads the last good one of `checkpoints`. A newer format ends the search with an error, as
    /// going back behind it would discard work.
    pub fn among(checkpoints: &[PathBuf]) -> Result<Self> {
        let mut damaged = Vec::new();
        for path in checkpoints.iter().rev() {
            match Checkpoint::open(path).and_then(|found| found.load().map(|state| (found, state)))
            {
                Ok(newest) => return Ok(Self { newest: Some(newest), damaged }),
                Err(error @ Error::Damaged { .. }) => damaged.push(error),
                Err(error) => return Err(error),
            }
        }
        Ok(Self { newest: None, damaged })
    }

    /// For a run that goes on from here: a line on each damaged one, and on what is used instead.
    pub fn notes(&self) -> Vec<String> {
        let instead = match self.newest.as_ref().and_then(|(found, _)| found.path().file_name()) {
            Some(name) => format!("using `{}`", name.display()),
            None => "none is good; starting afresh".to_owned(),
        };
        self.damaged.iter().map(|error| format!("{}; {instead}", error.summary())).collect()
    }
}

/// The right to write to a folder of checkpoints, held until this is dropped or the process ends.
#[derive(Debug)]
pub struct Store {
    folder: PathBuf,
    keep: Option<NonZeroUsize>,
    lock: File,
    damaged: Vec<PathBuf>,
}

impl Store {
    /// Creates the folder if need be, and takes its lock.
    pub fn open(folder: impl AsRef<Path>, options: Options) -> Result<Self> {
        // The program may change its working directory later.
        let folder = folder.as_ref();
        let folder = std::path::absolute(folder).map_err(Error::io("find the folder", folder))?;
        if !folder.is_dir() {
            fs::create_dir_all(&folder)
                .and_then(|()| disk::sync_folder(disk::parent(&folder)))
                .map_err(Error::io("create the folder", &folder))?;
        }
        let lock = lock(&folder, options.patience)?;
        let store = Self { folder, keep: options.keep, lock, damaged: Vec::new() };
        store.sweep()?;
        Ok(store)
    }

    /// The folder, as an absolute path.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Loads the newest good checkpoint. Damaged ones that it passes are never deleted: the next
    /// save renames them to `damaged-step-…`.
    pub fn restore(&mut self) -> Result<Restored> {
        let mut checkpoints = Checkpoint::list(&self.folder)?;
        let restored = Restored::among(&checkpoints)?;
        self.damaged = checkpoints.split_off(checkpoints.len() - restored.damaged.len());
        Ok(restored)
    }

    /// Publishes a checkpoint, prunes older ones, and returns its path. If it cannot be written,
    /// the folder stays as it was.
    pub fn save(&mut self, state: &State) -> Result<PathBuf> {
        let incoming = self.folder.join(INCOMING);
        fs::create_dir(&incoming).map_err(Error::io("write to", &self.folder))?;
        let published =
            checkpoint::write(&incoming, state).and_then(|()| self.publish(&incoming, state.step));
        let swept = self.sweep();
        let path = published?;
        swept.and_then(|()| self.prune(&path))?;
        Ok(path)
    }

    fn publish(&mut self, incoming: &Path, step: u64) -> Result<PathBuf> {
        while let Some(damaged) = self.damaged.pop() {
            self.set_aside(&damaged)?;
        }
        let taken = Checkpoint::list(&self.folder)?;
        let taken = taken.iter().filter_map(|path| Name::of(path)).rfind(|name| name.step == step);
        let name = Name { step, repeat: taken.map_or(0, |name| name.repeat.saturating_add(1)) };
        let path = self.folder.join(name.to_string());
        fs::rename(incoming, &path)
            .and_then(|()| disk::sync_folder(&self.folder))
            .map_err(Error::io("publish", &path))?;
        Ok(path)
    }

    fn set_aside(&self, damaged: &Path) -> Result<()> {
        let name = damaged.file_name().unwrap_or_default().display();
        let mut aside = self.folder.join(format!("damaged-{name}"));
        while aside.exists() {
            aside.as_mut_os_string().push("-again");
        }
        match fs::rename(damaged, aside) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result.map_err(Error::io("rename", damaged)),
        }
    }

    /// Only checkpoints before `saved` are candidates, and only those that look whole count as
    /// kept: what this release cannot read is not its to delete.
    fn prune(&self, saved: &Path) -> Result<()> {
        let Some(keep) = self.keep else { return Ok(()) };
        let mut earlier = Checkpoint::list(&self.folder)?;
        earlier.retain(|path| Name::of(path) < Name::of(saved));
        earlier.retain(|path| Checkpoint::open(path).and_then(|old| old.check_sizes()).is_ok());
        for path in earlier.iter().rev().skip(keep.get() - 1) {
            fs::rename(path, self.folder.join(OUTGOING)).map_err(Error::io("remove", path))?;
            self.sweep()?;
        }
        Ok(())
    }

    fn sweep(&self) -> Result<()> {
        [INCOMING, OUTGOING].into_iter().try_for_each(|name| {
            let path = self.folder.join(name);
            match fs::remove_dir_all(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                result => result.map_err(Error::io("remove", &path)),
            }
        })
    }
}

/// The lock's descriptor. A child that forks without `exec` should close its copy, or it will keep
/// the folder locked after its parent has died.
impl AsFd for Store {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.lock.as_fd()
    }
}

fn lock(folder: &Path, patience: Duration) -> Result<File> {
    let path = folder.join(LOCK);
    let opened = File::options().write(true).create(true).truncate(false).open(&path);
    let mut file = opened.map_err(Error::io("write to", folder))?;
    let started = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => break,
            Err(TryLockError::Error(error)) => return Err(Error::io("lock", &path)(error)),
            Err(TryLockError::WouldBlock) if started.elapsed() >= patience => {
                let holder = fs::read_to_string(&path).ok().and_then(|pid| pid.trim().parse().ok());
                return Err(Error::Locked { folder: folder.to_owned(), holder });
            }
            // `flock` has no timeout of its own.
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(5)),
        }
    }
    // Only a courtesy to whoever is refused, so a full disk must not stop a restore here.
    let _ = file.set_len(0).and_then(|()| writeln!(file, "{}", std::process::id()));
    Ok(file)
}
