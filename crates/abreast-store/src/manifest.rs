//! `manifest.json`: a checkpoint's version, its checksums, and all its state but the tensors.
//!
//! docs/checkpoints.md describes the format. Whatever one release wrote, every later one must read.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use crate::value::join;
use crate::{Damage, MAX_DEPTH, Tensor, Value, tensor_file};

/// The version of the format that this release writes, and the newest that it reads.
pub const FORMAT_VERSION: u64 = 1;
pub const FILE: &str = "manifest.json";
pub const MAX_BYTES: usize = 256 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub version: u64,
    pub step: u64,
    pub epoch: Option<u64>,
    /// Seconds since 1970.
    pub saved_at: u64,
    pub objects: Vec<Object>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Object {
    pub name: String,
    /// None for an object without tensors.
    pub file: Option<FileRecord>,
    pub state: Json,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FileRecord {
    pub name: String,
    pub bytes: u64,
    pub blake3: String,
}

/// Why a manifest was not read.
#[derive(Debug)]
pub enum Unread {
    Newer(u64),
    Damaged(Damage),
}

impl Manifest {
    pub fn to_bytes(&self) -> serde_json::Result<Vec<u8>> {
        let mut json = serde_json::to_value(self)?;
        json["blake3"] = checksum(&json).into();
        let mut bytes = serde_json::to_vec_pretty(&json)?;
        bytes.push(b'\n');
        Ok(bytes)
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, Unread> {
        let malformed = |why| Unread::Damaged(Damage::Malformed { file: FILE.into(), why });
        if bytes.len() > MAX_BYTES {
            let found = bytes.len();
            return Err(malformed(format!("it has {found} bytes, and the limit is {MAX_BYTES}")));
        }
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let mut json: Json = serde_json::from_str(&text).map_err(|e| malformed(e.to_string()))?;

        // The version is judged first: a later format may have other fields and another checksum.
        match json.get("version").and_then(Json::as_u64) {
            Some(version) if version > FORMAT_VERSION => return Err(Unread::Newer(version)),
            Some(_) => {}
            None => return Err(malformed("it has no version".into())),
        }
        let recorded = json.as_object_mut().and_then(|fields| fields.remove("blake3"));
        if recorded != Some(checksum(&json).into()) {
            return Err(Unread::Damaged(Damage::Checksum { file: FILE.into() }));
        }

        let manifest: Self = serde_json::from_value(json).map_err(|e| malformed(e.to_string()))?;
        for Object { name, file, .. } in &manifest.objects {
            if !is_name(name) || file.as_ref().is_some_and(|file| file.name != file_name(name)) {
                return Err(malformed(format!("the object {name:?} names a file it may not")));
            }
        }
        Ok(manifest)
    }
}

/// Whether an object may have this name, which becomes part of a file's.
pub fn is_name(name: &str) -> bool {
    (1..=200).contains(&name.len()) && name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c))
}

pub fn file_name(object: &str) -> String {
    format!("{object}.safetensors")
}

/// Hashes the values and not their spelling, so that no JSON library's habits are part of the
/// format, and a manifest survives new line ends or indents.
pub fn checksum(json: &Json) -> String {
    fn feed(hasher: &mut blake3::Hasher, json: &Json) {
        let mut head = |kind: u8, word: u64| {
            hasher.update(&[kind]).update(&word.to_le_bytes());
        };
        match json {
            Json::Null => head(b'n', 0),
            Json::Bool(flag) => head(b'b', u64::from(*flag)),
            Json::Number(number) => match (number.as_u64(), number.as_i64()) {
                (Some(natural), _) => head(b'u', natural),
                (_, Some(negative)) => head(b'i', negative.unsigned_abs()),
                _ => head(b'f', number.as_f64().map_or(0, f64::to_bits)),
            },
            Json::String(text) => {
                head(b's', text.len() as u64);
                hasher.update(text.as_bytes());
            }
            Json::Array(items) => {
                head(b'a', items.len() as u64);
                items.iter().for_each(|item| feed(hasher, item));
            }
            Json::Object(fields) => {
                head(b'o', fields.len() as u64);
                let mut fields: Vec<_> = fields.iter().collect();
                fields.sort_by_key(|(key, _)| *key);
                for (key, value) in fields {
                    feed(hasher, &key.as_str().into());
                    feed(hasher, value);
                }
            }
        }
    }
    let mut hasher = blake3::Hasher::new();
    feed(&mut hasher, json);
    hasher.finalize().to_string()
}

/// Splits a value into JSON and the tensors that the JSON names.
pub fn encode(value: &Value) -> Result<(Json, Vec<(String, Tensor)>), String> {
    let taken = HashSet::from([tensor_file::RESERVED_KEY.to_owned()]);
    let mut encoder = Encoder { tensors: Vec::new(), taken };
    Ok((encoder.encode(value, "", 0)?, encoder.tensors))
}

struct Encoder {
    tensors: Vec<(String, Tensor)>,
    taken: HashSet<String>,
}

impl Encoder {
    fn encode(&mut self, value: &Value, path: &str, depth: usize) -> Result<Json, String> {
        if depth > MAX_DEPTH {
            return Err(format!("`{path}` is nested more than {MAX_DEPTH} deep"));
        }
        let depth = depth + 1;
        Ok(match value {
            Value::None => Json::Null,
            Value::Bool(flag) => json!(flag),
            Value::Int(number) => json!(number),
            Value::Float(number) if number.is_finite() => json!(number),
            Value::Float(number) => json!({ "float": number.to_string().to_lowercase() }),
            Value::Str(text) => json!(text),
            Value::Tensor(tensor) => json!({ "tensor": self.name(tensor, path) }),
            Value::List(items) => self.encode_all(items, path, depth)?,
            Value::Tuple(items) => one_field("tuple", self.encode_all(items, path, depth)?),
            Value::Dict(entries) => {
                let pairs = entries.iter().map(|(key, value)| {
                    let path = join(path, key.as_key());
                    let pair = [self.encode(key, &path, depth)?, self.encode(value, &path, depth)?];
                    Ok(Json::from_iter(pair))
                });
                one_field("dict", pairs.collect::<Result<_, String>>()?)
            }
            Value::Typed(name, content) => {
                let pair = [json!(name), self.encode(content, path, depth)?];
                one_field("typed", Json::from_iter(pair))
            }
        })
    }

    fn encode_all(&mut self, items: &[Value], path: &str, depth: usize) -> Result<Json, String> {
        let items = items.iter().enumerate();
        items.map(|(index, item)| self.encode(item, &join(path, index), depth)).collect()
    }

    /// Files a tensor under its path, so that a model's file is its plain `state_dict`.
    fn name(&mut self, tensor: &Tensor, path: &str) -> String {
        let mut name = if path.is_empty() { "value" } else { path }.to_owned();
        while !self.taken.insert(name.clone()) {
            name = format!("{name}#{}", self.tensors.len());
        }
        self.tensors.push((name.clone(), tensor.clone()));
        name
    }
}

fn one_field(name: &str, content: Json) -> Json {
    Json::from_iter([(name, content)])
}

/// The inverse of [`encode`]. The JSON parser has already limited the depth.
pub fn decode(json: &Json, tensors: &HashMap<String, Tensor>) -> Result<Value, String> {
    let all = |items: &[Json]| -> Result<Vec<_>, _> {
        items.iter().map(|item| decode(item, tensors)).collect()
    };
    let unknown = || format!("{:.80} is no value", json.to_string());
    let fields = match json {
        Json::Null => return Ok(Value::None),
        Json::Bool(flag) => return Ok(Value::Bool(*flag)),
        Json::Number(n) if n.is_f64() => return n.as_f64().map(Value::Float).ok_or_else(unknown),
        Json::Number(n) => return n.as_i64().map(Value::Int).ok_or_else(unknown),
        Json::String(text) => return Ok(Value::Str(text.clone())),
        Json::Array(items) => return all(items).map(Value::List),
        Json::Object(fields) => fields,
    };
    let (kind, content) = fields.iter().next().filter(|_| fields.len() == 1).ok_or_else(unknown)?;
    match (kind.as_str(), content) {
        ("float", Json::String(text)) => text.parse().map(Value::Float).map_err(|_| unknown()),
        ("tensor", Json::String(name)) => match tensors.get(name) {
            Some(tensor) => Ok(tensor.clone().into()),
            None => Err(format!("it names the tensor {name:?}, which is not stored")),
        },
        ("tuple", Json::Array(items)) => all(items).map(Value::Tuple),
        ("dict", Json::Array(pairs)) => {
            let entries = pairs.iter().map(|pair| match pair.as_array().map(Vec::as_slice) {
                Some([key, value]) => Ok((decode(key, tensors)?, decode(value, tensors)?)),
                _ => Err(unknown()),
            });
            entries.collect::<Result<_, _>>().map(Value::Dict)
        }
        ("typed", Json::Array(pair)) => match pair.as_slice() {
            [Json::String(name), content] => {
                Ok(Value::Typed(name.clone(), Box::new(decode(content, tensors)?)))
            }
            _ => Err(unknown()),
        },
        _ => Err(unknown()),
    }
}
