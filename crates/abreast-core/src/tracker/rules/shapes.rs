//! Operations on tensors of any shape: pointwise, along a dimension, reducing, joining.

use super::super::axis::{Axis, Fate, Fold};
use super::super::op::{Op, Value};

/// The axis through dimension `dim` of every operand, which all have one rank.
fn aligned(op: &Op, dim: usize) -> Axis<'_> {
    (0..op.operands.len()).fold(Axis::of(op), |axis, operand| axis.through_operand(operand, dim))
}

fn first_ndim(op: &Op) -> usize {
    op.operands.first().map_or(0, |operand| operand.shape.len())
}

/// Each dimension of the operands broadcast together.
pub(super) fn broadcast_axes(op: &Op) -> impl Iterator<Item = (usize, Axis<'_>)> {
    let ndim = op.operands.iter().map(|operand| operand.shape.len()).max().unwrap_or(0);
    (0..ndim).map(move |dim| {
        let operands = 0..op.operands.len();
        (dim, operands.fold(Axis::of(op), |axis, i| axis.broadcast_operand(i, ndim - dim)))
    })
}

pub(super) fn pointwise(op: &Op) -> Vec<Axis<'_>> {
    broadcast_axes(op).map(|(dim, axis)| axis.gives_rows(dim)).collect()
}

/// A draw whose parameters are numbers can be made at the whole shape without joining anything.
pub(super) fn draw(op: &Op) -> Vec<Axis<'_>> {
    if op.operands.len() == 1 { pointwise(op) } else { Vec::new() }
}

/// `x.new_zeros(size)` has no rows of its own, but most likely has `x`'s where the sizes agree.
pub(super) fn fresh(op: &Op) -> Vec<Axis<'_>> {
    let axis = |dim| Axis::of(op).through("self", dim).sized_by("size", Some(dim)).gives_rows(dim);
    (0..op.ndim("self")).map(axis).collect()
}

pub(super) fn reduction(op: &Op) -> Vec<Axis<'_>> {
    let name = op.name.as_str();
    // To `any` and `all`, an empty list means no dimension; to the others, every one.
    let is_ambiguous = matches!(name, "any" | "all") && *op.arg("dim") == Value::Ints(Vec::new());
    if op.operands.len() != 1 || is_ambiguous {
        return Vec::new();
    }
    let fold = match name {
        "sum" | "nansum" | "count_nonzero" => Some(Fold::Sum),
        "mean" => Some(Fold::Mean),
        // Given a dimension, these return positions too.
        "max" | "min" if *op.arg("dim") != Value::Absent => None,
        "max" | "amax" | "any" | "_is_any_true" => Some(Fold::Max),
        "min" | "amin" | "all" | "_is_all_true" => Some(Fold::Min),
        _ => None,
    };
    let ndim = first_ndim(op);
    let reduced = op.dims("dim", ndim);
    let fate = |dim: usize| match reduced.contains(&dim) {
        true => fold.map(Fate::Folded),
        false if op.flag("keepdim") => Some(Fate::Rows(dim)),
        false => Some(Fate::Rows(dim - reduced.iter().filter(|&&gone| gone < dim).count())),
    };
    (0..ndim).filter_map(|dim| Some(aligned(op, dim).gives(&[fate(dim)?]))).collect()
}

/// Works along the dimensions that it names, and keeps the rank.
pub(super) fn along_dim(op: &Op) -> Vec<Axis<'_>> {
    let ndim = first_ndim(op);
    let used = op.dims(if *op.arg("dims") == Value::Absent { "dim" } else { "dims" }, ndim);
    let others = (0..ndim).filter(|dim| !used.contains(dim));
    others.map(|dim| aligned(op, dim).gives_rows(dim)).collect()
}

pub(super) fn concatenation(op: &Op) -> Vec<Axis<'_>> {
    let stacks = op.name == "stack";
    let ndim = op.operands.iter().map(|operand| operand.shape.len()).max().unwrap_or(0);
    let Some(&joint) = op.dims("dim", ndim + usize::from(stacks)).first() else {
        return Vec::new();
    };
    // `cat` passes over tensors of shape [0], whatever the others' rank.
    let parts: Vec<usize> =
        (0..op.operands.len()).filter(|&part| stacks || op.operands[part].shape != [0]).collect();
    let axis = |dim: usize| {
        let axis = parts.iter().fold(Axis::of(op), |axis, &part| axis.through_operand(part, dim));
        match stacks {
            true => axis.gives_rows(dim + usize::from(dim >= joint)),
            false if dim == joint => axis.repeated(parts.len() as u64).gives_rows(dim),
            false => axis.gives_rows(dim),
        }
    };
    (0..ndim).map(axis).collect()
}

pub(super) fn repeat(op: &Op) -> Vec<Axis<'_>> {
    let (ndim, repeats) = (op.ndim("self"), op.ints("repeats"));
    let Some(added) = repeats.len().checked_sub(ndim) else { return Vec::new() };
    let axis = |dim: usize| {
        let copies = u64::try_from(repeats[added + dim]).ok().filter(|&copies| copies > 0)?;
        Some(aligned(op, dim).repeated(copies).gives_rows(added + dim))
    };
    (0..ndim).filter_map(axis).collect()
}

pub(super) fn pad(op: &Op) -> Vec<Axis<'_>> {
    let ndim = op.ndim("self");
    let is_padded = |dim| op.ints("pad").chunks(2).nth(ndim - 1 - dim).is_some_and(|p| p != [0, 0]);
    (0..ndim).filter(|&dim| !is_padded(dim)).map(|dim| aligned(op, dim).gives_rows(dim)).collect()
}

/// Works on each matrix in the last two dimensions.
pub(super) fn matrices(op: &Op) -> Vec<Axis<'_>> {
    (0..first_ndim(op).saturating_sub(2)).map(|dim| aligned(op, dim).gives_rows(dim)).collect()
}
