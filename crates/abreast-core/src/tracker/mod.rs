//! Decides how each operation on a share runs, so that its result is the whole tensor's.
//!
//! Tensors keep their whole shapes; only their memory is divided. For every operation the tracker
//! looks for an axis along which [the rules](rules) say that positions don't affect one another,
//! and denies by default: with no such axis the operands are joined and the operation runs whole,
//! which is always right. A plan depends only on shapes and layouts, never on the rank or on data,
//! so all workers make the same one without a word between them.

mod axis;
pub mod geometry;
mod op;
mod rules;
pub mod sites;
#[cfg(test)]
mod tests;

use axis::Axis;
pub use axis::{Fate, Fold, SizeArg};
pub use op::{Op, Operand, Value};
pub use rules::ruled_names;

use crate::shares::{Layout, divide};

/// How to run one operation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Plan {
    /// Each worker runs it on its rows.
    Split(Split),
    /// Every worker runs all of it.
    Whole(Reason),
}

/// An operation divided along one axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Split {
    /// For each operand, the share of it to use; `None` for all of it.
    pub cuts: Vec<Option<Layout>>,
    /// How the axis is divided in the operands.
    pub layout: Layout,
    /// The number of blocks in each output that has rows.
    pub output_blocks: u64,
    /// The fate of each output; the last stands for all that follow.
    pub fates: Vec<Fate>,
    /// The argument to replace with the share's size.
    pub size_arg: Option<SizeArg>,
    /// Whether the values in one share can make it raise, so that the workers must vote on it.
    pub can_raise: bool,
}

/// Why an operation runs whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// No rule describes it.
    Unknown,
    /// It combines or picks rows.
    MixesRows,
    /// It writes rows into a tensor that is whole, or cut differently.
    WritesWhole,
}

/// Plans `op`, which has an operand that is cut. Where it has to be cut afresh, rows are
/// divided by `speeds`, one a worker.
pub fn plan(op: &Op, speeds: &[u64]) -> Plan {
    let Some(rule) = rules::find(op) else { return Plan::Whole(Reason::Unknown) };

    let mut candidates: Vec<(&Axis, Layout)> = Vec::new();
    for axis in rule.axes.iter().filter(|axis| axis.size().is_some()) {
        for (operand, dim) in op.operands.iter().zip(&axis.dims) {
            let layout = operand.cut.as_ref().filter(|layout| Some(layout.dim) == *dim);
            candidates.extend(layout.map(|layout| (axis, layout.clone())));
        }
    }
    if candidates.is_empty() && rule.is_heavy {
        // Cut along the wrong axis. This much work is worth a join and a new cut.
        candidates.extend(rule.axes.first().and_then(|axis| {
            let rows = axis.size().filter(|&rows| rows >= 2)?;
            Some((axis, Layout { dim: 0, blocks: 1, counts: divide(rows, speeds) }))
        }));
    }
    if candidates.is_empty() {
        return Plan::Whole(Reason::MixesRows);
    }

    candidates
        .into_iter()
        .map(|(axis, layout)| Split {
            cuts: axis.dims.iter().map(|dim| dim.map(|dim| layout.along(dim))).collect(),
            output_blocks: layout.blocks * axis.copies,
            layout,
            fates: axis.fates.clone(),
            size_arg: axis.size_arg,
            can_raise: rule.can_raise,
        })
        .filter(|split| split.writes_in_place(op))
        .min_by_key(|split| split.elements_joined(op))
        .map_or(Plan::Whole(Reason::WritesWhole), Plan::Split)
}

impl Split {
    /// The positions of the operands that are cut, but not as this plan needs them.
    pub fn joins<'a>(&'a self, op: &'a Op) -> impl Iterator<Item = usize> + 'a {
        let differs = |&index: &usize| {
            op.operands[index].cut.is_some() && op.operands[index].cut != self.cuts[index]
        };
        (0..op.operands.len()).filter(differs)
    }

    fn elements_joined(&self, op: &Op) -> u64 {
        self.joins(op).map(|index| op.operands[index].numel()).sum()
    }

    /// Whether all that is written is a worker's own rows. Writing a part of a whole tensor would
    /// leave the workers with different copies of it.
    fn writes_in_place(&self, op: &Op) -> bool {
        op.operands
            .iter()
            .zip(&self.cuts)
            .all(|(operand, cut)| !operand.is_written || (cut.is_some() && operand.cut == *cut))
    }
}
