//! Normalisations, losses and other layers whose axes depend on their arguments.

use super::super::axis::Fate::{Folded, Kept, Rows, RowsOfMean};
use super::super::axis::{Axis, Fate, Fold};
use super::super::op::Op;
use super::shapes::broadcast_axes;

/// ATen's codes for `reduction=`.
const REDUCE_NONE: i64 = 0;
const REDUCE_MEAN: i64 = 1;

pub(super) fn convolution(op: &Op) -> Vec<Axis<'_>> {
    let batch = Axis::of(op).through("grad_output", 0).through("input", 0);
    let mut axes = vec![batch.gives(&[Rows(0), Folded(Fold::Sum)])];
    // A second derivative is a convolution that sums over the batch, moved to the channels' place.
    let is_plain = op.int("groups") == Some(1) && !op.flag("transposed");
    if op.name == "convolution" && is_plain && op.tensor("bias").is_none() {
        let channels = Axis::of(op).through("input", 1).through("weight", 1);
        axes.push(channels.gives(&[Folded(Fold::Sum)]));
    }
    axes
}

/// In training the front exchanges the statistics, so all that is per channel comes out whole.
pub(super) fn batch_norm(op: &Op) -> Vec<Axis<'_>> {
    let is_backward = op.name.ends_with("_backward");
    let is_frozen = op.int("train") == Some(0);
    let along = |dim| {
        let names = ["input", "grad_out", "grad_output"];
        names.iter().fold(Axis::of(op), |axis, name| axis.through(name, dim))
    };
    let rest = if is_frozen { Folded(Fold::Sum) } else { Kept };
    let dims = (0..op.ndim("input")).filter(|&dim| dim != 1);
    let mut axes: Vec<Axis> = dims.map(|dim| along(dim).gives(&[Rows(dim), rest])).collect();

    // Instance norm folds the batch into the channels. Its running statistics would be written.
    if op.tensor("running_mean").is_none() {
        let names = ["weight", "bias", "save_mean", "save_invstd", "save_var"];
        let channels = names.iter().fold(along(1), |axis, name| axis.through(name, 0));
        let reserve = if is_backward { Rows(0) } else { Kept };
        axes.push(channels.gives(&[Rows(1), Rows(0), Rows(0), reserve]));
    }
    axes
}

pub(super) fn layer_norm(op: &Op) -> Vec<Axis<'_>> {
    let leading = op.ndim("input").saturating_sub(op.ints("normalized_shape").len());
    let axis = |dim| {
        let names = ["grad_out", "input", "mean", "rstd"];
        let axis = names.iter().fold(Axis::of(op), |axis, name| axis.through(name, dim));
        match op.name.ends_with("_backward") {
            true => axis.gives(&[Rows(dim), Folded(Fold::Sum)]),
            false => axis.gives_rows(dim),
        }
    };
    (0..leading).map(axis).collect()
}

/// A loss for each element, then their mean, their sum or neither.
pub(super) fn pointwise_loss(op: &Op) -> Vec<Axis<'_>> {
    if op.shape("self") != op.shape("target") {
        return Vec::new();
    }
    broadcast_axes(op).map(|(dim, axis)| axis.gives(&[reduced(op, dim)])).collect()
}

/// A loss for each row of scores, reduced in the same way.
pub(super) fn margin_loss(op: &Op) -> Vec<Axis<'_>> {
    if op.ndim("self") != 2 {
        return Vec::new();
    }
    let axis = Axis::of(op).through("self", 0).through("target", 0).through("is_target", 0);
    let is_reduced = op.int("reduction") != Some(REDUCE_NONE);
    let axis = if is_reduced { axis } else { axis.through("grad_output", 0) };
    vec![axis.gives(&[reduced(op, 0), Rows(0)])]
}

/// What `reduction=` makes of losses, or of their gradients, that have rows along `dim`.
fn reduced(op: &Op, dim: usize) -> Fate {
    match (op.name.ends_with("_backward"), op.int("reduction")) {
        (true, Some(REDUCE_MEAN)) => RowsOfMean(dim),
        (true, _) | (false, Some(REDUCE_NONE)) => Rows(dim),
        (false, Some(REDUCE_MEAN)) => Folded(Fold::Mean),
        (false, _) => Folded(Fold::Sum),
    }
}

/// The front sums the losses and their weights over the workers, and only then divides.
pub(super) fn nll_loss(op: &Op) -> Vec<Axis<'_>> {
    let is_reduced = op.int("reduction") != Some(REDUCE_NONE);
    let axis = |in_target: usize| {
        let in_scores = in_target + usize::from(in_target > 0);
        let axis = Axis::of(op).through("self", in_scores).through("target", in_target);
        match (op.name.ends_with("_backward"), is_reduced) {
            (true, true) => axis.gives_rows(in_scores),
            (true, false) => axis.through("grad_output", in_target).gives_rows(in_scores),
            (false, true) => axis.gives(&[Kept]),
            (false, false) => axis.gives(&[Rows(in_target), Kept]),
        }
    };
    (0..op.ndim("self").saturating_sub(1)).map(axis).collect()
}

/// The inference kernels of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`.
pub(super) fn fused_attention(op: &Op) -> Vec<Axis<'_>> {
    // Type 0 is one mask for all rows; the others have a mask a row.
    let masks: &[&str] = if op.int("mask_type") == Some(0) { &[] } else { &["mask"] };
    let names = ["src", "query", "key", "value"].iter().chain(masks);
    vec![names.fold(Axis::of(op), |axis, name| axis.through(name, 0)).gives_rows(0)]
}
