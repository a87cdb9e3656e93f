"""How a graph computes on rows what spans the batch: batch norm, variances, losses, attention."""

import math
import operator
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import fx

from abreast._engine.compiled import collectives
from abreast._engine.compiled.axes import Cut, size_of, sizes_of
from abreast._engine.compiled.building import Builder, Proxy, Value, aten, wide
from abreast._engine.ops.kernels.losses import MEAN, NONE
from abreast._engine.world import world
from abreast._values.arguments import Kwargs

Results = list[tuple[Proxy, Cut | None]] | None
"""Each with the rows that it has. None if the kernel is not for this call."""

Kernel = Callable[[Builder, Any, Kwargs], Results]
"""Is given the operation, and its arguments by name with a `Value` for each tensor."""


def _whole(build: Builder, value: Any, user: str) -> Proxy:
    return build.whole(value, user) if isinstance(value, Value) else value


def _moments(build: Builder, x: Value, dims: list[int]) -> tuple[Proxy, Proxy, Proxy, Proxy]:
    """The rows in at least float32, the mean and the variance with all dimensions, the count."""
    assert x.cut
    rows = build.rows(x, x.cut, "").to(wide(x.like.dtype))
    found = build.call(collectives.moments, rows, dims, len(world.speeds))
    return rows, found[0], found[1], build.number(math.prod(size_of(x.like.size(d)) for d in dims))


def _batch_norm(build: Builder, op: Any, given: Kwargs) -> Results:
    x, running = given["input"], [given.get(name) for name in ("running_mean", "running_var")]
    if (cut := x.cut) is None:
        return None
    if cut.dim == 1:  # Instance norm folds the batch into the channels.
        if any(running):
            return None
        channels = cut.along(0)
        vectors = {k: build.rows(v, channels, "") for k, v in given.items() if k in _AFFINE and v}
        found = build.call(op, *(given | vectors | {"input": build.rows(x, cut, "")}).values())
        return [(found[0], cut), (found[1], channels), (found[2], channels)]

    vectors = {name: _whole(build, v, "batch_norm") for name, v in given.items() if v is not x}
    is_local = world.local_batch_norm and (
        x.like.ndim > 2 or min(cut.axis.fixed or [1]) * cut.unit > 1
    )
    if is_local or not given.get("training"):
        found = build.call(op, build.rows(x, cut, ""), *vectors.values())
        found.node.meta["diverges"] = [vectors[name].node for name in _RUNNING if given.get(name)]
        found.node.meta["diverges"] *= bool(given.get("training"))
        return [(found[0], cut), (found[1], None), (found[2], None)]

    rows, mean, var, count = _moments(build, x, [0, *range(2, x.like.ndim)])
    gain = invstd = (var + vectors["eps"]).rsqrt()
    if given["weight"]:
        gain = invstd * vectors["weight"].view_as(mean)
    out = (rows - mean) * gain
    if given["bias"]:
        out = out + vectors["bias"].view_as(mean)
    with build.gradients(False):
        for name, now in zip(_RUNNING, (mean, var * count / (count - 1)), strict=True):
            if given.get(name):
                before, momentum = vectors[name], vectors["momentum"]
                before.copy_(before * (1 - momentum) + now.flatten() * momentum)
    return [(out.to(x.like.dtype), cut), (mean.flatten(), None), (invstd.flatten(), None)]


_AFFINE, _RUNNING = ("weight", "bias"), ("running_mean", "running_var")


def _spread(build: Builder, op: Any, given: Kwargs) -> Results:
    """`var` and `std`, with or without the mean."""
    x, name = given["self"], op.overloadpacket.__name__
    dims = sorted(dim % x.like.ndim for dim in given.get("dim") or range(x.like.ndim))
    if not (x.cut and x.cut.dim in dims and "correction" in given and x.like.is_floating_point()):
        return None
    _, mean, var, count = _moments(build, x, dims)
    var = var * count / (count - (1 if given["correction"] is None else given["correction"]))
    if name.startswith("std"):  # Its derivative at zero is zero.
        var = torch.where(var == 0, 0, torch.where(var == 0, 1, var).sqrt())
    results = [var, mean] if name.endswith("_mean") else [var]
    return [((r if given["keepdim"] else r.squeeze(dims)).to(x.like.dtype), None) for r in results]


def _classification(build: Builder, op: Any, given: Kwargs) -> Results:
    """Its mean divides by the total weight of all targets."""
    scores, target, ignored = given["self"], given["target"], given["ignore_index"]
    if not scores.cut or scores.cut.dim == 1 or scores.like.ndim == 1 or given["reduction"] == NONE:
        return None
    labels = build.rows(target, scores.cut.along(max(scores.cut.dim - 1, 0)), "nll_loss")
    weight, dtype = _whole(build, given["weight"], "nll_loss"), scores.like.dtype
    losses = build.call(op, build.rows(scores, scores.cut, ""), labels, weight, NONE, ignored)[0]
    weights = counted = labels != ignored
    if given["weight"]:
        weights = weight[(labels * counted).long()] * counted
    own = torch.stack([part.sum(dtype=wide(dtype)) for part in (losses, weights)])
    sums = build.total(own, "the loss and its weight over the batch")
    loss = sums[0] / sums[1].detach() if given["reduction"] == MEAN else sums[0]
    return [(loss.to(dtype, copy=True), None), (sums[1].detach().to(dtype), None)]


def flex_attention(build: Builder, op: Any, args: list[Any]) -> Results:
    """Its functions are given a row's number in the whole batch, and so may look it up anywhere."""
    *operands, score, masks, scale, options, for_score, for_mask = args
    cut = next((value.cut for value in operands if value.cut and value.cut.dim == 0), None)
    parts = [value for value in (*operands, *masks) if isinstance(value, Value)]
    if cut is None or any(sizes_of(v.like.shape)[0] not in (1, cut.size) for v in parts):
        return None

    def local(value: Any) -> Any:
        has_rows = isinstance(value, Value) and size_of(value.like.size(0)) != 1
        return build.rows(value, cut, op.name()) if has_rows else _whole(build, value, op.name())

    def renumbered(function: fx.GraphModule, row: int, buffers: Any) -> tuple[Proxy, Any]:
        buffers = tuple(_whole(build, value, op.name()) for value in buffers)
        function = deepcopy(function)
        inputs = function.graph.find_nodes(op="placeholder")
        if users := list(inputs[row].users):
            with function.graph.inserting_after(inputs[-1]):
                positions = function.graph.placeholder("positions")
            with function.graph.inserting_after(positions):
                wide = function.graph.call_function(aten.index.Tensor, (positions, [inputs[row]]))
            # Inductor's CPU kernel can't be given a tensor that the outer graph has converted.
            with function.graph.inserting_after(wide):
                convert = torch.ops.prims.convert_element_type.default
                number = function.graph.call_function(convert, (wide, torch.int32))
            for user in users:
                user.replace_input_with(inputs[row], number)
            function.recompile()
            buffers += (build.positions(cut, parts[0].like.device),)
        return build.module(function), buffers

    (score, for_score), (mask, for_mask) = (
        renumbered(score, 1, for_score),
        renumbered(masks[-1], 0, for_mask),
    )
    masks = *map(local, masks[:-1]), mask
    found = build.call(op, *map(local, operands), score, masks, scale, options, for_score, for_mask)
    return [(build.call(operator.getitem, found, index), cut) for index in range(3)]


_BATCH_NORMS = "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training"
KERNELS: dict[str, Kernel] = {
    **dict.fromkeys(_BATCH_NORMS.split(), _batch_norm),
    **dict.fromkeys(["var", "std", "var_mean", "std_mean"], _spread),
    **dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward"], _classification),
}
