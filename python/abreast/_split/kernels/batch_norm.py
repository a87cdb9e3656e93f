"""Batch norm with the statistics of the whole batch: one small exchange each way."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from abreast._report import note
from abreast._split import chunks, gradients, peers
from abreast._split.kernels import host_norm
from abreast._split.kernels.part import Part
from abreast._split.share import from_term
from abreast._split.state import state

aten = torch.ops.aten

_diverged: dict[int, Tensor] = {}
"""Running statistics that `--batch-norm local` has updated from this worker's rows alone."""


def _stays_local(part: Part) -> bool:
    return state.local_batch_norm and min(part.values_per_channel) > 1


def _forward(
    part: Part,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    if training and state.chunk:
        running_mean = running_var = None  # The first chunk has updated them.
    if not training or part.cut.dim == 1 or _stays_local(part):
        if training and running_mean is not None and running_var is not None:
            _diverged.update({t.data_ptr(): t for t in (running_mean, running_var)})
        return part.op.func(x, weight, bias, running_mean, running_var, training, momentum, eps)

    if part.cut.chunks > 1:
        note(
            "with `max_rows`, each batch norm needs all chunks' statistics, and so recomputes the "
            "layers before it: the result is the same, but a deep model is slow; "
            "`--batch-norm local` or activation checkpointing would be faster"
        )
    per_channel = weight, bias, running_mean, running_var
    if on_host := host_norm.fitting(part, x, *per_channel):
        return on_host.forward(x, *per_channel, momentum, eps)

    counts = part.values_per_channel
    total = sum(counts)
    wide = torch.promote_types(x.dtype, torch.float32)
    # Given running statistics in float32, the kernel returns float32 for half-precision input.
    scratch = x.new_zeros((2, x.size(1)), dtype=wide)
    local = torch.stack(torch.batch_norm_update_stats(x, scratch[0], scratch[1], 0.0))
    means, variances = chunks.stack_over_batch(local, "batch norm's statistics").unbind(1)
    shares = _fractions(counts, wide, x.device)
    mean = (shares * means).sum(0)  # A matrix product might be rounded to TF32.
    deviations = means - mean
    var = (shares * variances.addcmul(deviations, deviations)).sum(0)
    invstd = (var + eps).rsqrt_()

    if running_mean is not None and running_var is not None:
        running_mean.mul_(1 - momentum).add_(mean, alpha=momentum)
        running_var.mul_(1 - momentum).add_(var, alpha=momentum * total / (total - 1))
    if x.is_cuda:
        out = torch.batch_norm_elemt(x, weight, bias, mean, invstd, eps)
    else:
        weight, bias = (None if t is None else t.to(wide) for t in (weight, bias))
        out = torch.native_batch_norm(x, weight, bias, mean, var, False, 0.0, eps)[0]
    reserve = [x.new_empty(0, dtype=torch.uint8)] if part.op.name == "cudnn_batch_norm" else []
    return out, mean, invstd, *reserve


@lru_cache(maxsize=256)
def _fractions(counts: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    # Kept, because making it on a GPU waits for the device.
    with torch.inference_mode(False):
        return torch.tensor([[count / sum(counts)] for count in counts], dtype=dtype, device=device)


def _backward(part: Part, *args: Any) -> Any:
    given = part.op.named(args, {})
    if not given.get("train", True) or part.cut.dim == 1:
        return part.op.func(*args)
    if _stays_local(part):
        grad_x, *terms = part.op.func(*args)
        gradients.finish_later()
        return grad_x, *(None if term is None else from_term(term) for term in terms)

    # cuDNN and MIOpen have their own names for these; their `save_var` holds 1 / std too.
    x, weight, mean = given["input"], given["weight"], given["save_mean"]
    grad = given["grad_out" if "grad_out" in given else "grad_output"]
    invstd = given["save_invstd" if "save_invstd" in given else "save_var"]
    wanted = given.get("output_mask", [True] * 3)
    if grad.dtype is x.dtype and (on_host := host_norm.fitting(part, x, weight, mean, invstd)):
        return on_host.backward(grad, x, weight, mean, invstd, wanted, part.cut.local_size > 0)

    wide = torch.promote_types(x.dtype, torch.float32)
    mean, invstd = mean.to(wide), invstd.to(wide)
    scale = torch.ones_like(mean) if weight is None else weight.to(wide)
    _, *local = aten.native_batch_norm_backward.default(
        grad, x, scale, None, None, mean, invstd, True, 0.0, [False, True, True]
    )
    sums = torch.stack(local)
    if part.cut.local_size == 0:
        sums.zero_()
    chunks.sum_over_batch(sums, "batch norm's gradient sums")

    total = sum(part.values_per_channel)
    grad_x = _input_gradient(grad, x, scale, mean, invstd, sums, total) if wanted[0] else None
    dtype = x.dtype if weight is None else weight.dtype
    grad_weight, grad_bias = (
        sums[n].to(dtype, copy=True) if wanted[n + 1] else None for n in (0, 1)
    )
    return grad_x, grad_weight, grad_bias


def _input_gradient(
    grad: Tensor, x: Tensor, scale: Tensor, mean: Tensor, invstd: Tensor, sums: Tensor, total: int
) -> Tensor:
    """`sums` holds the whole batch's sums of `grad * normalised x` and of `grad`."""
    if x.is_cuda:
        count = torch.full((1,), total, dtype=torch.int32, device=x.device)
        if not (x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)):
            x = x.contiguous()
        return torch.batch_norm_backward_elemt(
            grad, x, mean, invstd, scale, sums[1], sums[0] / invstd, count
        )
    gain, per_channel = scale * invstd, (-1, *[1] * (x.dim() - 2))
    slope, shift = sums * (gain / -total)
    # In evaluation mode the kernel is a per-channel affine map, made in one pass over `x`.
    unit = torch.ones_like(mean)
    result = torch.native_batch_norm(x, slope * invstd, shift, mean, unit, False, 0.0, 0.0)[0]
    return result.addcmul_(grad, gain.view(per_channel))


def agree_on_running_statistics() -> None:
    """After local batch norm, gives every worker the lead's running statistics, as DDP does."""
    tensors = list(_diverged.values())
    _diverged.clear()
    if tensors:
        packed = torch.cat([tensor.to(tensors[0].device, torch.float64) for tensor in tensors])
        peers.broadcast(packed, "batch norm's running statistics")
        for tensor, value in zip(tensors, packed.split([len(t) for t in tensors]), strict=True):
            tensor.data.copy_(value)


KERNELS: dict[str, Callable[..., Any]] = {
    f"{library}_batch_norm{suffix}": kernel
    for library in ("native", "cudnn", "miopen")
    for suffix, kernel in (("", _forward), ("_backward", _backward))
}
