//! One object of a file that holds several, such as its optimizer, with all its plain values.

use std::path::Path;

use bytes::Bytes;

use super::archive::Archive;
use super::pickle::{Id, Node};
use super::search::{MAX_ENTRIES, MAX_NESTING};
use super::view::{View, is_tensor};
use super::{GROWTH_ALLOWANCE, MAX_GROWTH, Refusal, Weights, folder};
use crate::{Error, Result, Tensor, Value, disk};

/// What people add to an object's name, for its key in a file.
const SUFFIXES: &[&str] = &["", "_state_dict", "_state", "_states", "s"];

/// What a file holds under the name of an object.
#[derive(Debug)]
pub struct Object {
    /// Its state.
    pub value: Value,
    /// Its key in the file, or `None` if the file holds nothing else.
    pub key: Option<String>,
}

impl Object {
    /// Reads the object `name` from anything that [`Weights::read`] takes. A file that is one state
    /// stands for any name, and the weights of any file stand for `model`.
    pub fn read(path: &Path, name: &str) -> Result<Self> {
        // A Trainer keeps `optimizer.pt` and `scheduler.pt` beside the weights.
        let main = folder::main_file(path)?;
        let beside = main.with_file_name(format!("{name}.pt"));
        let is_own_file = path.is_dir() && name != "model" && beside.is_file();
        let path = if is_own_file { beside } else { main };
        let file = disk::map(&path).map_err(Error::io("read", &path))?;
        if !Archive::is_one(&file) {
            return Weights::read(&path, None).map(Self::from);
        }
        Self::parse(&file, name).map_err(Refusal::of(&path))
    }

    /// As [`Object::read`], from the content of a file of `torch.save`.
    pub fn parse(file: &Bytes, name: &str) -> Result<Self, Refusal> {
        let archive = Archive::read(file)?;
        let mut reader = Reader::new(&archive, file);
        let (pickle, root) = (&archive.pickle, archive.pickle.root);
        let weights = |key| Weights::from_archive(&archive, key, file.len() as u64);
        let Some((key, id)) = reader.find(name) else {
            let entries = pickle.entries(root);
            let has = |key: &str| reader.child(root, key).is_some();
            return match weights(None) {
                _ if has("param_groups") => Ok(Self { value: reader.value(root, 0)?, key: None }),
                Ok(found) if name == "model" || found.key == "." && found.other_keys.is_empty() => {
                    Ok(found.into())
                }
                Err(Refusal::NoWeights) if !entries.iter().any(|&(_, id)| reader.is_state(id)) => {
                    Ok(Self { value: reader.value(root, 0)?, key: None })
                }
                Err(refusal)
                    if name == "model"
                        || !matches!(refusal, Refusal::Choose { .. } | Refusal::NoWeights) =>
                {
                    Err(refusal)
                }
                _ => {
                    let keys = entries.iter().filter_map(|&(key, _)| pickle.text(key));
                    let choices = keys.map(|key| String::from_utf8_lossy(key).into()).collect();
                    Err(Refusal::NoObject { name: name.into(), choices })
                }
            };
        };
        let is_model = reader.child(id, "_modules").is_some();
        let value = match weights(Some(&key)) {
            Ok(found) if found.key == key && (is_model || found.left_out.is_empty()) => {
                Value::dict(found.tensors)
            }
            _ => reader.value(id, 0)?,
        };
        Ok(Self { value, key: Some(key) })
    }
}

impl From<Weights> for Object {
    fn from(weights: Weights) -> Self {
        Self { value: Value::dict(weights.tensors), key: Some(weights.key).filter(|k| k != ".") }
    }
}

/// The tensors at the top of a file of `torch.save`, under the names that they have there.
pub fn tensors_of(file: &Bytes) -> Result<Vec<(String, Tensor)>, Refusal> {
    let archive = Archive::read(file)?;
    let Value::Dict(entries) = Reader::new(&archive, file).value(archive.pickle.root, 0)? else {
        return Err(Refusal::NoWeights);
    };
    let tensors = entries.into_iter().filter_map(|entry| match entry {
        (Value::Str(name), Value::Tensor(tensor)) => Some((name, tensor)),
        _ => None,
    });
    Ok(tensors.collect())
}

struct Reader<'p, 'a> {
    archive: &'p Archive<'a>,
    entries: usize,
    bytes: u64,
    max_bytes: u64,
}

impl<'p, 'a> Reader<'p, 'a> {
    fn new(archive: &'p Archive<'a>, file: &[u8]) -> Self {
        let max_bytes = file.len() as u64 * MAX_GROWTH + GROWTH_ALLOWANCE;
        Self { archive, entries: 0, bytes: 0, max_bytes }
    }

    fn is_state(&self, id: Id) -> bool {
        let pickle = &self.archive.pickle;
        !is_tensor(pickle, id) && !pickle.entries(id).is_empty()
    }

    fn child(&self, id: Id, step: &str) -> Option<Id> {
        let pickle = &self.archive.pickle;
        let is_named = |&&(key, _): &&(Id, Id)| pickle.text(key) == Some(step.as_bytes());
        let entry = pickle.entries(id).iter().find(is_named).map(|&(_, value)| value);
        entry.or_else(|| pickle.items(id)?.get(step.parse::<usize>().ok()?).copied())
    }

    /// The key that `name` means, which may have several steps, and what is under it.
    fn find(&self, name: &str) -> Option<(String, Id)> {
        let pickle = &self.archive.pickle;
        let keys = SUFFIXES.iter().flat_map(|end| ["", "lr_"].map(|at| format!("{at}{name}{end}")));
        keys.into_iter().find_map(|key| {
            let id = key.split('.').try_fold(pickle.root, |id, step| self.child(id, step))?;
            match pickle.items(id) {
                // Lightning keeps lists of optimizers and schedulers.
                Some(&[only]) if key != name => Some((format!("{key}.0"), only)),
                // Beside the weights, `model` may be just the name of an architecture.
                _ if name == "model" && !self.is_state(id) => None,
                _ => Some((key, id)),
            }
        })
    }

    fn spend(&mut self, bytes: u64) -> Result<(), Refusal> {
        (self.entries, self.bytes) = (self.entries + 1, self.bytes.saturating_add(bytes));
        if self.entries > MAX_ENTRIES {
            return Err(Refusal::Limit { what: "entries to search", limit: MAX_ENTRIES as u64 });
        } else if self.bytes > self.max_bytes {
            let what = "bytes of tensors for a file of its size";
            return Err(Refusal::Limit { what, limit: self.max_bytes });
        }
        Ok(())
    }

    fn value(&mut self, id: Id, depth: usize) -> Result<Value, Refusal> {
        if depth > MAX_NESTING {
            return Err(Refusal::Limit { what: "levels of nesting", limit: MAX_NESTING as u64 });
        }
        let (archive, depth) = (self.archive, depth + 1);
        if is_tensor(&archive.pickle, id) {
            let view = View::at(archive, id)?;
            return self
                .spend(view.dense_bytes())
                .and_then(|()| view.into_tensor())
                .map(Into::into);
        }
        let node = &archive.pickle.nodes[id];
        self.spend(match node {
            Node::Str(bytes) | Node::Bytes(bytes) => bytes.len(),
            Node::Global { module, name } => module.len() + name.len(),
            _ => 0,
        } as u64)?;
        Ok(match node {
            Node::None => Value::None,
            &Node::Bool(flag) => flag.into(),
            &Node::Int(number) => number.into(),
            &Node::Float(number) => number.into(),
            Node::Str(text) => match str::from_utf8(text) {
                Ok(text) => text.into(),
                Err(_) => text.escape_ascii().to_string().into(),
            },
            Node::Bytes(bytes) => bytes.escape_ascii().to_string().into(),
            Node::Global { module, name } => {
                format!("{}.{}", module.escape_ascii(), name.escape_ascii()).into()
            }
            Node::Items(items) => self.list(items, depth)?,
            Node::Dict(entries) => self.dict(entries, depth)?,
            Node::Call(call) => {
                let given = archive.pickle.items(call.arguments).unwrap_or_default();
                match (archive.pickle.global(call.callee), given) {
                    (Some((_, b"Counter")), &[counts]) => self.value(counts, depth)?,
                    (Some((_, b"OrderedDict" | b"defaultdict")), _) => {
                        self.dict(&call.entries, depth)?
                    }
                    (_, []) if self.is_state(id) => self.dict(archive.pickle.entries(id), depth)?,
                    _ => {
                        let parts = [call.callee, call.arguments].into_iter().chain(call.state);
                        let parts = self.list(&parts.collect::<Vec<_>>(), depth)?;
                        Value::Tuple(vec![parts, self.dict(&call.entries, depth)?])
                    }
                }
            }
            Node::Persistent(_) | Node::Other => {
                return Err(Refusal::Unsupported("it holds an object that cannot be read".into()));
            }
        })
    }

    fn list(&mut self, items: &[Id], depth: usize) -> Result<Value, Refusal> {
        items.iter().map(|&id| self.value(id, depth)).collect::<Result<_, _>>().map(Value::List)
    }

    fn dict(&mut self, entries: &[(Id, Id)], depth: usize) -> Result<Value, Refusal> {
        let entry =
            |&(key, value): &(Id, Id)| Ok((self.value(key, depth)?, self.value(value, depth)?));
        entries.iter().map(entry).collect::<Result<_, _>>().map(Value::Dict)
    }
}
