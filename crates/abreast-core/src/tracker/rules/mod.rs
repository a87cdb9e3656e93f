//! What is known of each operation: the axes along which it treats positions alone.
//!
//! A missing rule costs speed; a wrong one would cost correctness. The Python tests therefore run
//! the rules against torch's own sample inputs, cut along every dimension, forward and backward.

mod fixed;
mod indexing;
mod layers;
mod shapes;

use super::axis::Axis;
use super::op::{Held, Op, Value};

pub(super) struct Rule<'a> {
    pub axes: Vec<Axis<'a>>,
    /// Whether the work is worth an exchange; the first axis is then the batch's.
    pub is_heavy: bool,
    pub can_raise: bool,
}

type Axes = for<'a> fn(&'a Op) -> Vec<Axis<'a>>;

/// Families of operations, each a list of names with the function that finds their axes.
const FAMILIES: &[(&str, Axes)] = &[
    (
        "_to_copy copy_ copy clone fill_ fill zero_ masked_fill_ masked_fill where floor_divide \
         empty_like zeros_like ones_like full_like complex polar _conj_physical \
         gelu gelu_ gelu_backward elu elu_ elu_backward celu celu_ silu silu_ silu_backward \
         mish mish_ mish_backward hardtanh hardtanh_ hardtanh_backward hardswish hardswish_ \
         hardswish_backward hardsigmoid hardsigmoid_ hardsigmoid_backward leaky_relu leaky_relu_ \
         leaky_relu_backward softplus softplus_backward softshrink softshrink_backward hardshrink \
         hardshrink_backward threshold threshold_ threshold_backward log_sigmoid_forward \
         log_sigmoid_backward _prelu_kernel _prelu_kernel_backward native_dropout_backward \
         eq_ ne_ lt_ le_ gt_ ge_ abs_",
        shapes::pointwise,
    ),
    (
        "bernoulli_ uniform_ normal_ exponential_ random_ cauchy_ log_normal_ geometric_ \
         rand_like randn_like randint_like native_dropout",
        shapes::draw,
    ),
    ("new_empty new_zeros new_ones new_full", shapes::fresh),
    (
        "sum nansum mean amax amin max min any all argmax argmin aminmax prod var std var_mean \
         std_mean logsumexp linalg_vector_norm norm median nanmedian kthvalue mode count_nonzero \
         _is_all_true _is_any_true",
        shapes::reduction,
    ),
    (
        "_softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data \
         cumsum cumsum_ cumprod cummax cummin logcumsumexp sort topk glu glu_backward flip roll \
         gather scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_ \
         slice_scatter _fft_r2c _fft_c2r _fft_c2c",
        shapes::along_dim,
    ),
    ("slice_backward select_backward unfold_backward", shapes::view_backward),
    ("cat stack", shapes::concatenation),
    ("repeat", shapes::repeat),
    ("constant_pad_nd", shapes::pad),
    ("tril tril_ triu triu_", shapes::matrices),
    ("embedding bucketize", indexing::lookup),
    ("embedding_dense_backward", indexing::embedding_backward),
    (
        "index_select index_add index_add_ index_copy index_copy_ index_fill index_fill_",
        indexing::one_index,
    ),
    ("index", indexing::index),
    ("index_put index_put_ _index_put_impl_", indexing::index_put),
    (
        "native_batch_norm cudnn_batch_norm miopen_batch_norm native_batch_norm_backward \
         cudnn_batch_norm_backward miopen_batch_norm_backward",
        layers::batch_norm,
    ),
    (
        "native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward",
        layers::layer_norm,
    ),
    (
        "mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss \
         huber_loss_backward binary_cross_entropy binary_cross_entropy_backward \
         binary_cross_entropy_with_logits soft_margin_loss soft_margin_loss_backward",
        layers::pointwise_loss,
    ),
    (
        "multi_margin_loss multi_margin_loss_backward multilabel_margin_loss_forward \
         multilabel_margin_loss_backward",
        layers::margin_loss,
    ),
    ("nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward", layers::nll_loss),
    ("convolution convolution_backward", layers::convolution),
    ("_transformer_encoder_layer_fwd _native_multi_head_attention", layers::fused_attention),
];

/// Operations that check the values they are given, such as an index against its range.
const CAN_RAISE: &str = "embedding gather scatter scatter_ scatter_add scatter_add_ scatter_reduce \
    scatter_reduce_ index index_select index_put index_put_ nll_loss_forward nll_loss2d_forward \
    binary_cross_entropy max_unpool2d max_unpool3d _ctc_loss multi_margin_loss \
    multilabel_margin_loss_forward";

fn lists(names: &str, name: &str) -> bool {
    names.split_whitespace().any(|listed| listed == name)
}

pub(super) fn find(op: &Op) -> Option<Rule<'_>> {
    let name = op.name.as_str();
    let axes = match FAMILIES.iter().find(|(names, _)| lists(names, name)) {
        _ if op.is_pointwise => shapes::pointwise(op),
        Some((_, axes)) => axes(op),
        None => fixed::axes(op)?,
    };
    let divides_integers = lists("floor_divide remainder remainder_ fmod fmod_ div div_", name)
        && op.operands.len() > 1
        && (!name.starts_with("div") || *op.arg("rounding_mode") != Value::Absent);
    Some(Rule {
        axes,
        is_heavy: lists("convolution convolution_backward mm bmm baddbmm", name)
            || name.starts_with("_scaled_dot_product"),
        can_raise: lists(CAN_RAISE, name) || divides_integers,
    })
}

/// If `op` is linear in its summands, which of its operands are whole terms.
pub(super) fn linear(op: &Op) -> Option<Vec<bool>> {
    let name = op.name.as_str();
    let is_linear = match name {
        "add" | "add_" | "sub" | "sub_" | "copy_" => op.operands.len() == 2,
        "_to_copy" | "sum" | "mean" => op.int("dtype") != Some(0),
        _ => lists("clone neg cat stack slice_backward select_backward", name),
    };
    let is_term = |operand: &super::Operand| match operand.held {
        Held::Summand => Some(false),
        Held::Whole if !operand.is_written => Some(true),
        _ => None,
    };
    is_linear.then(|| op.operands.iter().map(is_term).collect())?
}

/// The name of every operation that has a rule of its own.
pub fn ruled_names() -> impl Iterator<Item = &'static str> {
    let families = FAMILIES.iter().map(|(names, _)| *names);
    families.chain(fixed::TABLE.iter().map(|(names, _)| *names)).flat_map(str::split_whitespace)
}
