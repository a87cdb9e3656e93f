//! Writes a value as a plain file, for programs that know nothing of checkpoints.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::pt;
use crate::{Error, Result, Value, disk, manifest, tensor_file};

/// The kinds of plain file that [`export`] writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Tensors only, under dotted names.
    Safetensors,
    /// What `torch.load` reads, with nested containers and plain values.
    Torch,
}

impl Format {
    /// The format that a file's name asks for: `.safetensors`, or `.pt`, `.pth` or `.bin`.
    pub fn of(path: &Path) -> Option<Self> {
        match path.extension()?.to_ascii_lowercase().to_str()? {
            "safetensors" => Some(Self::Safetensors),
            "pt" | "pth" | "bin" => Some(Self::Torch),
            _ => None,
        }
    }
}

/// Writes `value` to a plain file, which appears whole or not at all, replacing any at `path`.
pub fn export(value: &Value, path: &Path, format: Format) -> Result<()> {
    let unstorable = |why| Error::Unstorable { what: format!("this in `{}`", path.display()), why };
    // This also checks the depth, which both writers rely on.
    let (_, tensors) = manifest::encode(value).map_err(unstorable)?;
    let pickled = match format {
        Format::Torch => Some(pt::Pickled::new(value).map_err(unstorable)?),
        Format::Safetensors => None,
    };
    let write = || {
        let folder = disk::parent(path);
        std::fs::create_dir_all(folder)?;
        let mode = Permissions::from_mode(0o666); // The umask narrows it.
        let draft = tempfile::Builder::new().permissions(mode).tempfile_in(folder)?;
        disk::fill(draft.as_file(), |out| match &pickled {
            Some(pickled) => pickled.write(out),
            None => tensor_file::write(out, &tensors),
        })?;
        draft.persist(path)?;
        disk::sync_folder(folder)
    };
    write().map_err(Error::io("write", path))
}
