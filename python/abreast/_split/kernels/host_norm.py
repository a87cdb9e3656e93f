"""Batch norm's arithmetic in Rust, for gapless float32 and float64 tensors on the host.

It takes two calls each way where torch's operations take a dozen, but it has only one thread.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from abreast._native import norm
from abreast._split import chunks
from abreast._split.kernels.part import Part
from abreast._split.layout import Ints, contiguous_strides, laid_out
from abreast._tensors import span

# Up to this many values, torch's threads gain less than its dozen operations cost.
_ONE_THREAD_VALUES = 1 << 17
_PRECISIONS = (torch.float32, torch.float64)

_layers: "WeakKeyDictionary[Part, HostNorm | None]" = WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class HostNorm:
    """One layer, on the input of one signature."""

    layer: norm.Layer
    channels: int
    geometry: tuple[Ints, Ints]
    """The size and the strides of this worker's rows, as Rust reads and writes them."""
    is_small: bool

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
        x, local = laid_out(x, *self.geometry), x.new_empty((2, self.channels))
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
        x, grad = laid_out(x, *self.geometry), laid_out(grad, *self.geometry)
        sums = x.new_empty((2, self.channels))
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


def fitting(part: Part, x: Tensor, *vectors: Tensor | None) -> HostNorm | None:
    """The layer, if Rust can run it. All workers decide alike if they have as many threads."""
    for tensor in (x, *vectors):
        if tensor is not None and not tensor.is_cpu:
            return None
    if part not in _layers:
        _layers[part] = _layer(part, x, vectors)
    layer = _layers[part]
    return layer if layer and (layer.is_small or torch.get_num_threads() == 1) else None


def _layer(part: Part, x: Tensor, vectors: Sequence[Tensor | None]) -> HostNorm | None:
    """What is looked at here is the same in all calls of a signature."""
    size, whole = tuple(x.shape), part.strides[-1]
    channels, plane = size[1], math.prod(size[2:])
    found = {(v.dtype, v.shape, v.is_contiguous()) for v in vectors if v is not None}
    if x.dtype not in _PRECISIONS or found - {(x.dtype, x.shape[1:2], True)} or 0 in size:
        return None
    if _is_alike(part.size, whole, contiguous_strides(part.size)):
        stride = contiguous_strides(size)
    elif len(size) > 3 and _is_alike(part.size, whole, _channels_last(part.size)):
        stride, plane = _channels_last(size), 1
    else:
        return None
    layer = norm.Layer(channels, plane, part.values_per_channel, x.dtype is torch.float64)
    is_small = max(part.values_per_channel) * channels <= _ONE_THREAD_VALUES
    return HostNorm(layer, channels, (size, stride), is_small)


def _is_alike(size: Ints, strides: Ints, others: Ints) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(size, strides, others, strict=True))


def _channels_last(size: Ints) -> Ints:
    first, *middle, last = contiguous_strides((size[0], *size[2:], size[1]))
    return first, last, *middle
