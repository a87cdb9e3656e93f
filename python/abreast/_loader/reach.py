"""Finds what loading may change: the objects, containers, arrays and generators near a loader.

Each is known by its path from the loader, which means the same on every worker. The search is
bounded, as it runs for every batch: it goes through attributes and short containers, and of a
module's or a closure's variables it takes only the generators.
"""

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from abreast._compat.loaders import KEPT_ITERATOR, LoaderIterator
from abreast._compat.modules import MEMBERS
from abreast._values import generators

Path = tuple[Any, ...]

_MAX_THINGS = 400
_SHORT = 32
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_LIBRARIES = sys.stdlib_module_names | {"abreast", "numpy", "torch", "torchvision"}
_BAGS = {"types.SimpleNamespace", "argparse.Namespace"}


class Thing(NamedTuple):
    path: Path
    value: Any
    owner: Path
    """The nearest object with attributes, which may be the thing itself."""


def things(root: Any) -> Iterator[Thing]:
    """The process's generators, then what is within reach of `root`, nearest first."""
    queue = deque(Thing((key,), value, (key,)) for key, value in _roots(root).items())
    seen = {id(thing.value) for thing in queue}
    while queue:
        yield (thing := queue.popleft())
        for key, value in _children(thing.value).items():
            if type(value) in _ATOMS or id(value) in seen or type(key) not in (str, int):
                continue
            if len(seen) < _MAX_THINGS or generators.is_generator(value):
                seen.add(id(value))
                path = (*thing.path, key)
                queue.append(Thing(path, value, path if has_attributes(value) else thing.owner))


def follow(root: Any, path: Path) -> Any:
    """The thing at `path`. Raises LookupError if there is none on this worker."""
    value = _roots(root)[path[0]]
    for key in path[1:]:
        value = _children(value)[key]
    return value


def has_attributes(value: Any) -> bool:
    """Whether `value` is an object whose attributes are its state, and are safe to copy."""
    kind: type = type(value)
    return _has_attributes(kind)


def attributes(value: Any) -> dict[str, Any]:
    """Those of an object's attributes that are state, not machinery."""
    found: dict[str, Any] = object.__getattribute__(value, "__dict__")
    if isinstance(value, torch.nn.Module):
        return {k: v for k, v in found.items() if k[:1] != "_" or (k in MEMBERS and v)}
    if isinstance(value, DataLoader):
        return {k: v for k, v in found.items() if k != KEPT_ITERATOR}
    return found


def _roots(root: Any) -> dict[str, Any]:
    return {**generators.of_process(), "loader": root}


def _children(value: Any) -> Mapping[Any, Any]:
    kind: Any = type(value)
    if issubclass(kind, list | tuple):
        # The first item shows what a long list holds.
        return dict(enumerate(value if len(value) <= _SHORT else value[:1]))
    if issubclass(kind, dict):
        return value if len(value) <= _SHORT else {}
    if kind is partial:
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if kind is MethodType:
        return {"self": value.__self__}
    if kind is FunctionType and _is_users(value):
        return _generators_in(_variables(value))
    if has_attributes(value):
        return {**attributes(value), "__class__": kind} if _users_bases(kind) else attributes(value)
    if issubclass(kind, type):
        return _generators_in(_class_variables(value))
    return {}


def _variables(function: Any) -> dict[str, Any]:
    found = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            found[name] = cell.cell_contents
    return found


def _class_variables(kind: type) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for base in _users_bases(kind):
        found.update(vars(base))
        for name in ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__"):
            if type(method := vars(base).get(name)) is FunctionType:
                found.update(_variables(method))
    return found


def _generators_in(variables: dict[str, Any]) -> dict[str, Any]:
    kinds = set(filter(generators.makes_generators, set(map(type, variables.values()))))
    return {k: v for k, v in variables.items() if type(v) in kinds} if kinds else {}


@cache
def _users_bases(kind: type) -> list[type]:
    return list(filter(_is_users, kind.__mro__))


def _is_users(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] not in _LIBRARIES


@cache
def _has_attributes(kind: type) -> bool:
    opaque = (type, ModuleType, torch.Tensor, np.ndarray, LoaderIterator, *generators.KINDS)
    if not kind.__dictoffset__ or issubclass(kind, (*opaque, dict, list, tuple, set, deque)):
        return False
    package = kind.__module__.partition(".")[0]
    machinery = package == "abreast" or package in sys.stdlib_module_names
    return not machinery or f"{kind.__module__}.{kind.__name__}" in _BAGS
