"""Batch norm with the statistics of the whole batch: one small exchange each way."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast._compat.autograd import OwnFunction, is_batched
from abreast._compat.tensors import takes_cudnn_batch_norm
from abreast._engine import peers
from abreast._engine.grads import crossings
from abreast._engine.ops.kernels.statistics import Statistics, statistics_for
from abreast._engine.ops.recipes import Recipe, planned
from abreast._engine.ops.request import Request, Way
from abreast._engine.tensor.layout import Layout, order_of
from abreast._engine.tensor.share import is_cut
from abreast._engine.world import Call, world
from abreast._runtime.report import note
from abreast._values.arguments import Args, Kwargs

_ARGUMENTS = 9


def _batch_norm(request: Request) -> Way | None:
    layout = request.layouts[0]
    if len(request.args) < _ARGUMENTS or layout is None or layout.dim == 1:
        return None
    x, *per_channel, training = request.args[:6]
    if any(t is not None and t.shape != x.shape[1:2] for t in per_channel):
        return None
    cuts = [layout, *[None] * (len(request.tensors) - 1)]
    if not training:
        return planned(request, Recipe(cuts, [layout], rows_lead=True))
    per_row = math.prod(x.shape) // x.size(1) // sum(layout.counts)
    counts = tuple(count * per_row for count in layout.counts)
    order = wanted = _order_of_result(x)
    plain = x._rows if is_cut(x) else x._plain
    if x.is_cuda and not takes_cudnn_batch_norm(plain, *per_channel):
        wanted = order_of(x.shape, x.stride())  # CUDA's own kernel keeps any order.
    if world.local_batch_norm and min(counts) > 1:
        call = partial(_locally, request.func)
        return planned(request, Recipe(cuts, [layout], call, orders=[wanted]))
    if layout.chunks > 1:
        return _in_parts
    call = partial(_exactly, statistics_for(x, per_channel, layout, counts, order), layout)
    return planned(request, Recipe(cuts, [layout], call, orders=[wanted], untouched=range(1, 5)))


def _order_of_result(x: Tensor) -> list[int]:
    """Torch gives channels-last for an input whose strides are like that, and else contiguous."""
    order, last = order_of(x.shape, x.stride()), [0, *range(2, x.ndim), 1]
    stored = [dim for dim in order if x.size(dim) > 1]
    is_last = x.ndim > 3 and not x.is_contiguous() and stored == [d for d in last if d in stored]
    return last if is_last else list(range(x.ndim))


def _locally(func: Any, x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, *more: Any) -> Any:
    if world.is_recomputing:
        mean = var = None  # The first chunk has updated them.
    elif world.call and mean is not None and var is not None:
        world.call.diverged.update({t.data_ptr(): t for t in (mean, var)})
    return func(x, weight, bias, mean, var, *more)


def agree_on_running_statistics(call: Call) -> None:
    """After local batch norm, gives every worker the lead's running statistics, as DDP does."""
    if tensors := list(call.diverged.values()):
        packed = torch.cat([tensor.to(tensors[0].device, torch.float64) for tensor in tensors])
        peers.broadcast(packed, "batch norm's running statistics")
        for tensor, value in zip(tensors, packed.split([len(t) for t in tensors]), strict=True):
            tensor.data.copy_(value)


def _exactly(
    statistics: Statistics,
    layout: Layout,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    _training: bool,
    momentum: float,
    eps: float,
    _cudnn: bool,
) -> Tensor:
    settings = statistics, layout, running_mean, running_var, momentum, eps
    return _BatchNorm.apply(x, weight, bias, settings)


class _BatchNorm(OwnFunction):
    """Takes rows, and whole weights: the sums that its input's gradient needs are theirs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, settings: Any) -> Tensor:
        statistics, ctx.layout, running_mean, running_var, momentum, eps = settings
        out, ctx.saved = statistics.forward(
            x, weight, bias, running_mean, running_var, momentum, eps
        )
        ctx.statistics, ctx.eps = statistics, eps
        ctx.save_for_backward(x, weight)
        if not ctx.needs_input_grad[0]:
            crossings.enter(ctx)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        if not wanted[0]:
            crossings.leave(ctx)
        if torch.is_grad_enabled() or is_batched(grad):
            grads = _differentiably(grad, x, weight, ctx.eps, ctx.layout)
            return *(
                g if is_wanted else None for g, is_wanted in zip(grads, wanted, strict=False)
            ), None
        return *ctx.statistics.backward(grad, x, weight, ctx.saved, wanted), None


def _differentiably(
    grad: Tensor, x: Tensor, weight: Tensor | None, eps: float, layout: Layout
) -> tuple[Tensor, Tensor, Tensor]:
    dims, per_channel = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
    count = x.numel() // x.size(1) // layout.local_size * layout.whole_size

    def total(rows: Tensor) -> Tensor:
        return crossings.total(rows.sum(dims), "batch norm's sums", layout.is_spare)

    def spread(whole: Tensor) -> Tensor:
        return crossings.used(whole, layout.is_spare).view(per_channel)

    centred = x - spread(total(x) / count)
    invstd = (total(centred.square()) / count + eps).rsqrt()
    normalised = centred * spread(invstd)
    of_weight, of_bias = total(grad * normalised), total(grad)
    of_x = grad - spread(of_bias / count) - normalised * spread(of_weight / count)
    return of_x * spread(invstd if weight is None else invstd * weight), of_weight, of_bias


def _in_parts(func: Any, args: Args, kwargs: Kwargs) -> Tensor:
    note(
        "with `max_rows`, each batch norm needs all chunks' statistics, and so recomputes the "
        "layers before it: the result is the same, but a deep model is slow; "
        "`--batch-norm local` or activation checkpointing would be faster"
    )
    x, weight, bias, running_mean, running_var, _, momentum, eps, _ = args
    dims, per_channel = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
    order, count = _order_of_result(x), x.numel() // x.size(1)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = wide.mean(dims)
    centred = wide - mean.view(per_channel)
    var = centred.square().mean(dims)
    if running_mean is not None and running_var is not None:
        running_mean.data.mul_(1 - momentum).add_(mean.detach(), alpha=momentum)
        running_var.data.mul_(1 - momentum).add_(var.detach(), alpha=momentum * count / (count - 1))
    gain = (var + eps).rsqrt() if weight is None else (var + eps).rsqrt() * weight
    out = centred * gain.view(per_channel)
    out = (out if bias is None else out + bias.view(per_channel)).to(x.dtype)
    back = [order.index(dim) for dim in range(x.ndim)]
    return out.permute(order).contiguous().permute(back)


def _instance_norm(request: Request) -> Way | None:
    """Torch folds the batch into the channels, and repeats the weights for it."""
    layout = request.layouts[0]
    if len(request.args) < _ARGUMENTS or layout is None or layout.dim != 0:
        return None
    if any(running is not None for running in request.args[3:5]):
        return None  # They are averaged over the batch.
    cuts = [layout, *[None] * (len(request.tensors) - 1)]
    return planned(request, Recipe(cuts, [layout]))


KERNELS: dict[str, Callable[[Request], Way | None]] = {
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
}
