"""Batch norm's arithmetic on one worker's rows, around its exchanges: in Rust on the host, by
torch's fused kernels on CUDA, and by common operations anywhere else."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from abreast._engine import peers
from abreast._engine.tensor.layout import Ints, Layout, laid_out, strides_in_order
from abreast._native import norm
from abreast._values.tensors import span

# Up to this many values, torch's threads gain less than its dozen operations cost.
_ONE_THREAD_VALUES = 1 << 17
_PRECISIONS = (torch.float32, torch.float64)
_MOMENTS, _SUMS = "batch norm's statistics", "batch norm's gradient sums"

Grads = tuple[Tensor | None, Tensor | None, Tensor | None]
"""Of the input, the weight and the bias."""


class Statistics:
    """One layer, on the input of one signature."""

    def __init__(self, x: Tensor, layout: Layout, counts: Ints, order: Sequence[int]) -> None:
        self.counts, self.total = counts, sum(counts)
        """How many values each worker has for one channel."""
        self.is_spare, self.channels, self.device = layout.is_spare, x.size(1), x.device
        self.wide = torch.promote_types(x.dtype, torch.float32)
        size = list(x.shape)
        size[layout.dim] = layout.local_size
        self.geometry = size, strides_in_order(size, order)

    def _constant(self, values: Any, dtype: torch.dtype) -> Tensor:
        """To be kept, because making it on a GPU waits for the device."""
        with torch.inference_mode(False):
            return torch.tensor(values, dtype=dtype, device=self.device)

    @cached_property
    def _fractions(self) -> Tensor:
        return self._constant([[count / self.total] for count in self.counts], self.wide)

    def _summed(self, sums: Tensor) -> Tensor:
        peers.sum(sums.zero_() if self.is_spare else sums, _SUMS)
        return sums

    def forward(
        self,
        x: Tensor,
        weight: Any,
        bias: Any,
        running_mean: Any,
        running_var: Any,
        momentum: float,
        eps: float,
    ) -> tuple[Tensor, Any]:
        """The output, and what backward needs besides the input and the weight."""
        # Given running statistics in float32, the kernel returns float32 for half-precision input.
        scratch = x.new_zeros((2, self.channels), dtype=self.wide)
        local = torch.stack(torch.batch_norm_update_stats(x, scratch[0], scratch[1], 0.0))
        means, variances = peers.stack(local, _MOMENTS).unbind(1)
        mean = (self._fractions * means).sum(0)  # A matrix product might be rounded to TF32.
        deviations = means - mean
        var = (self._fractions * variances.addcmul(deviations, deviations)).sum(0)
        if running_mean is not None and running_var is not None:
            unbiased = self.total / (self.total - 1)
            running_mean.data.mul_(1 - momentum).add_(mean, alpha=momentum)
            running_var.data.mul_(1 - momentum).add_(var, alpha=momentum * unbiased)
        weight, bias = (None if t is None else t.to(self.wide) for t in (weight, bias))
        out = torch.native_batch_norm(x, weight, bias, mean, var, False, 0.0, eps)[0]
        return out, (mean, (var + eps).rsqrt_())

    def backward(
        self, grad: Tensor, x: Tensor, weight: Any, saved: Any, wanted: Sequence[bool]
    ) -> Grads:
        mean, invstd = saved
        scale = torch.ones_like(mean) if weight is None else weight.to(self.wide)
        _, *local = torch.ops.aten.native_batch_norm_backward.default(
            grad, x, scale, None, None, mean, invstd, True, 0.0, [False, True, True]
        )
        sums, of_x = self._summed(torch.stack(local)), None
        if wanted[0]:
            gain = scale * invstd
            slope, shift = sums * (gain / -self.total)
            # In evaluation mode the kernel is a per-channel affine map, made in one pass over `x`.
            unit = torch.ones_like(mean)
            of_x = torch.native_batch_norm(x, slope * invstd, shift, mean, unit, False, 0.0, 0.0)[0]
            of_x.addcmul_(grad, gain.view(-1, *[1] * (x.ndim - 2)))
        return of_x, sums[0] if wanted[1] else None, sums[1] if wanted[2] else None


class _Fused(Statistics):
    """The kernels of `SyncBatchNorm`. Each worker's count is known, so nothing waits to read it."""

    @cached_property
    def _counts(self) -> tuple[Tensor, Tensor]:
        present = [count for count in self.counts if count]
        return self._constant(present, self.wide), self._constant([self.total], torch.int32)

    def forward(
        self,
        x: Tensor,
        weight: Any,
        bias: Any,
        running_mean: Any,
        running_var: Any,
        momentum: float,
        eps: float,
    ) -> tuple[Tensor, Any]:
        x = laid_out(x, *self.geometry)
        mine = torch.cat(torch.batch_norm_stats(x, eps))
        sizes = [len(mine) if count else 0 for count in self.counts]
        everyones = mine.new_empty((sum(sizes) // len(mine), 2, self.channels))
        peers.gather(mine[:0] if self.is_spare else mine, everyones, 1, sizes, _MOMENTS)
        # The kernel takes its types from the running statistics or, with none, from its input.
        like = x if running_mean is not None else mine
        means, invstds = everyones.unbind(1)
        mean, invstd = torch.batch_norm_gather_stats_with_counts(
            like, means, invstds, running_mean, running_var, momentum, eps, self._counts[0]
        )
        return torch.batch_norm_elemt(x, weight, bias, mean, invstd, eps), (mean, invstd)

    def backward(
        self, grad: Tensor, x: Tensor, weight: Any, saved: Any, wanted: Sequence[bool]
    ) -> Grads:
        x, grad = laid_out(x, *self.geometry), laid_out(grad, *self.geometry)
        given = grad, x, saved[0], saved[1], weight
        local = torch.batch_norm_backward_reduce(*given, True, False, False)
        of_bias, centred = self._summed(torch.stack(local[:2]))
        of_x = None
        if wanted[0]:
            of_x = torch.batch_norm_backward_elemt(*given, of_bias, centred, self._counts[1])
        return of_x, centred * saved[1] if wanted[1] else None, of_bias if wanted[2] else None


class _InRust(Statistics):
    """Two calls each way where torch's operations take a dozen, but only one thread."""

    def __init__(self, x: Tensor, layout: Layout, counts: Ints, order: Sequence[int]) -> None:
        super().__init__(x, layout, counts, order)
        plane = math.prod(self.geometry[0][2:]) if order[1] == 1 else 1
        self.layer = norm.Layer(self.channels, plane, counts, x.dtype is torch.float64)

    def forward(
        self,
        x: Tensor,
        weight: Any,
        bias: Any,
        running_mean: Any,
        running_var: Any,
        momentum: float,
        eps: float,
    ) -> tuple[Tensor, Any]:
        x, saved = laid_out(x, *self.geometry), x.new_empty((2, self.channels))
        rows, into = span(x), span(saved)
        self.layer.moments(rows, into)
        moments, out = peers.stack(saved, _MOMENTS), x.new_empty_strided(*self.geometry)
        affine, running = (span(weight), span(bias)), (span(running_mean), span(running_var))
        results = span(out), *_halves(into)
        self.layer.normalise(rows, span(moments), affine, running, momentum, eps, results)
        return out, saved

    def backward(
        self, grad: Tensor, x: Tensor, weight: Any, saved: Any, wanted: Sequence[bool]
    ) -> Grads:
        x, grad = laid_out(x, *self.geometry), laid_out(grad, *self.geometry)
        sums, given = torch.empty_like(saved), (span(x), span(grad), _halves(span(saved)))
        self.layer.gradient_sums(*given, span(sums))
        self._summed(sums)
        grads = (
            x.new_empty_strided(*self.geometry) if wanted[0] else None,
            x.new_empty(self.channels) if wanted[1] else None,
            x.new_empty(self.channels) if wanted[2] else None,
        )
        self.layer.gradients(*given, span(weight), span(sums), [*map(span, grads)])
        return grads


def _halves(memory: tuple[int, int]) -> tuple[tuple[int, int], tuple[int, int]]:
    address, half = memory[0], memory[1] // 2
    return (address, half), (address + half, half)


def statistics_for(
    x: Tensor, per_channel: Sequence[Any], layout: Layout, counts: Ints, order: Sequence[int]
) -> Statistics:
    """All workers choose alike if they have as many threads."""
    vectors = [vector for vector in per_channel if vector is not None]
    wide = torch.promote_types(x.dtype, torch.float32)
    is_usual = all((v.dtype, v.device) == (wide, x.device) and v.is_contiguous() for v in vectors)
    is_small = max(counts) * x.size(1) <= _ONE_THREAD_VALUES or torch.get_num_threads() == 1
    kind = Statistics
    if is_usual and x.is_cuda:
        kind = _Fused
    elif is_usual and x.is_cpu and x.dtype in _PRECISIONS and is_small:
        kind = _InRust
    return kind(x, layout, counts, order)
