//! Weights as Hugging Face and Lightning leave them: in a folder, and in shards with an index.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::archive::Archive;
use super::{Refusal, object, safetensors_of};
use crate::{Error, Result, Tensor, disk};

/// What Hugging Face's libraries call a model's file, in the order in which they look for it.
const USUAL_FILES: &[&str] = &[
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];
/// Failing those, a folder must have just one file of the first of these kinds that it has.
const KINDS: &[&str] = &[".index.json", ".safetensors", ".ckpt", "_model.bin"];

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

pub fn is_index(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "json")
}

fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(folder).map_err(Error::io("read", folder))?;
    let mut names: Vec<_> =
        entries.filter_map(|e| e.ok()?.file_name().into_string().ok()).collect();
    names.retain(|name| !name.starts_with('.')); // Such as the `._model.safetensors` of macOS.
    names.sort();
    Ok(names)
}

/// The file that a user means by `path`: itself, or the weights or their index in that folder.
pub fn main_file(path: &Path) -> Result<PathBuf> {
    if !path.is_dir() {
        return Ok(path.to_owned());
    }
    let names = names_in(path)?;
    if let Some(usual) = USUAL_FILES.iter().find(|&usual| names.iter().any(|name| name == usual)) {
        return Ok(path.join(usual));
    }
    for kind in KINDS {
        let found: Vec<_> = names.iter().filter(|name| name.ends_with(kind)).cloned().collect();
        match &found[..] {
            [] => {}
            [only] => return Ok(path.join(only)),
            _ => return Err(Refusal::of(path)(Refusal::Several(found))),
        }
    }
    // A Trainer's output folder.
    let step = |name: &String| name.strip_prefix("checkpoint-")?.parse::<u64>().ok();
    match names.iter().filter(|name| step(name).is_some()).max_by_key(|name| step(name)) {
        Some(newest) => main_file(&path.join(newest)),
        None => Err(Refusal::of(path)(Refusal::NoWeights)),
    }
}

fn read_index(path: &Path) -> Result<Index> {
    let bytes = disk::map(path).map_err(Error::io("read", path))?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let why = |why| Refusal::Malformed(format!("it is no index of shards: {why}"));
    serde_json::from_str(&text).map_err(why).map_err(Refusal::of(path))
}

pub fn index_of(shard: &Path) -> Option<PathBuf> {
    let (folder, own) = (disk::parent(shard), shard.file_name()?.to_str()?);
    let names = names_in(folder).ok()?.into_iter().filter(|name| name.ends_with(".index.json"));
    names.map(|name| folder.join(name)).find(|index| {
        let Ok(Index { weight_map }) = read_index(index) else { return false };
        weight_map.values().any(|file| file == own) && weight_map.values().any(|file| file != own)
    })
}

/// Every tensor that the index at `path` lists, shard by shard.
pub fn read_shards(path: &Path) -> Result<Vec<(String, Tensor)>> {
    let Index { weight_map } = read_index(path)?;
    let malformed = |why| Refusal::of(path)(Refusal::Malformed(why));
    let mut tensors = Vec::new();
    for name in weight_map.values().collect::<BTreeSet<_>>() {
        let (shard, shown) = (disk::parent(path).join(name), name.escape_debug());
        if Path::new(name).file_name() != Some(name.as_ref()) {
            return Err(malformed(format!("its shard `{shown}` is not in its own folder")));
        } else if !shard.exists() {
            return Err(malformed(format!("its shard `{shown}` is missing")));
        }
        let file = disk::map(&shard).map_err(Error::io("read", &shard))?;
        let found = match Archive::is_one(&file) {
            true => object::tensors_of(&file),
            false => safetensors_of(&file),
        };
        let found = found.map_err(Refusal::of(&shard))?.into_iter();
        tensors.extend(found.filter(|(tensor, _)| weight_map.get(tensor) == Some(name)));
    }
    let found: HashSet<_> = tensors.iter().map(|(name, _)| name).collect();
    match weight_map.iter().find(|(tensor, _)| !found.contains(tensor)) {
        Some((tensor, shard)) => {
            let (tensor, shard) = (tensor.escape_debug(), shard.escape_debug());
            Err(malformed(format!("it lists `{tensor}` in `{shard}`, which has no such tensor")))
        }
        None => Ok(tensors),
    }
}
