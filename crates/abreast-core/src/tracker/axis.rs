//! One way to divide an operation among workers.

use super::op::Op;

/// How the workers' results combine, where an operation reduces over the cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fold {
    /// Their sum.
    Sum,
    /// Their mean, weighted by rows.
    Mean,
    /// The largest, or whether any is true.
    Max,
    /// The smallest, or whether all are true.
    Min,
}

/// What becomes of one output when the operation runs on a share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It has the worker's rows along this dimension.
    Rows(usize),
    /// It is one worker's part of a reduction.
    Folded(Fold),
    /// It is used as it is.
    Kept,
    /// It depends on the whole batch, so the operation needs a kernel of the front's.
    OfTheBatch,
}

/// An argument that states the size of the axis, and so must state the share's instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SizeArg {
    /// The argument's name.
    pub name: &'static str,
    /// The position within it, if it is a list.
    pub index: Option<usize>,
}

/// An index that runs through some operands, and along which the operation treats every position
/// alone: what `b` is to `einsum("bij,bjk->bik")`.
#[derive(Clone, Debug)]
pub(super) struct Axis<'a> {
    op: &'a Op,
    /// For each operand, the dimension that the axis runs through.
    pub dims: Vec<Option<usize>>,
    /// The fate of each output; the last stands for all that follow.
    pub fates: Vec<Fate>,
    pub size_arg: Option<SizeArg>,
    /// Results have this many times the operands' blocks, as after `cat` or `repeat` on the axis.
    pub copies: u64,
}

impl<'a> Axis<'a> {
    pub fn of(op: &'a Op) -> Self {
        let dims = vec![None; op.operands.len()];
        Self { op, dims, fates: Vec::new(), size_arg: None, copies: 1 }
    }

    /// Runs the axis through `dim` of an operand.
    pub fn through_operand(mut self, operand: usize, dim: usize) -> Self {
        self.dims[operand] = Some(dim);
        self
    }

    /// Runs the axis through `dim` of the named argument, if that was given.
    pub fn through(self, name: &str, dim: usize) -> Self {
        match self.op.tensor(name) {
            Some(operand) => self.through_operand(operand, dim),
            None => self,
        }
    }

    /// Runs the axis through the `back`th dimension from an operand's end, unless it broadcasts.
    pub fn broadcast_operand(self, operand: usize, back: usize) -> Self {
        let shape = &self.op.operands[operand].shape;
        match shape.len().checked_sub(back) {
            Some(dim) if shape[dim] != 1 => self.through_operand(operand, dim),
            _ => self,
        }
    }

    /// As [`Self::broadcast_operand`], for the named argument, if that was given.
    pub fn broadcast(self, name: &str, back: usize) -> Self {
        match self.op.tensor(name) {
            Some(operand) => self.broadcast_operand(operand, back),
            None => self,
        }
    }

    pub fn sized_by(mut self, name: &'static str, index: Option<usize>) -> Self {
        self.size_arg = Some(SizeArg { name, index });
        self
    }

    pub fn repeated(mut self, copies: u64) -> Self {
        self.copies = copies;
        self
    }

    pub fn gives(mut self, fates: &[Fate]) -> Self {
        self.fates = fates.to_vec();
        self
    }

    pub fn gives_rows(self, dim: usize) -> Self {
        self.gives(&[Fate::Rows(dim)])
    }

    /// The axis's length, if every operand that it runs through agrees on one.
    pub fn size(&self) -> Option<u64> {
        let mut sizes = (self.op.operands.iter().zip(&self.dims))
            .filter_map(|(operand, dim)| dim.map(|dim| operand.shape.get(dim).copied()));
        let first = sizes.next()??;
        let stated = self.size_arg.map_or(Some(first), |SizeArg { name, index }| {
            self.op.ints(name).get(index.unwrap_or(0)).map(|&size| size as u64)
        });
        (stated == Some(first) && sizes.all(|size| size == Some(first))).then_some(first)
    }
}
