//! What is known of each operation: the axes along which it treats positions alone.
//!
//! Autograd differentiates a worker's rows by itself, so a rule must hold for the derivative too.
//!
//! A missing rule costs speed; a wrong one would cost correctness. The Python tests therefore run
//! the rules against torch's own sample inputs, cut along every dimension, forward and backward.

mod fixed;
mod indexing;
mod layers;
mod shapes;

use super::axis::Axis;
use super::op::{Op, Value};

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
         gelu gelu_ elu elu_ celu celu_ silu silu_ mish mish_ hardtanh hardtanh_ hardswish \
         hardswish_ hardsigmoid hardsigmoid_ leaky_relu leaky_relu_ softplus softshrink hardshrink \
         threshold threshold_ log_sigmoid_forward _prelu_kernel eq_ ne_ lt_ le_ gt_ ge_ abs_",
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
        "_softmax _safe_softmax _log_softmax \
         cumsum cumsum_ cumprod cummax cummin logcumsumexp sort topk glu flip roll \
         gather scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_ \
         slice_scatter _fft_r2c _fft_c2r _fft_c2c",
        shapes::along_dim,
    ),
    ("cat stack", shapes::concatenation),
    ("repeat", shapes::repeat),
    ("constant_pad_nd", shapes::pad),
    ("tril tril_ triu triu_", shapes::matrices),
    ("embedding bucketize", indexing::lookup),
    (
        "index_select index_add index_add_ index_copy index_copy_ index_fill index_fill_",
        indexing::one_index,
    ),
    ("index", indexing::index),
    ("index_put index_put_ _index_put_impl_", indexing::index_put),
    ("native_batch_norm cudnn_batch_norm miopen_batch_norm", layers::batch_norm),
    ("native_layer_norm _fused_rms_norm", layers::layer_norm),
    (
        "mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits \
         soft_margin_loss",
        layers::pointwise_loss,
    ),
    ("multi_margin_loss multilabel_margin_loss_forward", layers::margin_loss),
    ("nll_loss_forward nll_loss2d_forward", layers::nll_loss),
    ("convolution convolution_backward", layers::convolution),
    ("_transformer_encoder_layer_fwd _native_multi_head_attention", layers::fused_attention),
];

/// Operations that check the values they are given, such as an index against its range.
const CAN_RAISE: &str = "embedding gather scatter scatter_ scatter_add scatter_add_ scatter_reduce \
    scatter_reduce_ index index_select index_put index_put_ nll_loss_forward nll_loss2d_forward \
    binary_cross_entropy max_unpool2d max_unpool3d multi_margin_loss \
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

/// The name of every operation that has a rule of its own.
pub fn ruled_names() -> impl Iterator<Item = &'static str> {
    let families = FAMILIES.iter().map(|(names, _)| *names);
    families.chain(fixed::TABLE.iter().map(|(names, _)| *names)).flat_map(str::split_whitespace)
}
