//! What can go wrong, and what to do about it.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::FORMAT_VERSION;
use crate::weights::Refusal;

/// The result of this crate's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed operation. Its `source` is the cause, and [`Error::hint`] says what to do.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields are")]
pub enum Error {
    /// The operating system refused, as on a full disk.
    #[error("cannot {action} `{}`", path.display())]
    Io { action: &'static str, path: PathBuf, source: io::Error },

    /// Another run holds the folder's lock.
    #[error("`{}` is in use by another run{}", folder.display(),
            holder.map(|pid| format!(" (pid {pid})")).unwrap_or_default())]
    Locked { folder: PathBuf, holder: Option<u32> },

    /// A checkpoint is not as it was written.
    #[error("checkpoint `{}` is damaged", checkpoint.display())]
    Damaged { checkpoint: PathBuf, source: Damage },

    /// A later release wrote this checkpoint.
    #[error("checkpoint `{}` has a newer format: version {found}, and this abreast reads up to \
             version {FORMAT_VERSION}", checkpoint.display())]
    NewerFormat { checkpoint: PathBuf, found: u64 },

    /// The path is neither a checkpoint nor a folder that holds one.
    #[error("there is no checkpoint in `{}`", path.display())]
    NoCheckpoint { path: PathBuf },

    /// A file's weights cannot be read.
    #[error("cannot read the weights in `{}`", file.display())]
    Refused { file: PathBuf, source: Refusal },

    /// The caller gave a value that cannot be stored.
    #[error("cannot store {what}: {why}")]
    Unstorable { what: String, why: String },
}

/// The ways in which a checkpoint can be damaged.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields are")]
pub enum Damage {
    /// A file is gone.
    #[error("`{file}` is missing")]
    Missing { file: String },

    /// A file was cut short, or has grown.
    #[error("`{file}` has {found} bytes, and was written with {expected}")]
    Size { file: String, found: u64, expected: u64 },

    /// A file's content has changed.
    #[error("`{file}` does not match its checksum")]
    Checksum { file: String },

    /// A file cannot be parsed.
    #[error("`{file}` is malformed: {why}")]
    Malformed { file: String, why: String },
}

impl Error {
    /// What failed and why, on one line and with no hint.
    pub fn summary(&self) -> String {
        match std::error::Error::source(self) {
            Some(cause) => format!("{self}: {cause}"),
            None => self.to_string(),
        }
    }

    /// What the user can do about it.
    pub fn hint(&self) -> Option<&'static str> {
        Some(match self {
            Self::Io { source, .. } => match source.kind() {
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                    "the disk or a quota is full: free some space and start again; whatever was \
                     saved before is intact"
                }
                ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
                    "check the permissions, or choose another path"
                }
                ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::AlreadyExists => {
                    "check the path"
                }
                _ => return None,
            },
            Self::Locked { .. } => "wait for that run to end, or give this one a folder of its own",
            Self::Damaged { .. } => {
                "use an earlier one; `abreast checkpoint verify FOLDER` says which are good"
            }
            Self::NewerFormat { .. } => "upgrade abreast; the checkpoint has not been touched",
            Self::NoCheckpoint { .. } => {
                "name the folder that was given to `abreast.resume`, or a `step-…` folder inside it"
            }
            Self::Refused { source, .. } => source.hint(),
            Self::Unstorable { .. } => return None,
        })
    }

    /// For `map_err`: an I/O error with what was tried and on which path.
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Io { action, path: path.to_owned(), source }
    }
}
