"""Finds and replaces the tensors in a call's arguments and results."""

from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from typing import Any

from torch import Size, Tensor

from abreast._values.nested import parts_of

Args = Sequence[Any]
Kwargs = dict[str, Any]


def replace_tensors(value: Any, change: Callable[[Tensor], Tensor], in_place: bool = True) -> Any:
    """`value` with each tensor changed. Only containers in which something changes are touched."""
    if isinstance(value, Tensor):
        return change(value)
    is_fixed = isinstance(value, Mapping) and not isinstance(value, dict | UserDict)
    parts = () if is_fixed else parts_of(value) or ()
    changed: dict[Any, Any] = {
        k: new for k, old in parts if (new := replace_tensors(old, change, in_place)) is not old
    }
    if not changed:
        return value

    if isinstance(value, tuple):
        return _tuple_like(value, [changed.get(index, item) for index, item in enumerate(value)])
    value = value if in_place else copy(value)
    for key, new in changed.items():
        if isinstance(value, list | dict | UserDict):
            value[key] = new
        else:
            object.__setattr__(value, key, new)
    return value


def tensors_among(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """A torch function's tensors, in the order in which the dispatcher meets them."""
    found: list[Tensor] = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += tensors_among(value, {})
    return found


def substitute(
    args: Sequence[Any], kwargs: dict[str, Any], tensors: Iterable[Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A torch function's arguments, with each tensor replaced by the next of `tensors`."""
    fresh = iter(tensors)
    values = each_tensor([*args, *kwargs.values()], lambda _: next(fresh))
    return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))


def each_tensor(value: Any, change: Callable[[Any], Any]) -> Any:
    """A torch function's argument or result, with `change` applied to each tensor in it."""
    if isinstance(value, Tensor):
        return change(value)
    if not isinstance(value, tuple | list) or isinstance(value, Size):
        return value
    items = [each_tensor(item, change) for item in value]
    return items if isinstance(value, list) else _tuple_like(value, items)


def _tuple_like(model: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    kind: Any = type(model)
    # torch's own result types are built from one sequence; other subclasses may take anything.
    return kind(items) if hasattr(kind, "n_fields") else tuple.__new__(kind, items)
