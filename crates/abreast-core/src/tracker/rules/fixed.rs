//! Operations whose axes don't depend on their arguments, written as a table.
//!
//! A rule is a list of axes, separated by `|`. Left of `->`, `x:1` runs the axis through dimension
//! 1 of argument `x`; `x~4` through the fourth from its end, unless it broadcasts there; `#x`
//! says that `x` states the axis's size. Right of it stands each output's
//! fate: a dimension (from the end of `self`, if negative), `+` for a term of a sum, or `=` for a
//! value that is used as it is.

use super::super::axis::{Axis, Fate, Fold};
use super::super::op::Op;
use super::lists;

pub(super) const TABLE: &[(&str, &str)] = &[
    ("mm", "self:0 -> 0 | mat2:1 -> 1 | self:1 mat2:0 -> +"),
    ("addmm _addmm_activation", "self~2 mat1:0 -> 0 | self~1 mat2:1 -> 1"),
    ("bmm", "self:0 mat2:0 -> 0 | self:1 -> 1 | mat2:2 -> 2 | self:2 mat2:1 -> +"),
    ("baddbmm", "self~3 batch1:0 batch2:0 -> 0 | self~2 batch1:1 -> 1 | self~1 batch2:2 -> 2"),
    ("mv", "self:0 -> 0 | self:1 vec:0 -> +"),
    ("addmv", "self~1 mat:0 -> 0"),
    ("dot", "self:0 tensor:0 -> +"),
    (
        "max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d \
         _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d \
         max_unpool2d max_unpool3d reflection_pad1d reflection_pad2d reflection_pad3d \
         replication_pad1d replication_pad2d replication_pad3d upsample_nearest1d \
         upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d \
         _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d \
         upsample_trilinear3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa channel_shuffle",
        "self:0 indices:0 -> 0",
    ),
    ("pixel_shuffle pixel_unshuffle", "self~4 -> -4"),
    ("im2col", "self~4 -> 0"),
    ("col2im", "self~3 -> 0"),
    ("grid_sampler_2d grid_sampler_3d", "input:0 grid:0 -> 0"),
    ("cudnn_grid_sampler", "self:0 grid:0 -> 0"),
    ("native_group_norm", "input:0 #N -> 0"),
    (
        "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention \
         _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention",
        "query:0 key:0 value:0 attn_mask~4 attn_bias~4 -> 0 0 =",
    ),
];

pub(super) fn axes(op: &Op) -> Option<Vec<Axis<'_>>> {
    let (_, rule) = TABLE.iter().find(|(names, _)| lists(names, &op.name))?;
    Some(rule.split('|').map(|axis| parse(op, axis)).collect())
}

fn parse<'a>(op: &'a Op, text: &'static str) -> Axis<'a> {
    let number = |digits: &str| digits.parse().expect("a dimension in the table is a number");
    let (uses, fates) = text.split_once("->").expect("an axis in the table has an arrow");
    let axis = uses.split_whitespace().fold(Axis::of(op), |axis, word| {
        if let Some((name, dim)) = word.split_once(':') {
            axis.through(name, number(dim))
        } else if let Some((name, back)) = word.split_once('~') {
            axis.broadcast(name, number(back))
        } else {
            let name = word.strip_prefix('#').expect("a word in the table has a mark");
            axis.sized_by(name, None)
        }
    });
    let fate = |word: &str| match (word, word.strip_prefix('-')) {
        ("+", _) => Fate::Folded(Fold::Sum),
        ("=", _) => Fate::Kept,
        (_, Some(back)) => Fate::Rows(op.ndim("self").saturating_sub(number(back))),
        (dim, None) => Fate::Rows(number(dim)),
    };
    axis.gives(&fates.split_whitespace().map(fate).collect::<Vec<_>>())
}
