"""Finds the random generators that a script draws from, and names them for a checkpoint."""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from abreast._runtime.report import note
from abreast._values.generators import is_generator, is_usable, of_process, set_state, state_of

States = dict[str, bytes]

_ALIASES = {id(generator) for name, generator in of_process().items() if name != "accelerator"}
_SEARCH_DEPTH = 5
_SEARCH_WIDTH = 32


class EpochCounter(NamedTuple):
    """An attribute such as `sampler.epoch`, which seeds a shuffle and so counts as a generator."""

    owner: Any
    attribute: str

    def state(self) -> bytes:
        return str(int(getattr(*self))).encode()

    def restore(self, state: bytes) -> None:
        if state != self.state():
            setattr(self.owner, self.attribute, int(state))


class Generators(dict[str, Any]):
    """Generators by a name that is the same in every run of the script."""

    def states(self) -> States:
        return {
            name: each.state() if isinstance(each, EpochCounter) else state_of(each)
            for name, each in self.items()
        }

    def restore(self, states: Mapping[str, bytes]) -> None:
        for name, state in states.items():
            if name not in self:
                continue
            try:
                if isinstance(self[name], EpochCounter):
                    self[name].restore(state)
                else:
                    set_state(self[name], state)
            except (RuntimeError, ValueError, TypeError):
                note(f"the generator `{name}` was saved as another kind; its draws will differ")


def variables(frame: FrameType | None) -> dict[str, Any]:
    """The variables that `frame` sees, or else those of the main module."""
    if frame is None:
        return dict(vars(sys.modules["__main__"]))
    return {**frame.f_globals, **own_variables(frame)}


def own_variables(frame: FrameType) -> dict[str, Any]:
    local = frame.f_locals
    seen = dict(local)
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(local) is dict:
        # Before Python 3.13 this is a copy that the frame keeps, which would keep this step's
        # tensors and iterators alive.
        for name in [name for name, value in local.items() if _is_transient(value)]:
            del local[name]
    return seen


def _is_transient(value: Any) -> bool:
    return issubclass(type(value), (torch.Tensor, Iterator, dict, list, tuple))


def of_script(frame: FrameType | None) -> Generators:
    """The shared generators, and those in the script's own variables."""
    named = ((f"script.{name}", value) for name, value in variables(frame).items())
    return Generators(of_process(), **{name: value for name, value in named if _is_own(value)})


def of_module(name: str, module: torch.nn.Module) -> Generators:
    """The generators that a model's layers hold."""
    return Generators(
        (f"{prefix}.{attribute}", value)
        for prefix, layer in module.named_modules(prefix=name)
        for attribute, value in vars(layer).items()
        if _is_own(value)
    )


def held_by(**roots: Any) -> Generators:
    """The generators and epoch counters within reach of a dataset, a sampler or the like."""
    return Generators(_search(roots.items(), "", _SEARCH_DEPTH, set()))


def _is_own(value: Any) -> bool:
    return is_generator(value) and id(value) not in _ALIASES and is_usable(value)


def _search(
    items: Iterable[tuple[Any, Any]], prefix: str, depth: int, seen: set[int]
) -> Iterator[tuple[str, Any]]:
    for key, value in items:
        name = f"{prefix}{key}"
        if _is_own(value):
            yield name, value
        elif depth and id(value) not in seen:
            seen.add(id(value))
            attributes = attributes_of(value)
            for attribute, content in attributes.items():
                if type(content) is int and attribute.strip("_") in ("epoch", "current_epoch"):
                    yield f"{name}.{attribute}", EpochCounter(value, attribute)
            inside = [*attributes.items(), *_contents(value)]
            yield from _search(inside, f"{name}.", depth - 1, seen)


def attributes_of(value: Any, *, of_modules: bool = False) -> dict[Any, Any]:
    """Without running any of its code."""
    if issubclass(type(value), (type, ModuleType, torch.Tensor)) and not of_modules:
        return {}
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def _contents(value: Any) -> Iterable[tuple[Any, Any]]:
    kind = type(value)
    if kind in (list, tuple, dict) and len(value) <= _SEARCH_WIDTH:
        return value.items() if kind is dict else enumerate(value)
    if kind is partial:
        return [("args", value.args), *value.keywords.items()]
    if kind is MethodType:
        return [("self", value.__self__)]
    if kind is FunctionType:
        with suppress(ValueError):  # A variable that has no value yet.
            contents = [cell.cell_contents for cell in value.__closure__ or ()]
            return zip(value.__code__.co_freevars, contents, strict=True)
    return ()
