"""The tracker's rules agree with torch."""

import re
from pathlib import Path

import launch
import pytest

SAMPLES = Path(__file__).with_name("torch_samples.py")
# At least one operation from each family of rules, and from views.
SOME = """add div where masked_fill sum mean amax max var_mean argmax any softmax cumsum topk flip
    roll gather scatter_add scatter_reduce cat stack repeat constant_pad_nd tril index_select
    index_add index_fill __getitem__ index_put view reshape squeeze expand unfold diagonal narrow
    split select view_as_complex matmul addmm baddbmm einsum new_zeros bucketize normal randn_like
    nn.functional.embedding nn.functional.conv2d nn.functional.conv_transpose1d
    nn.functional.batch_norm nn.functional.instance_norm nn.functional.layer_norm
    nn.functional.group_norm nn.functional.cross_entropy nn.functional.nll_loss
    nn.functional.mse_loss nn.functional.binary_cross_entropy_with_logits nn.functional.dropout
    nn.functional.interpolate nn.functional.adaptive_avg_pool2d nn.functional.pad
    nn.functional.pixel_shuffle nn.functional.unfold nn.functional.grid_sample nn.functional.glu
    nn.functional.prelu sgn tensor_split nn.functional.alpha_dropout nn.functional.embedding_bag
    nn.functional.scaled_dot_product_attention"""


def check(*arguments, **options):
    output = launch.on_workers(3, SAMPLES, *arguments, **options).stdout
    tried, split = map(int, re.search(r"(\d+) tried, (\d+) stayed split, 0 op", output).groups())
    assert split > tried / 3


def test_rules_hold_on_torchs_own_samples():
    check(12, *SOME.split())


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_every_operation_in_torchs_catalogue_gives_the_plain_result():
    check(40, timeout=3500)


def test_every_rule_names_an_operation_that_exists():
    import torch
    from abreast._native import tracker

    assert [name for name in tracker.ruled_names() if not hasattr(torch.ops.aten, name)] == []
