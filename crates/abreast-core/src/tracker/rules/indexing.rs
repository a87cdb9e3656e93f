//! Operations that take tensors as indices.

use super::super::axis::Axis;
use super::super::op::{Op, Value};

/// Looks each element up in a table, and keeps its place.
pub(super) fn lookup(op: &Op) -> Vec<Axis<'_>> {
    if op.flag("scale_grad_by_freq") {
        // Its derivative counts the keys of the whole batch.
        return Vec::new();
    }
    let keys = if op.name == "embedding" { "indices" } else { "self" };
    (0..op.ndim(keys)).map(|dim| Axis::of(op).through(keys, dim).gives_rows(dim)).collect()
}

/// Reads or writes the entries of one dimension that a vector names.
pub(super) fn one_index(op: &Op) -> Vec<Axis<'_>> {
    let ndim = op.ndim("self");
    let used = op.dims("dim", ndim);
    let axis = |dim| match used.contains(&dim) {
        false => Some(Axis::of(op).through("self", dim).through("source", dim).gives_rows(dim)),
        true if op.name == "index_select" => Some(Axis::of(op).through("index", 0).gives_rows(dim)),
        true => None,
    };
    (0..ndim).filter_map(axis).collect()
}

/// Where the dimensions of `self[indices]` come from.
struct Indexed {
    /// Each dimension of `self` that no index touches, with its place in the result.
    kept: Vec<(usize, usize)>,
    /// Each index: its position among the operands, and the first dimension that it consumes.
    indices: Vec<(usize, usize)>,
    /// Where the indices' broadcast shape begins in the result, and its rank.
    picked: (usize, usize),
    ndim: usize,
}

impl Indexed {
    fn of(op: &Op) -> Option<Self> {
        let Value::Tensors(list) = op.arg("indices") else { return None };
        let (mut untouched, mut indices, mut next, mut picked) = (Vec::new(), Vec::new(), 0, 0);
        for entry in list {
            let Some(index) = *entry else {
                untouched.push(next);
                next += 1;
                continue;
            };
            let operand = &op.operands[index];
            indices.push((index, next));
            let (consumes, gives) = match operand.is_mask {
                true => (operand.shape.len(), 1),
                false => (1, operand.shape.len()),
            };
            if consumes == 0 {
                return None;
            }
            next += consumes;
            picked = picked.max(gives);
        }
        untouched.extend(next..op.ndim("self"));

        // As in NumPy: indices that stand together stay in place, and others move to the front.
        let (first, last) = (indices.first()?.1, indices.last()?.1);
        let together = !untouched.iter().any(|dim| (first..last).contains(dim));
        let start = if together { first } else { 0 };
        let place = |(n, &dim): (usize, &usize)| (dim, if n < start { n } else { n + picked });
        let kept = untouched.iter().enumerate().map(place).collect();
        Some(Self { kept, indices, picked: (start, picked), ndim: untouched.len() + picked })
    }
}

pub(super) fn index(op: &Op) -> Vec<Axis<'_>> {
    let Some(Indexed { kept, indices, picked: (start, picked), .. }) = Indexed::of(op) else {
        return Vec::new();
    };
    let mut axes: Vec<Axis> =
        kept.iter().map(|&(dim, to)| Axis::of(op).through("self", dim).gives_rows(to)).collect();
    if !indices.iter().any(|&(index, _)| op.operands[index].is_mask) {
        axes.extend((0..picked).map(|dim| {
            let operands = indices.iter().map(|&(index, _)| index);
            let axis = operands.fold(Axis::of(op), |a, i| a.broadcast_operand(i, picked - dim));
            axis.gives_rows(start + dim)
        }));
    }
    axes
}

pub(super) fn index_put(op: &Op) -> Vec<Axis<'_>> {
    let Some(Indexed { kept, indices, ndim, .. }) = Indexed::of(op) else { return Vec::new() };
    let axis = |&(dim, to): &(usize, usize)| {
        Axis::of(op).through("self", dim).broadcast("values", ndim - to).gives_rows(dim)
    };
    let mut axes: Vec<Axis> = kept.iter().map(axis).collect();
    // `x[mask] = number` treats each element alone.
    if let ([(mask, first)], Some([])) = (&indices[..], op.shape("values"))
        && op.operands[*mask].is_mask
    {
        axes.extend((0..op.operands[*mask].shape.len()).map(|dim| {
            let axis = Axis::of(op).through("self", first + dim).through_operand(*mask, dim);
            axis.gives_rows(first + dim)
        }));
    }
    axes
}
