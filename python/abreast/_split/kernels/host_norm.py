"""Batch norm's arithmetic in Rust, for gapless float32 and float64 tensors on the host.

It takes two calls each way where torch's operations take a dozen, but it has only one thread.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from abreast._native import norm
from abreast._split import chunks
from abreast._split.kernels.part import Part
from abreast._split.layout import Ints, contiguous_strides, laid_out
from abreast._tensors import is_readable, span

# Up to this many values, torch's threads gain less than its dozen operations cost.
_ONE_THREAD_VALUES = 1 << 17
_PLAIN = (Tensor, torch.nn.Parameter)


class HostNorm:
    """One layer, on the input of one signature."""

    def __init__(self, layer: norm.Layer, channels: int, size: Ints, stride: Ints) -> None:
        self.layer, self.channels = layer, channels
        self.geometry = size, stride
        """Of this worker's rows, as Rust reads and writes them."""

    def forward(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        momentum: float,
        eps: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        x, local = self._in_order(x), x.new_empty((2, self.channels))
        self.layer.moments(span(x), span(local))
        moments = chunks.stack_over_batch(local, "batch norm's statistics")
        out = x.new_empty_strided(*self.geometry)
        mean, invstd = x.new_empty(self.channels), x.new_empty(self.channels)
        affine, running = (span(weight), span(bias)), (span(running_mean), span(running_var))
        into = span(out), span(mean), span(invstd)
        self.layer.normalise(span(x), span(moments), affine, running, momentum, eps, into)
        return out, mean, invstd

    def backward(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor | None,
        mean: Tensor,
        invstd: Tensor,
        wanted: list[bool],
        has_rows: bool,
    ) -> tuple[Tensor | None, ...]:
        x, grad, sums = self._in_order(x), self._in_order(grad), x.new_empty((2, self.channels))
        given = span(x), span(grad), (span(mean), span(invstd))
        if has_rows:
            self.layer.gradient_sums(*given, span(sums))
        else:
            sums.zero_()
        chunks.sum_over_batch(sums, "batch norm's gradient sums")
        grads = (
            x.new_empty_strided(*self.geometry) if wanted[0] else None,
            x.new_empty(self.channels) if wanted[1] else None,
            x.new_empty(self.channels) if wanted[2] else None,
        )
        self.layer.gradients(*given, span(weight), span(sums), [*map(span, grads)])
        return grads

    def _in_order(self, rows: Tensor) -> Tensor:
        return laid_out(rows.resolve_neg(), *self.geometry)


def fitting(part: Part, x: Tensor, whole: Ints, *vectors: Tensor | None) -> HostNorm | None:
    """The layer, if Rust can run it. `whole` has the strides of all of `x`."""
    dtype = x.dtype
    if not x.is_cpu or not (dtype is torch.float32 or dtype is torch.float64):
        return None
    if torch.get_num_threads() > 1 and math.prod(part.size) > _ONE_THREAD_VALUES * len(
        part.cut.counts
    ):
        return None
    found = _layer(part, x.shape, whole, dtype is torch.float64)
    for vector in vectors:
        if vector is not None and not (
            found
            and type(vector) in _PLAIN
            and vector.dtype is dtype
            and vector.numel() == found.channels
            and is_readable(vector)
        ):
            return None
    return found


@lru_cache(maxsize=1 << 10)
def _layer(part: Part, size: Ints, whole: Ints, is_double: bool) -> HostNorm | None:
    channels, plane = size[1], math.prod(size[2:])
    if _is_alike(part.size, whole, contiguous_strides(part.size)):
        stride = contiguous_strides(size)
    elif len(size) > 3 and _is_alike(part.size, whole, _channels_last(part.size)):
        stride, plane = _channels_last(size), 1
    else:
        return None
    layer = norm.Layer(channels, plane, part.values_per_channel, is_double)
    return HostNorm(layer, channels, tuple(size), stride) if all(size) else None


def _is_alike(size: Ints, strides: Ints, others: Ints) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(size, strides, others, strict=True))


def _channels_last(size: Ints) -> Ints:
    first, *middle, last = contiguous_strides((size[0], *size[2:], size[1]))
    return first, last, *middle
