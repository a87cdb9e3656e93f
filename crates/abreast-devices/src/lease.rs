//! Leases: advisory locks that hold across users, need no daemon, and end with their process.
//!
//! A lease is an exclusive `flock` on a folder named after the GPU. A folder can be locked through
//! a read-only descriptor, so it does not matter who made it, and cleaners of `/tmp` spare one that
//! is locked. No folder is ever removed: a new one of the same name would give a second holder.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};
use std::{env, fmt, process, thread};

use abreast_core::units::format_duration;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// Choosing takes milliseconds. A launcher that was stopped meanwhile must not hold up the rest.
const PATIENCE: Duration = Duration::from_secs(5);
const GLANCE: Duration = Duration::from_millis(2);

/// The place of a machine's leases.
#[derive(Clone, Debug)]
pub struct Leases {
    /// The folder that holds a folder for each GPU.
    pub root: PathBuf,
}

/// A held lease. It ends when the last copy of its descriptor is closed.
#[derive(Debug)]
pub struct Lease(File);

/// Who holds a lease, by their own account.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holder {
    /// The launcher's process id.
    pub pid: Option<u32>,
    /// Its user's name or number.
    pub user: Option<String>,
    /// What it runs.
    pub script: Option<String>,
    /// When it took the lease, in milliseconds of Unix time.
    pub since: Option<u64>,
}

impl Leases {
    /// `ABREAST_LEASE_DIR`, or else `/tmp`. `TMPDIR` would part users who must see each other.
    pub fn from_env() -> Self {
        let named = env::var_os("ABREAST_LEASE_DIR").filter(|path| !path.is_empty());
        Self { root: named.map_or_else(|| "/tmp".into(), PathBuf::from) }
    }

    /// Leases a GPU. `None` means that another process has.
    pub fn take(&self, uuid: &str) -> io::Result<Option<Lease>> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let path = self.path(uuid);
            let folder = self.open_or_make(&path)?;
            if acquired(folder.try_lock())? {
                let (held, named) = (folder.metadata()?, fs::symlink_metadata(&path));
                if named.is_ok_and(|named| (named.dev(), named.ino()) == (held.dev(), held.ino())) {
                    return Ok(Some(Lease(folder)));
                }
            } else if !acquired(folder.try_lock_shared())? {
                return Ok(None);
            }
            // A cleaner has replaced the folder, or someone was only looking, with a shared lock.
            drop(folder);
            if Instant::now() > deadline {
                return Ok(None);
            }
            thread::sleep(GLANCE);
        }
    }

    /// Who has leased a GPU, if anyone has. It makes no file.
    pub fn holder(&self, uuid: &str) -> Option<Holder> {
        let path = self.path(uuid);
        if acquired(open_folder(&path).ok()?.try_lock_shared()).unwrap_or(true) {
            return None;
        }
        let entries = path.read_dir().into_iter().flatten().flatten().take(1000);
        let notes = entries.filter_map(|entry| read_note(&entry.path()));
        Some(notes.max_by_key(|note| note.since).unwrap_or_default())
    }

    /// Makes launchers choose one after another, so that two cannot each get half of what they need.
    pub fn take_turn(&self) -> io::Result<Option<Lease>> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match self.take("turn")? {
                None if Instant::now() < deadline => thread::sleep(GLANCE),
                turn => return Ok(turn),
            }
        }
    }

    fn path(&self, uuid: &str) -> PathBuf {
        self.root.join(format!("abreast-{}", uuid.replace('/', "_")))
    }

    fn open_or_make(&self, path: &Path) -> io::Result<File> {
        match open_folder(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                make_for_all(&std::path::absolute(path)?)?;
                open_folder(path)
            }
            opened => opened,
        }
    }
}

impl Lease {
    /// Leaves a note for those who find the GPU taken. The lease holds without it.
    pub fn sign(&self, script: &str) {
        let uid = rustix::process::getuid().as_raw();
        let name = uzers::get_current_username().and_then(|name| name.into_string().ok());
        let note = Holder {
            pid: Some(process::id()),
            user: Some(name.unwrap_or_else(|| uid.to_string())),
            script: Some(script.to_owned()),
            since: Some(unix_millis()),
        };
        // Anyone may put a link there, so an existing file is never opened.
        let name = format!("holder-{uid}");
        let _ = rustix::fs::unlinkat(&self.0, &name, AtFlags::empty());
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        if let Ok(file) = rustix::fs::openat(&self.0, &name, flags, Mode::RUSR).map(File::from) {
            let _ = file.set_permissions(Permissions::from_mode(0o644));
            let _ = serde_json::to_writer(file, &note);
        }
    }

    /// Another descriptor that keeps the lease held.
    pub fn descriptor(&self) -> io::Result<OwnedFd> {
        self.0.try_clone().map(OwnedFd::from)
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pid: Some(pid), user: Some(user), script: Some(script), since: Some(since) } =
            self
        else {
            return f.write_str("another run");
        };
        let age = format_duration(Duration::from_millis(unix_millis().saturating_sub(*since)));
        let words = format!("`{script}` (user {user}, pid {pid}, started {age} ago)");
        f.write_str(&words.replace(char::is_control, ""))
    }
}

fn acquired(attempt: Result<(), TryLockError>) -> io::Result<bool> {
    match attempt {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

fn open_folder(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}

/// Makes a folder like `/tmp`, which nobody sees before it has its mode.
fn make_for_all(path: &Path) -> io::Result<()> {
    let parent = path.parent().ok_or(ErrorKind::NotFound)?;
    if !parent.try_exists()? {
        make_for_all(parent)?;
    }
    let draft = tempfile::Builder::new().prefix(".abreast-").tempdir_in(parent)?;
    let for_all = Permissions::from_mode(0o1777);
    fs::set_permissions(&draft, for_all.clone())?;
    let made = match rustix::fs::renameat_with(CWD, draft.path(), CWD, path, RenameFlags::NOREPLACE)
    {
        // Some file systems cannot rename that way.
        Err(Errno::INVAL | Errno::NOSYS) => {
            fs::create_dir(path).and_then(|()| fs::set_permissions(path, for_all))
        }
        renamed => renamed.map_err(io::Error::from),
    };
    made.or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}

fn read_note(path: &Path) -> Option<Holder> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty()).ok()?);
    serde_json::from_reader(io::BufReader::new(file.take(8192))).ok()
}

fn unix_millis() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn leases(scratch: &tempfile::TempDir) -> Leases {
        Leases { root: scratch.path().join("not/made/yet") }
    }

    #[test]
    fn a_lease_excludes_others_until_its_last_descriptor_closes() {
        let scratch = tempfile::tempdir().unwrap();
        let leases = leases(&scratch);
        let lease = leases.take("GPU-a").unwrap().unwrap();
        lease.sign("train.py");
        let workers = lease.descriptor().unwrap();
        drop(lease);

        assert!(leases.take("GPU-a").unwrap().is_none());
        assert_eq!(leases.holder("GPU-a").unwrap().script.unwrap(), "train.py");
        drop(workers);
        assert_eq!(leases.holder("GPU-a"), None);
        assert!(leases.take("GPU-a").unwrap().is_some());
    }

    #[test]
    fn someone_who_only_looks_is_not_taken_for_a_holder() {
        let scratch = tempfile::tempdir().unwrap();
        let leases = leases(&scratch);
        thread::scope(|scope| {
            scope.spawn(|| (0..2000).for_each(|_| drop(leases.holder("GPU-a"))));
            assert!((0..200).all(|_| leases.take("GPU-a").unwrap().is_some()));
        });
    }

    #[test]
    fn a_link_in_place_of_the_folder_is_not_followed() {
        let scratch = tempfile::tempdir().unwrap();
        let leases = Leases { root: scratch.path().to_owned() };
        std::os::unix::fs::symlink(scratch.path(), leases.path("GPU-a")).unwrap();
        assert!(leases.take("GPU-a").is_err());
    }
}
