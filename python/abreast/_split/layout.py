"""How a whole tensor's memory maps to this worker's part of it."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast._native import tracker
from abreast._split.state import state

Ints = tuple[int, ...]


class Layout(NamedTuple):
    """`dim` is `blocks` equal runs, and worker `r` holds `counts[r]` entries of each.

    With `max_rows` there are several counts a worker, one for each of its chunks.
    """

    dim: int
    blocks: int
    counts: Ints

    @classmethod
    def of(cls, data: tuple[int, int, Sequence[int]]) -> "Layout":
        return cls(data[0], data[1], tuple(data[2]))

    @classmethod
    def even(cls, shape: Sequence[int], dim: int) -> "Layout":
        return cls(dim, 1, state.divide(shape[dim]))

    @property
    def whole_size(self) -> int:
        return self.blocks * sum(self.counts)

    @property
    def chunks(self) -> int:
        return len(self.counts) // len(state.weights)

    @property
    def is_current(self) -> bool:
        """False if it was made for workers of which some have been shed since."""
        parts, workers = len(self.counts), len(state.weights)
        return parts == workers or (state.has_chunks and parts % workers == 0)

    @property
    def local_size(self) -> int:
        return self.blocks * self.counts[state.part(len(self.counts))]

    def rows_of(self, whole: Tensor) -> Tensor:
        """This worker's rows of a plain tensor: a view where possible."""
        dim, blocks, counts = self
        part = state.part(len(counts))
        start, count = sum(counts[:part]), counts[part]
        if blocks == 1:
            return whole.narrow(dim, start, count)
        runs = whole.unflatten(dim, (blocks, -1))
        return runs.narrow(dim + 1, start, count).flatten(dim, dim + 1)

    def as_in_a_share(self, whole: Tensor) -> Tensor:
        """The same rows, with no gaps between them if `whole` has none.

        A backward kernel may take it for granted that what its forward saved is gapless, and read
        a slice of it wrongly without an error. Layer norm's does so with its statistics.
        """
        rows = self.rows_of(whole)
        if rows.is_contiguous() and whole.is_contiguous():
            return rows
        if not tracker.is_dense(whole.shape, whole.stride()):
            return rows
        spec = cut_spec(whole.shape, whole.stride(), whole.dtype, self)
        return laid_out(rows, *spec.local[:2]) if spec.layout == self else rows.clone()

    def __str__(self) -> str:
        rows = " + ".join(map(str, self.counts))
        return f"dim {self.dim} as " + (rows if self.blocks == 1 else f"{self.blocks} x ({rows})")


class Spec:
    """A whole tensor's geometry, and the part of it that is here.

    Equal specs are one object (see `spec_of`), which makes them quick keys for cached plans.
    """

    def __init__(
        self, size: Ints, stride: Ints, offset: int, dtype: torch.dtype, grain: Ints | None
    ) -> None:
        self.size, self.stride, self.offset, self.dtype = size, stride, offset, dtype
        self.nbytes = math.prod(size) * dtype.itemsize
        self.name = f"{str(dtype).removeprefix('torch.')}{list(size)}"
        self.full_name = f"{self.name} with strides {stride}"
        self.grain = grain
        """The storage repeats a period in which worker `r` owns `grain[r]` elements."""
        self.layout: Layout | None = None
        """None if the tensor doesn't have the rows along one dimension."""
        self.local: tuple[Sequence[int], Sequence[int], int] = (size, stride, offset)
        """Size, stride and offset within this worker's memory."""
        found = grain and offset >= 0 and tracker.follow(self.local, grain, state.part(len(grain)))
        if found:
            self.layout, self.local = Layout.of(found[0]), found[1]

    def here(self) -> "Spec":
        """The same tensor's spec in the chunk that is being computed."""
        return spec_of(self.size, self.stride, self.offset, self.dtype, self.grain)

    def __str__(self) -> str:
        return self.name


def spec_of(size: Ints, stride: Ints, offset: int, dtype: torch.dtype, grain: Ints | None) -> Spec:
    return _interned(state.chunk, size, stride, offset, dtype, grain)


@lru_cache(maxsize=1 << 14)
def _interned(chunk: int, *geometry: Any) -> Spec:
    return Spec(*geometry)


def forget_specs() -> None:
    """Once workers have been shed, another part of the same geometry is here."""
    _interned.cache_clear()


def cut_spec(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, cut: Layout) -> Spec:
    """The spec of a tensor that starts its storage and is divided as `cut` says."""
    step = stride[cut.dim]
    grain = tuple([count * step for count in cut.counts])
    return spec_of(tuple(size), tuple(stride), 0, dtype, grain)


@lru_cache(maxsize=1 << 10)
def hinted_spec(size: Ints, stride: Ints, dtype: torch.dtype, cut: Layout) -> Spec:
    """Rows can be taken from whole memory whatever its strides, as those of an expanded tensor."""
    spec = Spec(size, stride, 0, dtype, None)
    spec.layout = cut
    return spec


def contiguous_strides(size: Sequence[int]) -> Ints:
    strides, step = [], 1
    for extent in reversed(size):
        strides.append(step)
        step *= max(extent, 1)
    return tuple(reversed(strides))


def laid_out(tensor: Tensor, size: Sequence[int], stride: Sequence[int]) -> Tensor:
    """`tensor` with exactly these strides, copied only if its elements lie elsewhere."""
    found = tensor.stride()
    if found == tuple(stride):
        return tensor
    if 0 in size or all(n == 1 or a == b for n, a, b in zip(size, found, stride, strict=True)):
        return tensor.as_strided(size, stride)
    return tensor.new_empty_strided(size, stride).copy_(tensor)


def flat(dense: Tensor) -> Tensor:
    """A gapless tensor as a contiguous one, with its elements in the order of memory."""
    return dense if dense.is_contiguous() else dense.as_strided((dense.numel(),), (1,))
