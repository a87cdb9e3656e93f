"""Follows the batch through the ATen operations of one function, on tensors that have no memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast._compat.dispatch import OpOverload
from abreast._engine.ops.operation import Operation, is_row_wise, operation, output_layout
from abreast._engine.tensor.layout import Layout, Spec, cut_spec, spec_of
from abreast._values.arguments import Args, Kwargs, tensors_among


class NotRowWise(Exception):
    """The function can't simply be called on each worker's rows."""

    def __init__(self, at_any_size: bool = True) -> None:
        self.at_any_size = at_any_size


class NeedsCut(Exception):
    """A whole tensor, which came of these operands, meets rows along one of its dimensions."""

    def __init__(self, operands: frozenset[int], layout: Layout, is_operand: bool) -> None:
        self.operands, self.layout, self.is_operand = operands, layout, is_operand


class Known(NamedTuple):
    tensor: Tensor
    """Held, so that no other gets its address."""
    spec: Spec | None
    """None if it is whole."""
    operands: frozenset[int]
    """Those that a whole tensor was computed from."""
    memory_of: int | None
    """The operand that it is a view of."""


@dataclass
class Follower:
    known: dict[int, Known] = field(default_factory=dict)
    ghosts: Sequence[Tensor] = ()
    """The operands."""
    written: set[int] = field(default_factory=set)
    can_raise: bool = False
    works: bool = False
    """Whether it does more than to view and to copy rows."""
    has_own_formats: bool = False
    """Whether one of its kernels may choose a memory format by the number of rows."""

    def begin(self, ghosts: Sequence[Tensor], specs: Sequence[Spec | None]) -> None:
        self.ghosts = ghosts
        for n, (ghost, spec) in enumerate(zip(ghosts, specs, strict=True)):
            self.known.setdefault(id(ghost), Known(ghost, spec, frozenset([n]), n))

    def of(self, tensor: Tensor) -> Known:
        return self.known.get(id(tensor)) or Known(tensor, None, frozenset(), None)

    def layout_of(self, tensor: Tensor) -> Layout | None:
        spec = self.of(tensor).spec
        return spec.layout if spec else None

    def run(self, func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        op, tensors = operation(func), tensors_among(args, kwargs)
        if op.draws(args, kwargs) or not op.is_aten or "out" in op.written:
            raise NotRowWise
        if not any(map(self.layout_of, tensors)):
            return self._on_whole(op, tensors, func(*args, **kwargs))
        if op.is_view or op.changes_geometry:
            source = self.of(tensors[0])
            if len(tensors) > 1 or (op.changes_geometry and source.memory_of is not None):
                raise NotRowWise
            result = func(*args, **kwargs)
            for view in tensors_among([result], {}):
                self.known[id(view)] = source._replace(
                    tensor=view, spec=_spec_of_view(source, view)
                )
            return result
        return self._on_rows(op, tensors, args, kwargs)

    def _on_whole(self, op: Operation, tensors: list[Tensor], result: Any) -> Any:
        if op.written and any(self.of(tensor).memory_of is not None for tensor in tensors):
            raise NotRowWise  # It may have changed an operand.
        operands = frozenset().union(*(self.of(tensor).operands for tensor in tensors))
        memory_of = self.of(tensors[0]).memory_of if op.is_view else None
        for tensor in tensors_among([result], {}):
            self.known[id(tensor)] = Known(tensor, None, operands, memory_of)
        return result

    def _on_rows(self, op: Operation, tensors: list[Tensor], args: Args, kwargs: Kwargs) -> Any:
        plan = op.plan(args, kwargs, self.layout_of)
        if plan.reason or plan.joins or not is_row_wise(op, plan):
            raise NotRowWise
        for tensor, cut in zip(tensors, plan.cuts, strict=True):
            if cut and not self.layout_of(tensor):
                is_operand = any(tensor is ghost for ghost in self.ghosts)
                raise NeedsCut(self.of(tensor).operands, Layout.of(cut), is_operand)
        self.can_raise |= plan.can_raise
        self.works |= op.name != "clone"
        self.has_own_formats |= op.name == "convolution"
        result = op.func(*args, **kwargs)
        source = next(spec for tensor in tensors if (spec := self.of(tensor).spec))
        if op.written:
            self.written |= {self.of(tensors[0]).memory_of} - {None}  # type: ignore[arg-type]
            return result
        for index, out in enumerate(result if isinstance(result, tuple | list) else [result]):
            if isinstance(out, Tensor) and out.numel() and (layout := output_layout(plan, index)):
                spec = cut_spec(out.shape, out.stride(), out.dtype, source.device, layout)
                if spec.layout != layout:
                    raise NotRowWise(at_any_size=False)
                self.known[id(out)] = Known(out, spec, frozenset(), None)
        return result


def _spec_of_view(source: Known, view: Tensor) -> Spec:
    spec = source.spec
    assert spec and spec.grain
    old, new = spec.dtype.itemsize, view.itemsize
    if not (view.is_conj() or view.is_neg() or any(count * old % new for count in spec.grain)):
        grain = tuple(count * old // new for count in spec.grain)
        offset = int(view.storage_offset())
        found = spec_of(view.shape, view.stride(), offset, view.dtype, spec.device, grain)
        if found.layout:
            return found
    raise NotRowWise(at_any_size=False)


def numbers_in(func: OpOverload, args: Args, kwargs: Kwargs) -> set[Any]:
    """The numbers that an operation computes with, as against sizes and dimensions."""
    op = operation(func)
    named = op.named(args, kwargs)
    values = (named.get(a.name) for a in op.arguments if not _is_size(a.type))
    return {value for value in values if isinstance(value, int | float) and value == value}


def _is_size(kind: Any) -> bool:
    kind = kind.getElementType() if isinstance(kind, torch.OptionalType) else kind
    return isinstance(kind, torch.IntType | torch.SymIntType | torch.BoolType)
