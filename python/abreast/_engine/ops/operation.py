"""An ATen operation: its schema, and a call of it described as data for the tracker."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeGuard

import torch
from torch import Tensor

from abreast._compat.dispatch import OpOverload, schema_of
from abreast._engine.tensor.layout import Layout
from abreast._engine.world import world
from abreast._native import tracker
from abreast._values.arguments import Args, Kwargs

_MASKS = (torch.bool, torch.uint8)
# These alias their argument, though their schemas don't say so.
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
# These read only the dtype and the device of their argument.
FACTORIES = {"new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided"}
_DRAWS_ONLY_IF = ("dropout_p", "train", "training")


class Operation:
    def __init__(self, func: OpOverload) -> None:
        schema = schema_of(func)
        self.func = func
        self.name = schema.name.removeprefix("aten::")
        self.is_aten = func.namespace == "aten"
        self.arguments = schema.arguments
        self.results = len(schema.returns)
        self.names = [argument.name for argument in self.arguments]
        self.defaults = {a.name: a.default_value for a in self.arguments if a.has_default_value()}
        self.written = [a.name for a in self.arguments if a.alias_info and a.alias_info.is_write]
        self.is_seeded = torch.Tag.nondeterministic_seeded in func.tags
        self.is_pointwise = (
            self.is_aten
            and torch.Tag.pointwise in func.tags
            and not self.is_seeded
            and all(str(result.type) == "Tensor" for result in schema.returns)
        )
        self.is_view = self.is_aten and (func.is_view or self.name in _UNDECLARED_VIEWS)
        self.changes_geometry = torch.Tag.inplace_view in func.tags
        self.has_dynamic_shape = torch.Tag.dynamic_output_shape in func.tags

    def named(self, args: Args, kwargs: Kwargs) -> Kwargs:
        """All arguments by name: first those given, in the order in which they were."""
        given = dict(zip(self.names, args, strict=False), **kwargs)
        return given | {name: value for name, value in self.defaults.items() if name not in given}

    def draws(self, args: Args, kwargs: Kwargs) -> bool:
        if not self.is_seeded:
            return False
        named = self.named(args, kwargs)
        return all(named[name] not in (0, False) for name in _DRAWS_ONLY_IF if name in named)

    def plan(
        self, args: Args, kwargs: Kwargs, layout_of: Callable[[Tensor], Layout | None]
    ) -> tracker.Plan:
        op = tracker.Op(self.name, self.is_pointwise)

        def add(name: str, tensor: Tensor) -> int:
            is_mask, is_written = tensor.dtype in _MASKS, name in self.written
            cut = layout_of(tensor)
            return op.operand(tensor.shape, cut=cut, is_mask=is_mask, is_written=is_written)

        for name, value in self.named(args, kwargs).items():
            if isinstance(value, Tensor):
                op.tensor(name, add(name, value))
            elif _holds_tensors(value):
                op.tensors(name, [None if item is None else add(name, item) for item in value])
            elif not isinstance(value, torch.dtype):
                op.value(name, value)
        return op.plan(world.speeds)


@cache
def operation(func: OpOverload) -> Operation:
    return Operation(func)


def _holds_tensors(value: object) -> TypeGuard[list[Tensor | None]]:
    return isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value)


def fate_of(plan: tracker.Plan, index: int) -> tuple[str, int]:
    return plan.fates[min(index, len(plan.fates) - 1)]


def output_layout(plan: tracker.Plan, index: int) -> Layout | None:
    fate, dim = fate_of(plan, index)
    return Layout(dim, plan.output_blocks, tuple(plan.layout[2])) if fate == "rows" else None


def fates_of(op: Operation, plan: tracker.Plan) -> list[str]:
    """One for each result."""
    return [fate_of(plan, index)[0] for index in range(op.results)]


def is_row_wise(op: Operation, plan: tracker.Plan) -> bool:
    return all(fate in ("rows", "kept") for fate in fates_of(op, plan))


def state_size(op: Operation, plan: tracker.Plan, args: Args) -> list[Any]:
    """The arguments, with this worker's size in the one that states the size of the axis."""
    assert plan.size_arg
    (name, index), rows = plan.size_arg, Layout.of(plan.layout).local_size
    args, position = list(args), op.names.index(name)
    if index is None:
        args[position] = rows
    else:
        args[position] = [*args[position][:index], rows, *args[position][index + 1 :]]
    return args
