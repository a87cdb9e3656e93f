//! Each run has a folder of its own, outside the project. The oldest ones make way for the new.

use std::env;
use std::fs::{File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

const RUNS_KEPT: usize = 100;

/// Where the folders of this user's runs are.
pub fn runs_dir() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    variable("ABREAST_RUNS_DIR").or_else(|| {
        let state = variable("XDG_STATE_HOME").filter(|path| path.is_absolute());
        Some(state.or_else(|| Some(env::home_dir()?.join(".local/state")))?.join("abreast/runs"))
    })
}

/// The folder of a run, locked for as long as the run lasts.
#[derive(Debug)]
pub struct Folder {
    pub path: PathBuf,
    _lock: File,
}

impl Folder {
    /// Makes a folder named like `20260412-093015-x7Qa`, with the time in UTC.
    pub fn create(runs: &Path) -> io::Result<Self> {
        fs_err::create_dir_all(runs)?;
        let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let stamp = now.replace(['-', ':'], "").replace(['T', 'Z'], "-");
        let mut builder = tempfile::Builder::new();
        let path =
            builder.prefix(&stamp).rand_bytes(4).permissions(owner_only()).tempdir_in(runs)?.keep();
        let lock = File::open(&path)?;
        // Some network file systems have no locks. Age alone then decides what is pruned.
        let _ = lock.lock_shared();
        prune(runs);
        Ok(Self { path, _lock: lock })
    }
}

/// For a folder that holds command lines or output, which may have tokens in them.
pub fn owner_only() -> Permissions {
    Permissions::from_mode(0o700)
}

/// Whether the run that has this folder is still going on.
pub fn is_running(folder: &Path) -> bool {
    File::open(folder).is_ok_and(|dir| matches!(dir.try_lock(), Err(TryLockError::WouldBlock)))
}

fn prune(runs: &Path) {
    let entries = runs.read_dir().into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|e| e.file_name().into_string().ok()).collect();
    names.retain(|name| is_run(name));
    names.sort_unstable();
    // Earlier releases left their runs open to all.
    for path in names.iter().map(|name| runs.join(name)) {
        if path
            .symlink_metadata()
            .is_ok_and(|it| it.is_dir() && it.permissions().mode() & 0o077 != 0)
        {
            let _ = std::fs::set_permissions(path, owner_only());
        }
    }
    for name in names.iter().rev().skip(RUNS_KEPT) {
        let path = runs.join(name);
        if !is_running(&path) {
            let _ = std::fs::remove_dir_all(path);
        }
    }
}

fn is_run(name: &str) -> bool {
    let is_number = |text: &str, digits| text.len() == digits && text.parse::<u32>().is_ok();
    matches!(name.split('-').collect::<Vec<_>>()[..],
        [date, time, tag] if is_number(date, 8) && is_number(time, 6) && tag.len() == 4)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_runs_are_pruned_but_not_running_ones_or_other_files() {
        let runs = tempfile::tempdir().unwrap();
        let old = |number: usize| runs.path().join(format!("20200101-{number:06}-abcd"));
        for path in (0..RUNS_KEPT + 2).map(old).chain([runs.path().join("0-notes")]) {
            std::fs::create_dir(path).unwrap();
        }
        let running = File::open(old(0)).unwrap();
        running.lock_shared().unwrap();

        let new = Folder::create(runs.path()).unwrap();
        assert!(is_run(new.path.file_name().unwrap().to_str().unwrap()));
        assert_eq!([0, 1, 2, 3].map(|number| old(number).exists()), [true, false, false, true]);
        assert!(runs.path().join("0-notes").exists());
    }
}
