//! Operations whose axes don't depend on their arguments, written as a table.
//!
//! A rule is a list of axes, separated by `|`. Left of `->`, `x:1` runs the axis through dimension
//! 1 of argument `x`; `x~4` through the fourth from its end, unless it broadcasts there; `#x`
//! says that `x` (or its first entry) states the axis's size. Right of it stands each output's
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
         max_pool2d_with_indices_backward max_pool3d_with_indices_backward avg_pool2d_backward \
         avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward \
         adaptive_max_pool2d_backward adaptive_max_pool3d_backward max_unpool2d max_unpool3d \
         reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d \
         replication_pad3d reflection_pad1d_backward reflection_pad2d_backward \
         reflection_pad3d_backward replication_pad1d_backward replication_pad2d_backward \
         replication_pad3d_backward upsample_nearest1d upsample_nearest2d upsample_nearest3d \
         _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d \
         upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d \
         _upsample_bilinear2d_aa _upsample_bicubic2d_aa channel_shuffle",
        "grad_output:0 self:0 indices:0 -> 0",
    ),
    (
        "upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward \
         _upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward \
         _upsample_nearest_exact3d_backward upsample_linear1d_backward \
         upsample_bilinear2d_backward upsample_bicubic2d_backward upsample_trilinear3d_backward \
         _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa_backward",
        "grad_output:0 #input_size -> 0",
    ),
    ("pixel_shuffle pixel_unshuffle", "self~4 -> -4"),
    ("im2col", "self~4 -> 0"),
    ("col2im", "self~3 -> 0"),
    (
        "grid_sampler_2d grid_sampler_3d grid_sampler_2d_backward grid_sampler_3d_backward",
        "grad_output:0 input:0 grid:0 -> 0",
    ),
    ("cudnn_grid_sampler cudnn_grid_sampler_backward", "self:0 grid:0 grad_output:0 -> 0"),
    ("native_group_norm", "input:0 #N -> 0"),
    ("native_group_norm_backward", "grad_out:0 input:0 mean:0 rstd:0 #N -> 0 +"),
    (
        "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention \
         _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention",
        "query:0 key:0 value:0 attn_mask~4 attn_bias~4 -> 0 0 =",
    ),
    (
        "_scaled_dot_product_flash_attention_for_cpu_backward \
         _scaled_dot_product_flash_attention_backward _scaled_dot_product_cudnn_attention_backward",
        "grad_out:0 query:0 key:0 value:0 out:0 logsumexp:0 attn_mask~4 attn_bias~4 -> 0",
    ),
    (
        "_scaled_dot_product_efficient_attention_backward",
        "grad_out_:0 query:0 key:0 value:0 attn_bias:0 out:0 logsumexp:0 -> 0",
    ),
    ("_ctc_loss", "log_probs:1 -> 0"),
    ("_ctc_loss_backward", "grad:0 log_probs:1 neg_log_likelihood:0 log_alpha:0 -> 1"),
    ("_thnn_fused_lstm_cell", "input_gates:0 hidden_gates:0 cx:0 -> 0"),
    ("_thnn_fused_lstm_cell_backward_impl", "grad_hy:0 grad_cy:0 cx:0 cy:0 workspace:0 -> 0 0 +"),
    ("_thnn_fused_gru_cell", "input_gates:0 hidden_gates:0 hx:0 -> 0"),
    ("_thnn_fused_gru_cell_backward", "grad_hy:0 workspace:0 -> 0 0 0 +"),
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
            axis.sized_by(name, op.int(name).is_none().then_some(0))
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
