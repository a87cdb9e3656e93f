//! What a checkpoint holds: named trees of plain values, with tensors among their leaves.

use std::fmt;

use crate::Tensor;

/// How many containers may lie inside one another.
pub const MAX_DEPTH: usize = 32;

/// The object that holds what a run's author has not named, such as generators and positions.
pub const PROGRESS: &str = "_run";

/// A piece of state. The containers are Python's, so a `state_dict` comes back as it went in.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Value {
    /// No value.
    None,
    /// True or false.
    Bool(bool),
    /// An integer.
    Int(i64),
    /// A float; infinities and NaN too.
    Float(f64),
    /// Text.
    Str(String),
    /// A tensor.
    Tensor(Tensor),
    /// A list.
    List(Vec<Value>),
    /// A tuple.
    Tuple(Vec<Value>),
    /// Keys and their values, in order.
    Dict(Vec<(Value, Value)>),
    /// A type that only its writer knows, such as `set`: its name, and its content in plain values.
    Typed(String, Box<Value>),
}

impl Value {
    /// A dict of these entries.
    pub fn dict<K: Into<Value>, V: Into<Value>>(entries: impl IntoIterator<Item = (K, V)>) -> Self {
        Self::Dict(entries.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }

    /// What a dict holds under `key`.
    pub fn get(&self, key: &str) -> Option<&Value> {
        let Self::Dict(entries) = self else { return None };
        let is_key = |candidate: &Value| matches!(candidate, Self::Str(text) if text == key);
        entries.iter().find(|(candidate, _)| is_key(candidate)).map(|(_, value)| value)
    }

    /// Every value that holds no other, with the keys and indices that lead to it joined by dots.
    pub fn leaves(&self) -> Vec<(String, &Value)> {
        let mut leaves = Vec::new();
        self.collect_leaves(String::new(), &mut leaves);
        leaves
    }

    fn collect_leaves<'a>(&'a self, path: String, leaves: &mut Vec<(String, &'a Value)>) {
        match self {
            Self::List(items) | Self::Tuple(items) if !items.is_empty() => {
                for (index, item) in items.iter().enumerate() {
                    item.collect_leaves(join(&path, index), leaves);
                }
            }
            Self::Dict(entries) if !entries.is_empty() => {
                for (key, value) in entries {
                    value.collect_leaves(join(&path, key.as_key()), leaves);
                }
            }
            Self::Typed(_, content) => content.collect_leaves(path, leaves),
            _ => leaves.push((path, self)),
        }
    }

    /// This value as one step of a path.
    pub(crate) fn as_key(&self) -> String {
        match self {
            Self::Str(text) => text.clone(),
            other => other.to_string(),
        }
    }
}

/// `path`, one step further.
pub(crate) fn join(path: &str, step: impl fmt::Display) -> String {
    if path.is_empty() { step.to_string() } else { format!("{path}.{step}") }
}

/// Much as Python would print it, with tensors as their type and shape.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let listed = |items: &[Value]| items.iter().map(Value::to_string).collect::<Vec<_>>();
        match self {
            Self::None => f.write_str("None"),
            Self::Bool(flag) => f.write_str(if *flag { "True" } else { "False" }),
            Self::Int(number) => write!(f, "{number}"),
            Self::Float(number) => write!(f, "{number:?}"),
            Self::Str(text) => write!(f, "{text:?}"),
            Self::Tensor(tensor) => write!(f, "{tensor}"),
            Self::List(items) => write!(f, "[{}]", listed(items).join(", ")),
            Self::Tuple(items) => write!(f, "({})", listed(items).join(", ")),
            Self::Dict(entries) => {
                let entries: Vec<_> = entries.iter().map(|(k, v)| format!("{k}: {v}")).collect();
                write!(f, "{{{}}}", entries.join(", "))
            }
            Self::Typed(name, content) => write!(f, "{name}({content})"),
        }
    }
}

macro_rules! value_from {
    ($($source:ty => $variant:ident),*) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}
value_from!(bool => Bool, i64 => Int, f64 => Float, String => Str, &str => Str, Tensor => Tensor);

/// The content of one checkpoint.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    /// How many steps had finished. Checkpoints are named and ordered by it.
    pub step: u64,
    /// How many epochs had finished, in a run that counts them.
    pub epoch: Option<u64>,
    /// The objects by name, such as `model`. Each one's tensors go to `<name>.safetensors`, so a
    /// name consists of letters, digits, `_` and `-`.
    pub objects: Vec<(String, Value)>,
}

impl State {
    /// The state after `step` steps, with no objects yet.
    pub fn at(step: u64) -> Self {
        Self { step, ..Self::default() }
    }

    /// Adds an object.
    #[must_use]
    pub fn with(mut self, name: impl Into<String>, value: Value) -> Self {
        self.objects.push((name.into(), value));
        self
    }

    /// The object of this name.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.objects.iter().find(|(candidate, _)| candidate == name).map(|(_, value)| value)
    }
}
