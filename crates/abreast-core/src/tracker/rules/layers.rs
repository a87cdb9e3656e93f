//! Normalisations, losses and other layers whose axes depend on their arguments.

use super::super::axis::Fate::{Folded, Kept, OfTheBatch, Rows};
use super::super::axis::{Axis, Fate, Fold};
use super::super::op::Op;
use super::shapes::broadcast_axes;

/// ATen's codes for `reduction=`.
const REDUCE_NONE: i64 = 0;
const REDUCE_MEAN: i64 = 1;

/// Scripts call its backward themselves, for a faster second derivative.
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

pub(super) fn batch_norm(op: &Op) -> Vec<Axis<'_>> {
    let along = |dim| Axis::of(op).through("input", dim);
    let statistics = if op.flag("training") { OfTheBatch } else { Kept };
    let dims = (0..op.ndim("input")).filter(|&dim| dim != 1);
    let mut axes: Vec<Axis> = dims.map(|dim| along(dim).gives(&[Rows(dim), statistics])).collect();

    // Instance norm folds the batch into the channels. Its running statistics would be written.
    if op.tensor("running_mean").is_none() {
        let channels = along(1).through("weight", 0).through("bias", 0);
        axes.push(channels.gives(&[Rows(1), Rows(0), Rows(0), Kept]));
    }
    axes
}

pub(super) fn layer_norm(op: &Op) -> Vec<Axis<'_>> {
    let leading = op.ndim("input").saturating_sub(op.ints("normalized_shape").len());
    (0..leading).map(|dim| Axis::of(op).through("input", dim).gives_rows(dim)).collect()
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
    let axis = Axis::of(op).through("self", 0).through("target", 0);
    vec![axis.gives(&[reduced(op, 0), Rows(0)])]
}

/// What `reduction=` makes of losses that have rows along `dim`.
fn reduced(op: &Op, dim: usize) -> Fate {
    match op.int("reduction") {
        Some(REDUCE_NONE) => Rows(dim),
        Some(REDUCE_MEAN) => Folded(Fold::Mean),
        _ => Folded(Fold::Sum),
    }
}

/// Its mean divides by the total weight of all targets.
pub(super) fn nll_loss(op: &Op) -> Vec<Axis<'_>> {
    let is_reduced = op.int("reduction") != Some(REDUCE_NONE);
    let axis = |in_target: usize| {
        let in_scores = in_target + usize::from(in_target > 0);
        let axis = Axis::of(op).through("self", in_scores).through("target", in_target);
        if is_reduced { axis.gives(&[OfTheBatch]) } else { axis.gives(&[Rows(in_target), Kept]) }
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
