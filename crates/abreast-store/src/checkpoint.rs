//! One checkpoint on the disk: how it is named, written and read.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use bytes::Bytes;

use crate::manifest::{self, FileRecord, Manifest, Object, Unread};
use crate::{Damage, Error, FORMAT_VERSION, Result, State, Tensor, disk, tensor_file};

/// A checkpoint whose manifest is sound. Its tensors are checked when it is [loaded](Self::load).
#[derive(Debug)]
pub struct Checkpoint {
    path: PathBuf,
    manifest: Manifest,
}

impl Checkpoint {
    /// The checkpoints in a store's folder, oldest first, good or not.
    pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
        let mut found = Vec::new();
        for entry in fs::read_dir(folder).map_err(Error::io("read", folder))? {
            let path = entry.map_err(Error::io("read", folder))?.path();
            if let Some(name) = Name::of(&path).filter(|_| path.is_dir()) {
                found.push((name, path));
            }
        }
        found.sort();
        Ok(found.into_iter().map(|(_, path)| path).collect())
    }

    /// The checkpoints that a user means by `path`, oldest first and at least one: itself, or else
    /// those in it.
    pub fn find(path: &Path) -> Result<Vec<PathBuf>> {
        if path.is_file() {
            return match path.ends_with(manifest::FILE) {
                true => Ok(vec![disk::parent(path).to_owned()]),
                false => Err(Error::NoCheckpoint { path: path.to_owned() }),
            };
        }
        let inside = Self::list(path)?;
        if !inside.is_empty() {
            Ok(inside)
        } else if path.join(manifest::FILE).exists() || Name::of(path).is_some() {
            Ok(vec![path.to_owned()])
        } else {
            Err(Error::NoCheckpoint { path: path.to_owned() })
        }
    }

    /// Reads and checks the manifest of the checkpoint at `path`.
    pub fn open(path: impl Into<PathBuf>) -> Result<Self> {
        let path = path.into();
        match Manifest::parse(&map(&path, manifest::FILE)?) {
            Ok(manifest) => Ok(Self { path, manifest }),
            Err(Unread::Newer(found)) => Err(Error::NewerFormat { checkpoint: path, found }),
            Err(Unread::Damaged(source)) => Err(Error::Damaged { checkpoint: path, source }),
        }
    }

    /// Its folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The version of its format.
    pub fn version(&self) -> u64 {
        self.manifest.version
    }

    /// How many steps had finished.
    pub fn step(&self) -> u64 {
        self.manifest.step
    }

    /// How many epochs had finished, in a run that counts them.
    pub fn epoch(&self) -> Option<u64> {
        self.manifest.epoch
    }

    /// When it was saved.
    pub fn saved_at(&self) -> SystemTime {
        let since = Duration::from_secs(self.manifest.saved_at);
        SystemTime::UNIX_EPOCH.checked_add(since).unwrap_or(SystemTime::UNIX_EPOCH)
    }

    /// The names of its objects, each with the bytes of its tensor file.
    pub fn objects(&self) -> impl Iterator<Item = (&str, u64)> {
        let bytes = |object: &Object| object.file.as_ref().map_or(0, |file| file.bytes);
        self.manifest.objects.iter().map(move |object| (object.name.as_str(), bytes(object)))
    }

    /// Checks every file against its checksum and returns the state. Tensors are mapped, not copied.
    pub fn load(&self) -> Result<State> {
        let mut state = State { step: self.step(), epoch: self.epoch(), objects: Vec::new() };
        for object in &self.manifest.objects {
            let tensors = object.file.as_ref().map(|file| self.tensors(file)).transpose()?;
            let value =
                manifest::decode(&object.state, &tensors.unwrap_or_default()).map_err(|why| {
                    self.damaged(Damage::Malformed { file: manifest::FILE.into(), why })
                })?;
            state.objects.push((object.name.clone(), value));
        }
        Ok(state)
    }

    /// What its [`Writer`](crate::Writer) noted of the steps that followed it.
    pub fn receipt(&self) -> Vec<crate::Value> {
        crate::receipt::read(&self.path)
    }

    /// Checks that every file is there and has its size, which takes no reading.
    pub fn check_sizes(&self) -> Result<()> {
        let mut files = self.manifest.objects.iter().filter_map(|object| object.file.as_ref());
        files.try_for_each(|file| self.sized(file).map(drop))
    }

    fn sized(&self, record: &FileRecord) -> Result<Bytes> {
        let content = map(&self.path, &record.name)?;
        let (found, expected) = (content.len() as u64, record.bytes);
        if found != expected {
            return Err(self.damaged(Damage::Size { file: record.name.clone(), found, expected }));
        }
        Ok(content)
    }

    fn tensors(&self, record: &FileRecord) -> Result<HashMap<String, Tensor>> {
        let (content, file) = (self.sized(record)?, record.name.clone());
        if blake3::hash(&content).to_string() != record.blake3 {
            return Err(self.damaged(Damage::Checksum { file }));
        }
        let tensors = tensor_file::read(&content);
        Ok(tensors
            .map_err(|why| self.damaged(Damage::Malformed { file, why }))?
            .into_iter()
            .collect())
    }

    fn damaged(&self, source: Damage) -> Error {
        Error::Damaged { checkpoint: self.path.clone(), source }
    }
}

/// A missing file is damage. Any other failure may pass, so it must not condemn the checkpoint.
fn map(checkpoint: &Path, file: &str) -> Result<Bytes> {
    let path = checkpoint.join(file);
    disk::map(&path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => Error::Damaged {
            checkpoint: checkpoint.to_owned(),
            source: Damage::Missing { file: file.to_owned() },
        },
        _ => Error::io("read", &path)(error),
    })
}

/// Writes and syncs the files of `state` in the empty `folder`.
pub(crate) fn write(folder: &Path, state: &State) -> Result<()> {
    let mut objects = Vec::new();
    let mut names = HashSet::new();
    for (name, value) in &state.objects {
        let unstorable = |why| Error::Unstorable { what: format!("the object `{name}`"), why };
        if !manifest::is_name(name) || !names.insert(name) {
            return Err(unstorable(
                "it needs a name of its own, of letters, digits, _ or -".into(),
            ));
        }
        let (state, tensors) = manifest::encode(value).map_err(unstorable)?;
        let file = (!tensors.is_empty()).then(|| write_tensors(folder, name, &tensors));
        objects.push(Object { name: name.clone(), file: file.transpose()?, state });
    }

    let saved_at = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let (step, epoch) = (state.step, state.epoch);
    let manifest = Manifest { version: FORMAT_VERSION, step, epoch, saved_at, objects };
    let unstorable = |why| Error::Unstorable { what: "the manifest".into(), why };
    let text = manifest.to_bytes().map_err(|error| unstorable(error.to_string()))?;
    if text.len() > manifest::MAX_BYTES {
        let (found, limit) = (text.len(), manifest::MAX_BYTES);
        return Err(unstorable(format!(
            "it has {found} bytes, and the limit is {limit}; keep long lists in tensors"
        )));
    }
    let path = folder.join(manifest::FILE);
    File::create_new(&path)
        .and_then(|file| disk::fill(&file, |out| out.write_all(&text)))
        .and_then(|()| disk::sync_folder(folder))
        .map_err(Error::io("write", &path))
}

fn write_tensors(folder: &Path, object: &str, tensors: &[(String, Tensor)]) -> Result<FileRecord> {
    let name = manifest::file_name(object);
    let path = folder.join(&name);
    let mut hasher = blake3::Hasher::new();
    File::create_new(&path)
        .and_then(|file| disk::fill(&file, |out| tensor_file::write(out, tensors)))
        .and_then(|()| tensor_file::write(&mut hasher, tensors))
        .map_err(Error::io("write", &path))?;
    Ok(FileRecord { name, bytes: hasher.count(), blake3: hasher.finalize().to_string() })
}

/// `step-00000500`, then `step-00000500-1` and so on if that step is saved again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Name {
    pub step: u64,
    pub repeat: u64,
}

impl Name {
    pub fn of(path: &Path) -> Option<Self> {
        let text = path.file_name()?.to_str()?;
        let numbers = text.strip_prefix("step-")?;
        let (step, repeat) = numbers.split_once('-').unwrap_or((numbers, "0"));
        let name = Self { step: step.parse().ok()?, repeat: repeat.parse().ok()? };
        // Any other spelling is the user's own folder, which pruning must leave alone.
        (name.to_string() == text).then_some(name)
    }
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.repeat {
            0 => write!(f, "step-{:08}", self.step),
            repeat => write!(f, "step-{:08}-{repeat}", self.step),
        }
    }
}
