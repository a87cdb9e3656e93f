"""An ATen operation: its schema, and a call of it described as data for the tracker."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch._ops import OpOverload

from abreast._native import tracker
from abreast._split.share import Share
from abreast._split.state import state

Args = Sequence[Any]
Kwargs = dict[str, Any]
Step = Callable[[list[Tensor], Args, Kwargs], Any]
"""Runs one planned call, given its tensors and the arguments in which they stand."""

_MASKS = (torch.bool, torch.uint8)
_PLAIN = (Tensor, torch.nn.Parameter)
_SETTINGS = (int, bool, type(None))
FOREIGN = "a tensor that is not dense, or of a subclass"


class Operation:
    def __init__(self, func: OpOverload) -> None:
        schema = func._schema
        self.func = func
        self.call = func._op
        """`func` without its Python wrapper."""
        self.name = schema.name.removeprefix("aten::")
        self.arguments = schema.arguments
        self.names = [argument.name for argument in self.arguments]
        self.written = [a.name for a in self.arguments if a.alias_info and a.alias_info.is_write]
        self.is_pointwise = (
            func.namespace == "aten"
            and torch.Tag.pointwise in func.tags
            and torch.Tag.nondeterministic_seeded not in func.tags
            and all(str(result.type) == "Tensor" for result in schema.returns)
        )
        self.has_dynamic_shape = torch.Tag.dynamic_output_shape in func.tags
        self.steps: dict[Hashable, Any] = {}
        """Plans already made, by the signature of the call."""

    def remember(self, signature: Hashable, step: Any) -> None:
        if len(self.steps) >= 4096:  # Shapes that never repeat must not fill the memory.
            self.steps.clear()
        self.steps[signature] = step

    def named(self, args: Args, kwargs: Kwargs) -> Kwargs:
        """The arguments given, by name, in the order in which `signature` meets them."""
        return dict(zip(self.names, args, strict=False), **kwargs)

    def plan(self, args: Args, kwargs: Kwargs, uses_hints: bool) -> tracker.Plan:
        op = tracker.Op(self.name, self.is_pointwise)

        def add(name: str, tensor: Tensor) -> int:
            cut, is_local = None, False
            if type(tensor) is Share:
                is_local = tensor.cell.is_local
                layout = tensor.spec.layout
                cut = layout if is_local or (uses_hints and layout and layout.is_current) else None
            is_mask, is_written = tensor.dtype in _MASKS, name in self.written
            return op.operand(
                tensor.shape, cut=cut, is_local=is_local, is_mask=is_mask, is_written=is_written
            )

        defaults = {a.name: a.default_value for a in self.arguments if a.has_default_value()}
        given = self.named(args, kwargs)
        for name, value in (given | {k: v for k, v in defaults.items() if k not in given}).items():
            if isinstance(value, Tensor):
                op.tensor(name, add(name, value))
            elif _holds_tensors(value):
                op.tensors(name, [None if item is None else add(name, item) for item in value])
            elif isinstance(value, torch.dtype):
                op.value(name, value.is_floating_point or value.is_complex)
            else:
                op.value(name, value)
        return op.plan(state.weights)


def _holds_tensors(value: object) -> TypeGuard[list[Tensor | None]]:
    return type(value) is list and any(isinstance(item, Tensor) for item in value)


def signature(values: Iterable[Any], tensors: list[Tensor], key: list[Hashable]) -> None:
    """Appends to `key` all that a plan can depend on, and to `tensors` the tensors met."""
    for value in values:
        kind: Any = type(value)
        if kind is Share:
            tensors.append(value)
            cell = value.cell
            if cell.summing:
                cell.join()
            key.append(value.spec if cell.is_local else (value.spec,))
        elif kind is list:
            if value and type(value[0]) is int:  # Sizes, mostly.
                key.append(tuple(value))
                continue
            key.append(len(value))
            signature(value, tensors, key)
        elif kind is float or kind is complex:
            key.append(kind)
        elif kind in _SETTINGS or not (kind in _PLAIN or isinstance(value, Tensor)):
            key.append((kind, value))
        else:
            tensors.append(value)
            is_plain = kind in _PLAIN and value.layout is torch.strided and not value.is_nested
            key.append((value.shape, value.stride(), value.dtype) if is_plain else FOREIGN)


def substitute(args: Args, kwargs: Kwargs, tensors: Iterable[Tensor]) -> tuple[list[Any], Kwargs]:
    """The arguments with each tensor replaced by the next of `tensors`."""
    fresh = iter(tensors)
    return _substitute(args, fresh), kwargs and dict(
        zip(kwargs, _substitute(kwargs.values(), fresh), strict=True)
    )


def _substitute(values: Iterable[Any], fresh: Iterator[Tensor]) -> list[Any]:
    return [
        next(fresh)
        if isinstance(value, Tensor)
        else _substitute(value, fresh)
        if type(value) is list
        else value
        for value in values
    ]


def each_tensor(result: Any, change: Callable[[Any], Tensor]) -> Any:
    """An operation's result, with `change` applied to each tensor in it."""
    if isinstance(result, list | tuple):
        return type(result)(each_tensor(item, change) for item in result)
    return change(result) if isinstance(result, Tensor) else result


def unobserved() -> Any:
    """A context in which a dispatch mode of the user's doesn't see our own bookkeeping."""
    return torch._C._DisableTorchDispatch()
