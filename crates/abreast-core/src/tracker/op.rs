//! One ATen operation, described as data.

use crate::shares::Layout;

/// A tensor that an operation takes.
#[derive(Clone, Debug)]
pub struct Operand {
    /// The whole tensor's shape.
    pub shape: Vec<u64>,
    /// How its rows are divided; `None` if every worker has all of it.
    pub cut: Option<Layout>,
    /// Whether it holds booleans, and so selects by mask when used as an index.
    pub is_mask: bool,
    /// Whether the operation changes it.
    pub is_written: bool,
}

impl Operand {
    pub(super) fn numel(&self) -> u64 {
        self.shape.iter().product()
    }
}

/// The value of one argument.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    /// `None`.
    Absent,
    /// An integer or a boolean; for a dtype, whether it is inexact (floating or complex).
    Int(i64),
    /// A list of integers or booleans.
    Ints(Vec<i64>),
    /// A tensor, by its position in [`Op::operands`].
    Tensor(usize),
    /// A list of optional tensors.
    Tensors(Vec<Option<usize>>),
    /// Anything that no rule reads.
    Other,
}

/// One call of an ATen operation.
#[derive(Clone, Debug)]
pub struct Op {
    /// The name without namespace or overload, such as `add_`.
    pub name: String,
    /// Whether torch declares that it works element by element and returns only tensors.
    pub is_pointwise: bool,
    /// Every argument of the schema, by name.
    pub args: Vec<(String, Value)>,
    /// Every tensor among the arguments, in order.
    pub operands: Vec<Operand>,
}

impl Op {
    pub(super) fn arg(&self, name: &str) -> &Value {
        self.args.iter().find(|(key, _)| key == name).map_or(&Value::Absent, |(_, value)| value)
    }

    pub(super) fn tensor(&self, name: &str) -> Option<usize> {
        match self.arg(name) {
            Value::Tensor(index) => Some(*index),
            _ => None,
        }
    }

    pub(super) fn shape(&self, name: &str) -> Option<&[u64]> {
        Some(&self.operands[self.tensor(name)?].shape)
    }

    pub(super) fn ndim(&self, name: &str) -> usize {
        self.shape(name).map_or(0, <[u64]>::len)
    }

    pub(super) fn int(&self, name: &str) -> Option<i64> {
        match self.arg(name) {
            Value::Int(value) => Some(*value),
            _ => None,
        }
    }

    pub(super) fn flag(&self, name: &str) -> bool {
        self.int(name).is_some_and(|value| value != 0)
    }

    pub(super) fn ints(&self, name: &str) -> &[i64] {
        match self.arg(name) {
            Value::Int(value) => std::slice::from_ref(value),
            Value::Ints(values) => values,
            _ => &[],
        }
    }

    /// The dimensions that an argument names, counted from the front. None named means all.
    pub(super) fn dims(&self, name: &str, ndim: usize) -> Vec<usize> {
        match self.ints(name) {
            [] => (0..ndim).collect(),
            dims => dims.iter().map(|dim| dim.rem_euclid(ndim.max(1) as i64) as usize).collect(),
        }
    }
}
