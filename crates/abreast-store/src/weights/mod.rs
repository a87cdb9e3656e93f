//! Plain files of weights, `.safetensors` and torch's `.pt`, read and written with no Python.
//!
//! Reading runs no code from the file, and takes time and memory in proportion to its size.

mod archive;
pub mod dtypes;
mod export;
mod folder;
mod object;
mod pickle;
mod pt;
mod search;
mod view;

use std::collections::HashSet;
use std::path::Path;

use bytes::Bytes;

use self::archive::Archive;
pub use self::export::{Format, export};
pub use self::object::Object;
use self::search::Candidate;
use self::view::View;
use crate::{Error, Result, Tensor, disk, tensor_file};

/// Dense tensors may take this many times the file's size, as views can share a storage…
const MAX_GROWTH: u64 = 16;
/// …and this much more.
const GROWTH_ALLOWANCE: u64 = 256 << 20;

/// Keys under which people keep the model itself, beside its moving average or its teacher.
const USUAL_KEYS: &[&str] = &[
    "state_dict",
    "model_state_dict",
    "model_state",
    "model",
    "module",
    "net",
    "network",
    "weights",
];

/// Why a file's weights were not read.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields are")]
pub enum Refusal {
    /// It is no file of weights.
    #[error("it is {0}, and not a file of `torch.save` or safetensors")]
    UnknownFormat(&'static str),

    /// It is damaged.
    #[error("{0}")]
    Malformed(String),

    /// It is sound, but has something that is not read here.
    #[error("{0}")]
    Unsupported(String),

    /// It is past one of the limits on size and nesting.
    #[error("it is past the limit of {limit} {what}")]
    Limit { what: &'static str, limit: u64 },

    /// It has no dict of tensors and no model.
    #[error("it holds no weights")]
    NoWeights,

    /// The key that was given, or the lack of one, does not single out a set of weights.
    #[error("{}it has weights under {}", .key.as_ref().map(|key| format!("`{key}` names no single set of weights; ")).unwrap_or_default(), listed(.choices))]
    Choose { key: Option<String>, choices: Vec<String> },

    /// It has several objects, and none of the name that was given.
    #[error("it has no object `{name}`, but {}", listed(.choices))]
    NoObject { name: String, choices: Vec<String> },

    /// A folder has several files of weights.
    #[error("it has several files of weights: {}", listed(.0))]
    Several(Vec<String>),
}

fn listed(keys: &[String]) -> String {
    let shown: Vec<_> =
        keys.iter().take(12).map(|key| format!("`{}`", key.escape_debug())).collect();
    shown.join(", ") + if keys.len() > shown.len() { " and more" } else { "" }
}

impl Refusal {
    pub(crate) fn hint(&self) -> &'static str {
        match self {
            Self::Choose { .. } => "choose one with `--key`",
            Self::NoObject { .. } => "choose one with `--object`",
            Self::Several(_) => "name one of them",
            Self::UnknownFormat(_) | Self::Malformed(_) => {
                "check that this is the right file, and that it was copied or downloaded in full"
            }
            Self::Unsupported(_) | Self::Limit { .. } | Self::NoWeights => {
                "if you trust the file, load it in Python and save a `state_dict` of dense tensors"
            }
        }
    }

    fn of(file: &Path) -> impl FnOnce(Self) -> Error {
        move |source| Error::Refused { file: file.to_owned(), source }
    }

    fn about(self, tensor: &str) -> Self {
        let about = |why| format!("the tensor `{}` cannot be read: {why}", tensor.escape_debug());
        match self {
            Self::Malformed(why) => Self::Malformed(about(why)),
            Self::Unsupported(why) => Self::Unsupported(about(why)),
            other => other,
        }
    }
}

/// A plain `state_dict`, and how it was found in its file.
#[derive(Debug, Default)]
pub struct Weights {
    /// The tensors in their order, under the names that the unwrapped model has for them.
    pub tensors: Vec<(String, Tensor)>,
    /// The keys that led to them, joined by dots; `.` is the top of the file.
    pub key: String,
    /// The keys of other sets of weights in the file.
    pub other_keys: Vec<String>,
    /// Entries beside the tensors that are none, and were left out.
    pub left_out: Vec<String>,
}

impl Weights {
    /// Reads the weights of a file from `torch.save`, zip or legacy, or of a safetensors file; of
    /// the shards that an index lists; or of a folder as Hugging Face or Lightning leave it.
    ///
    /// `key` says where they are, if the file has several sets, and may go on into their names, to
    /// take one submodule's. The prefixes that `DataParallel`,
    /// `DistributedDataParallel` and `torch.compile` add to names are removed.
    pub fn read(path: &Path, key: Option<&str>) -> Result<Self> {
        let path = folder::main_file(path)?;
        if folder::is_index(&path) {
            let tensors = folder::read_shards(&path)?;
            return Self::bare(tensors, key).map_err(Refusal::of(&path));
        }
        let file = disk::map(&path).map_err(Error::io("read", &path))?;
        Self::parse(&file, key).map_err(Refusal::of(&path))
    }

    /// Whether `path` is a folder with files of weights, and not one of checkpoints.
    pub fn are_in(path: &Path) -> bool {
        path.is_dir()
            && crate::Checkpoint::find(path).is_err()
            && !matches!(
                folder::main_file(path),
                Err(Error::Refused { source: Refusal::NoWeights, .. })
            )
    }

    /// The index that lists `path` as one of several shards.
    pub fn index_of(path: &Path) -> Option<std::path::PathBuf> {
        folder::index_of(path)
    }

    /// As [`Weights::read`], from a file's content.
    pub fn parse(file: &Bytes, key: Option<&str>) -> Result<Self, Refusal> {
        if Archive::is_one(file) {
            return Self::from_archive(&Archive::read(file)?, key, file.len() as u64);
        }
        Self::bare(safetensors_of(file)?, key)
    }

    /// Tensors that lie under no key.
    fn bare(tensors: Vec<(String, Tensor)>, key: Option<&str>) -> Result<Self, Refusal> {
        if tensors.is_empty() {
            return Err(Refusal::NoWeights);
        }
        let all = Self { tensors: unwrapped(tensors, true)?, key: ".".into(), ..Self::default() };
        match key.filter(|&key| key != ".") {
            Some(key) => all.submodule(key, key),
            None => Ok(all),
        }
    }

    /// The tensors whose names go on from `prefix`, without it.
    fn submodule(mut self, prefix: &str, key: &str) -> Result<Self, Refusal> {
        let start = format!("{prefix}.");
        self.tensors.retain(|(name, _)| name.starts_with(&start));
        if self.tensors.is_empty() {
            return Err(Refusal::Choose { key: Some(key.into()), choices: vec![self.key] });
        }
        self.tensors.iter_mut().for_each(|(name, _)| drop(name.drain(..start.len())));
        Ok(Self { tensors: unwrapped(self.tensors, true)?, key: key.into(), ..self })
    }

    fn from_archive(
        archive: &Archive,
        key: Option<&str>,
        file_bytes: u64,
    ) -> Result<Self, Refusal> {
        let mut candidates = search::candidates(&archive.pickle)?;
        for candidate in candidates.iter_mut().filter(|candidate| candidate.key.is_empty()) {
            candidate.key = ".".into();
        }
        if key.is_none() && candidates.iter().any(|each| each.looks_like_weights(archive)) {
            candidates.retain(|each| each.looks_like_weights(archive));
        }
        let (index, prefix) = match (choose(&candidates, key), key) {
            (Err(refusal), Some(key)) => {
                let (index, prefix) = leading_to(&candidates, key).ok_or(refusal)?;
                (index, Some((prefix, key)))
            }
            (index, _) => (index?, None),
        };
        let chosen = candidates.remove(index);

        let views = chosen.tensors.into_iter().map(|(name, id)| match View::at(archive, id) {
            Ok(view) => Ok((name, view)),
            Err(refusal) => Err(refusal.about(&name)),
        });
        let views: Vec<_> = views.collect::<Result<_, _>>()?;
        let limit = file_bytes * MAX_GROWTH + GROWTH_ALLOWANCE;
        if views.iter().map(|(_, view)| view.dense_bytes()).fold(0, u64::saturating_add) > limit {
            return Err(Refusal::Limit { what: "bytes of tensors for a file of its size", limit });
        }
        let tensors = views.into_iter().map(|(name, view)| Ok((name, view.into_tensor()?)));
        let all = Self {
            tensors: unwrapped(tensors.collect::<Result<_, _>>()?, !chosen.is_model)?,
            key: chosen.key,
            other_keys: candidates.into_iter().map(|other| other.key).collect(),
            left_out: chosen.others,
        };
        match prefix {
            Some((prefix, key)) => all.submodule(prefix, key),
            None => Ok(all),
        }
    }
}

fn safetensors_of(file: &Bytes) -> Result<Vec<(String, Tensor)>, Refusal> {
    if file.get(8) != Some(&b'{') {
        return Err(Refusal::UnknownFormat(describe(file)));
    }
    let why = |why| Refusal::Malformed(format!("it is no valid safetensors file: {why}"));
    tensor_file::read(file).map_err(why)
}

/// The candidate that `key` leads into, and what is left of the key.
fn leading_to<'k>(candidates: &[Candidate], key: &'k str) -> Option<(usize, &'k str)> {
    let rest = |each: &Candidate| match each.key.as_str() {
        "." => Some(key).filter(|_| each.tensors.iter().any(|(name, _)| name.contains(key))),
        found => key.strip_prefix(found)?.strip_prefix('.'),
    };
    let fitting = candidates.iter().enumerate().filter_map(|(n, each)| Some((n, rest(each)?)));
    fitting.min_by_key(|(_, rest)| rest.len())
}

/// The index of the one candidate that is meant.
fn choose(candidates: &[Candidate], key: Option<&str>) -> Result<usize, Refusal> {
    let only = |fits: &dyn Fn(&str) -> bool| {
        let mut fitting = candidates.iter().enumerate().filter(|(_, each)| fits(&each.key));
        fitting.next().filter(|_| fitting.next().is_none()).map(|(index, _)| index)
    };
    let is_usual = |found: &str| found.split('.').all(|step| USUAL_KEYS.contains(&step));
    let chosen = match key {
        _ if candidates.is_empty() => return Err(Refusal::NoWeights),
        None => only(&|_| true).or_else(|| only(&is_usual)),
        Some(key) => {
            let inside = format!("{key}.");
            only(&|found| found == key).or_else(|| only(&|found| found.starts_with(&inside)))
        }
    };
    chosen.ok_or_else(|| Refusal::Choose {
        key: key.map(str::to_owned),
        choices: candidates.iter().map(|each| each.key.clone()).collect(),
    })
}

/// Removes `_orig_mod.` anywhere, and a leading `module.` that every name has. A `module.` further
/// in may be a layer's real name, and stays.
fn unwrapped(
    mut tensors: Vec<(String, Tensor)>,
    guess_wrappers: bool,
) -> Result<Vec<(String, Tensor)>, Refusal> {
    for (name, _) in &mut tensors {
        *name = name.split_inclusive('.').filter(|&step| step != "_orig_mod.").collect();
    }
    let wrappers = |name: &str| name.split_inclusive('.').take_while(|&s| s == "module.").count();
    let common = tensors.iter().map(|(name, _)| wrappers(name)).min().filter(|_| guess_wrappers);
    let mut names = HashSet::new();
    for (name, _) in &mut tensors {
        name.drain(.."module.".len() * common.unwrap_or(0));
        if !names.insert(name.clone()) {
            let name = name.escape_debug();
            return Err(Refusal::Unsupported(format!("two tensors would be named `{name}`")));
        }
    }
    Ok(tensors)
}

/// What people have, when a download has not given them the weights.
fn describe(file: &[u8]) -> &'static str {
    match file.trim_ascii_start() {
        [] => "empty",
        [b'<', ..] => "a web page",
        [0x1f, 0x8b, ..] => "compressed with gzip",
        [0x80, 2..=5, ..] => "a bare pickle",
        text if text.starts_with(b"version https://git-lfs") => "a Git LFS pointer",
        _ if file.get(257..262) == Some(b"ustar") => "a tar archive",
        _ => "of an unknown kind",
    }
}
