"""Where the batch lies in a graph's tensors, in terms that hold for all sizes that it may get."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import sympy
from torch import SymInt, Tensor

from abreast._compat.compiler import Numbers, computed
from abreast._engine.tensor.layout import Ints, Layout
from abreast._engine.world import world
from abreast._values.arguments import Kwargs

Size: TypeAlias = sympy.Expr
ONE = sympy.Integer(1)

RESHAPES = {"view", "_unsafe_view", "squeeze", "squeeze_", "unsqueeze", "unsqueeze_"}
PIECES = {"slice", "split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"}
_ELEMENTWISE = {"alias", "detach", "_conj", "_neg_view", "lift_fresh"}


def size_of(number: Any) -> Size:
    return number.node.expr if isinstance(number, SymInt) else sympy.Integer(number)


def sizes_of(numbers: Sequence[Any]) -> list[Size]:
    return [*map(size_of, numbers)]


def quotient(size: Size, factor: Size) -> Size | None:
    """None unless it is a whole number, whatever the symbols stand for."""
    found = size / factor
    found = found if found.is_integer or found.is_number else sympy.cancel(found)
    return found if found.is_integer else None


class Axis(NamedTuple):
    """The rows of one batch."""

    size: Size
    fixed: Ints | None = None
    """Each worker's count in lowest terms, if the size is a constant."""
    source: int | None = None
    """Otherwise the input whose division it has, if it is not divided afresh."""

    @classmethod
    def of_workers(cls) -> "Axis":
        """The axis on which each worker has one row, so that its index is the rank."""
        return cls(sympy.Integer(len(world.speeds)), (1,) * len(world.speeds))

    def counts(self, numbers: Numbers, layouts: Sequence[Layout | None]) -> Ints:
        if self.fixed:
            return self.fixed
        rows, given = computed(self.size, numbers), self.source is not None and layouts[self.source]
        if not given:
            return world.divide(rows)
        return tuple(count * rows // sum(given.counts) for count in given.counts)


class Cut(NamedTuple):
    """`dim` is `blocks` runs of the axis, each of whose rows has `unit` entries."""

    dim: int
    blocks: Size
    axis: Axis
    unit: Size

    @classmethod
    def of(cls, layout: Layout, size: Size, numbers: Numbers, source: int | None = None) -> "Cut":
        """For a dimension of this size. It is a guess, which must be checked for other numbers."""
        blocks = sympy.Integer(layout.blocks)
        rows = quotient(size, blocks) or sympy.Integer(sum(layout.counts))
        if rows.is_Integer:
            common = math.gcd(*layout.counts)
            counts = tuple(count // common for count in layout.counts)
            return cls(layout.dim, blocks, Axis(rows / common, counts), sympy.Integer(common))
        for factor in (rows, *sorted(rows.free_symbols, key=str)):
            if unit := quotient(rows, factor):
                cut = cls(layout.dim, blocks, Axis(factor), unit)
                if cut.layout(numbers, ()) == layout:
                    return cut
        return cls(layout.dim, blocks, Axis(rows, None, source), ONE)

    @property
    def size(self) -> Size:
        return self.blocks * self.axis.size * self.unit

    def along(self, dim: int) -> "Cut":
        return self._replace(dim=dim)

    def layout(self, numbers: Numbers, layouts: Sequence[Layout | None]) -> Layout:
        unit = computed(self.unit, numbers)
        counts = tuple(count * unit for count in self.axis.counts(numbers, layouts))
        return Layout(self.dim, computed(self.blocks, numbers), counts)

    def spanning(self, size: Size) -> "Cut | None":
        """The same with as many blocks as make a dimension of this size."""
        blocks = quotient(size, self.axis.size * self.unit)
        return self._replace(blocks=blocks) if blocks else None


def through_view(name: str, given: Kwargs, cut: Cut, source: Tensor, view: Tensor) -> Cut | None:
    """Where a view has the rows of its source. None if it picks some, or mixes them."""
    dim, ndim = cut.dim, source.ndim
    if name in _ELEMENTWISE:
        return cut
    if source.dtype != view.dtype:
        return cut if dim < ndim - 1 or source.element_size() == view.element_size() else None
    if name in RESHAPES:
        return _reshaped(cut, sizes_of(source.shape), sizes_of(view.shape))
    if name == "expand":
        return cut.along(dim + view.ndim - ndim)
    if (order := order_after(name, given, ndim)) is not None:
        return cut.along(order.index(dim))
    if name in ("select", "unbind"):
        picked = given["dim"] % ndim
        return None if picked == dim else cut.along(dim - (picked < dim))
    if name == "unfold":
        return None if given["dimension"] % ndim == dim else cut
    if name not in PIECES:
        return None
    if given["dim"] % ndim != dim:
        return cut
    is_of_blocks = given.get("step", 1) == 1 and first_block(cut, source, view) is not None
    return cut.spanning(size_of(view.size(dim))) if is_of_blocks else None


def order_after(name: str, given: Kwargs, ndim: int) -> list[int] | None:
    """For a view that only reorders the dimensions."""
    order = list(range(ndim))
    if name == "permute":
        return [dim % ndim for dim in given["dims"]]
    if name in ("transpose", "transpose_"):
        order[given["dim0"]], order[given["dim1"]] = order[given["dim1"]], order[given["dim0"]]
        return order
    return order[::-1] if name in ("t", "t_") else None


def first_block(cut: Cut, source: Tensor, piece: Tensor) -> Size | None:
    """The block at which a piece of the cut dimension begins."""
    offset = size_of(piece.storage_offset()) - size_of(source.storage_offset())
    step = size_of(source.stride(cut.dim)) * cut.axis.size * cut.unit
    return quotient(offset, step) if step != 0 else None


def _reshaped(cut: Cut, before: Sequence[Size], after: Sequence[Size]) -> Cut | None:
    outer = math.prod(before[: cut.dim], start=cut.blocks)
    inner = math.prod(before[cut.dim + 1 :], start=cut.unit)
    for dim in range(len(after)):
        blocks = quotient(outer, math.prod(after[:dim], start=ONE))
        if blocks and (unit := quotient(inner, math.prod(after[dim + 1 :], start=ONE))):
            return Cut(dim, blocks, cut.axis, unit)
    return None
