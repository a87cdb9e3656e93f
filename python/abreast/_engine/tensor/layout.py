"""How a whole tensor's memory maps to this worker's part of it."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from abreast._engine.world import world
from abreast._native import tracker

Ints = tuple[int, ...]
Geometry = tuple[Sequence[int], Sequence[int], int]
"""Sizes, strides and an offset."""

# Fused GPU kernels refuse, or misread, memory that is aligned to less.
_ALIGNMENT = 16


class Layout(NamedTuple):
    """`dim` is `blocks` equal runs, and worker `r` holds `counts[r]` entries of each.

    With `max_rows` there are several counts a worker, one for each of its chunks.

    A worker without rows is a *spare*. It repeats the work of the first worker that has some, so
    that it has the same graph and no kernel meets an empty batch, and what it computes is dropped.
    """

    dim: int
    blocks: int
    counts: Ints

    @classmethod
    def of(cls, data: tuple[int, int, Sequence[int]]) -> "Layout":
        return cls(data[0], data[1], tuple(data[2]))

    @classmethod
    def even(cls, shape: Sequence[int], dim: int, max_rows: int | None = None) -> "Layout":
        return cls(dim, 1, world.divide(shape[dim], max_rows))

    def along(self, dim: int) -> "Layout":
        return Layout(dim, self.blocks, self.counts)

    @property
    def whole_size(self) -> int:
        return self.blocks * sum(self.counts)

    @property
    def chunks(self) -> int:
        return len(self.counts) // len(world.speeds)

    @property
    def own_chunks(self) -> Ints:
        """The counts of the chunks that are computed here."""
        first = _first_part(self.counts)
        return tuple(count for count in self.counts[first : first + self.chunks] if count)

    @property
    def by_worker(self) -> "Layout":
        """The layout that has each worker's chunks as one."""
        if (n := self.chunks) == 1:
            return self
        firsts = range(0, len(self.counts), n)
        return Layout(self.dim, self.blocks, tuple(sum(self.counts[f : f + n]) for f in firsts))

    @property
    def is_current(self) -> bool:
        """False if it was made for workers of which some have been shed since."""
        parts, workers = len(self.counts), len(world.speeds)
        return parts == workers or (world.has_chunks and parts % workers == 0)

    @property
    def is_spare(self) -> bool:
        return not self.counts[world.rank * self.chunks]

    @property
    def is_thin(self) -> bool:
        """Whether some share has one row, so that its strides don't tell the order in memory."""
        return self.blocks == 1 and 1 in self.counts

    @property
    def local_size(self) -> int:
        return self.blocks * self.counts[part_of(self.counts)]

    @property
    def own_size(self) -> int:
        """Of all this worker's chunks, and none for a spare."""
        return self.blocks * self.by_worker.counts[world.rank]

    @property
    def first_row(self) -> int:
        """Within each block."""
        return sum(self.counts[: part_of(self.counts)])

    def rows_of(self, whole: Tensor) -> Tensor:
        """This worker's rows of a plain tensor: a view where possible."""
        return self.stretch_of(whole, self.first_row, self.counts[part_of(self.counts)])

    def stretch_of(self, tensor: Tensor, start: int, count: int) -> Tensor:
        dim, blocks, _ = self
        if blocks == 1:
            return tensor.narrow(dim, start, count)
        runs = tensor.unflatten(dim, (blocks, -1))
        return runs.narrow(dim + 1, start, count).flatten(dim, dim + 1)

    def as_in_a_share(self, whole: Tensor) -> Tensor:
        """The same rows, with no gaps between them if `whole` has none, and aligned as it is."""
        rows = self.rows_of(whole)
        if not (rows.is_contiguous() and whole.is_contiguous()) and is_gapless(whole):
            spec = cut_spec(whole.shape, whole.stride(), whole.dtype, whole.device, self)
            rows = laid_out(rows, *spec.local[:2]) if spec.layout == self else rows.clone()
        if rows.is_cpu or int(rows.storage_offset()) * rows.itemsize % _ALIGNMENT == 0:
            return rows
        return rows.clone()

    def __str__(self) -> str:
        rows = " + ".join(map(str, self.counts))
        return f"dim {self.dim} as " + (rows if self.blocks == 1 else f"{self.blocks} x ({rows})")


def _first_part(counts: Ints) -> int:
    own = world.rank * (len(counts) // len(world.speeds))
    return own if counts[own] else next((part for part, n in enumerate(counts) if n), own)


def part_of(counts: Ints) -> int:
    """Which of the parts that rows were divided into is being computed here."""
    return _first_part(counts) + (world.chunk if len(counts) > len(world.speeds) else 0)


class Spec:
    """A whole tensor's geometry, and the part of it that is here.

    Equal specs are one object (see `spec_of`), which makes them quick keys for plans.
    """

    def __init__(
        self,
        size: Ints,
        stride: Ints,
        offset: int,
        dtype: torch.dtype,
        device: torch.device,
        grain: Ints | None,
    ) -> None:
        self.size, self.stride, self.offset = torch.Size(size), stride, offset
        self.geometry: Geometry = size, stride, offset
        self.dtype, self.device = dtype, device
        self.ndim = len(size)
        self.nbytes = math.prod(size) * dtype.itemsize
        self.as_wrapper = size, stride, offset, None, dtype, torch.strided, device
        self.grain = grain
        """The storage repeats a period in which worker `r` owns `grain[r]` elements."""
        self.layout: Layout | None = None
        """None if the tensor doesn't have the rows along one dimension."""
        self.local: Geometry = self.geometry
        """Within this worker's memory."""
        self.is_pinned = False
        """Whether the user asked for it, and all that is computed from it alone, to stay whole."""
        if found := grain and tracker.follow(self.local, grain, part_of(grain)):
            self.layout, self.local = Layout.of(found[0]), found[1]

    def here(self) -> "Spec":
        """The same tensor's spec in the chunk that is being computed."""
        return spec_of(self.size, self.stride, self.offset, self.dtype, self.device, self.grain)

    def ghost(self) -> Tensor:
        """A tensor with this geometry and no memory."""
        return ghost(self.size, self.stride, self.offset, self.dtype)

    @cached_property
    def gapless(self) -> "Spec":
        """The spec of a copy."""
        assert self.layout
        stride = self.stride
        if not tracker.is_dense(self.size, stride):
            stride = strides_in_order(self.size, order_of(self.size, stride))
        return cut_spec(self.size, stride, self.dtype, self.device, self.layout)

    @cached_property
    def by_worker(self) -> "Spec":
        """The same tensor's spec once each worker's chunks are one."""
        assert self.grain
        grain = Layout(0, 1, self.grain).by_worker.counts
        return spec_of(self.size, self.stride, self.offset, self.dtype, self.device, grain)

    @cached_property
    def name(self) -> str:
        return (
            f"{str(self.dtype).removeprefix('torch.')}{list(self.size)} with strides {self.stride}"
        )


_MOST_SPECS = 1 << 14


def spec_of(
    size: Sequence[int],
    stride: Sequence[int],
    offset: int,
    dtype: torch.dtype,
    device: torch.device,
    grain: Ints | None,
) -> Spec:
    return _interned(world.chunk, tuple(size), tuple(stride), offset, dtype, device, grain)


@lru_cache(maxsize=_MOST_SPECS)
def _interned(chunk: int, *geometry: object) -> Spec:
    return Spec(*geometry)  # type: ignore[arg-type]


def cut_spec(
    size: Sequence[int],
    stride: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    cut: Layout,
) -> Spec:
    """The spec of a gapless tensor that starts its storage and is divided as `cut` says."""
    step = stride[cut.dim]
    return spec_of(size, stride, 0, dtype, device, tuple([count * step for count in cut.counts]))


def whole_spec(whole: Tensor, hint: Layout | None, is_pinned: bool = False) -> Spec:
    """Rows can be taken from whole memory whatever its strides, as those of an expanded tensor."""
    return _whole_spec(whole.shape, whole.stride(), whole.dtype, whole.device, hint, is_pinned)


@lru_cache(maxsize=_MOST_SPECS // 4)
def _whole_spec(
    size: Ints,
    stride: Ints,
    dtype: torch.dtype,
    device: torch.device,
    hint: Layout | None,
    is_pinned: bool,
) -> Spec:
    spec = Spec(size, stride, 0, dtype, device, None)
    spec.layout, spec.is_pinned = hint, is_pinned
    return spec


def forget_specs() -> None:
    """Once workers have been shed, another part of the same geometry is here."""
    _interned.cache_clear()
    _whole_spec.cache_clear()


def ghost(size: Sequence[int], stride: Sequence[int], offset: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(1 << 48, dtype=dtype, device="meta").as_strided(size, stride, offset)


def order_of(size: Sequence[int], stride: Sequence[int]) -> list[int]:
    """The dimensions from the outermost in memory to the innermost. Expanded ones keep place."""
    stored = [dim for dim in range(len(size)) if stride[dim]]
    by_stride = iter(sorted(stored, key=lambda dim: (-stride[dim], size[dim] == 1)))
    return [next(by_stride) if stride[dim] else dim for dim in range(len(size))]


def strides_in_order(size: Sequence[int], order: Sequence[int]) -> Ints:
    strides, step = [0] * len(size), 1
    for dim in reversed(order):
        strides[dim], step = step, step * max(size[dim], 1)
    return tuple(strides)


def contiguous_strides(size: Sequence[int]) -> Ints:
    return strides_in_order(size, range(len(size)))


def is_gapless(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tracker.is_dense(tensor.shape, tensor.stride())


def is_alike(size: Sequence[int], strides: Sequence[int], others: Sequence[int]) -> bool:
    """Whether two sets of strides address the same elements."""
    return all(n == 1 or a == b for n, a, b in zip(size, strides, others, strict=True))


def laid_out(tensor: Tensor, size: Sequence[int], stride: Sequence[int]) -> Tensor:
    """`tensor` with its elements where these strides say, copied only if they lie elsewhere."""
    found = tensor.stride()
    if found == stride or is_alike(size, found, stride):
        return tensor
    return tensor.new_empty_strided(size, stride).copy_(tensor)


def flat(gapless: Tensor) -> Tensor:
    """A contiguous tensor with the same elements, in the order of memory."""
    return gapless if gapless.is_contiguous() else gapless.as_strided((gapless.numel(),), (1,))


def view_on(base: Tensor, geometry: Geometry, dtype: torch.dtype) -> Tensor:
    """A view of a gapless tensor's memory. The offset counts from that tensor's first element."""
    if base.dtype != dtype:
        base = base.as_strided((base.numel(),), (1,))
        if base.is_complex() and dtype == base.dtype.to_real():
            base = torch.view_as_real(base)
        elif dtype.is_complex and base.dtype == dtype.to_real():
            base = torch.view_as_complex(base.view(-1, 2))
        else:
            base = base.view(dtype)
    size, stride, offset = geometry
    return base.as_strided(size, stride, int(base.storage_offset()) + offset)
