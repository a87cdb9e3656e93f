"""Refuses `optimizer=optimizer.state_dict()`: a copy, which training leaves behind.

Such a dict is fine where the script keeps it up to date and loads it, or where its object is saved
too or never changes. So it is refused only at a save that would lose something.
"""

import ast
import linecache
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from abreast._compat.modules import is_state_dict
from abreast._compat.optimizers import SCALERS_KEY
from abreast._errors import CheckpointError
from abreast._resume import generators
from abreast._resume.checks import samples
from abreast._resume.checks.forgotten import has_no_memory, saved_with
from abreast._resume.position import has_state
from abreast._resume.source import called, statements_around
from abreast._runtime.report import script_frames

_TELLING_KEYS = {"param_groups", "last_epoch", SCALERS_KEY}


class _Copy(NamedTuple):
    name: str
    copy: dict[Any, Any]
    source: Any
    stamp: str


class Copies:
    def __init__(self, named: Mapping[str, Any]) -> None:
        self._copies: list[_Copy] = []
        written = set(_written_as_copies())
        for name, value in named.items():
            if not (isinstance(value, dict) and value):
                continue
            if name in written or is_state_dict(value) or _TELLING_KEYS & value.keys():
                sources = [each for each in _stateful() if _is_state_of(each, value)]
                if sources and not any(_is_saved(each, named) for each in sources):
                    # A model's dict shares its tensors, so only loading it is left to the script.
                    is_loaded = isinstance(sources[0], nn.Module) and name not in written
                    if not (is_loaded and _script_loads_states()):
                        self._copies.append(_Copy(name, value, sources[0], _stamp(value)))

    def refuse_stale(self) -> None:
        for name, copy, source, stamp in self._copies:
            is_kept_up = not isinstance(source, nn.Module) and _stamp(copy) != stamp
            if (
                not (is_kept_up or has_no_memory(source, 1))
                and _stamp(source.state_dict()) != stamp
            ):
                raise CheckpointError(
                    f"cannot save `{name}`: it is the `state_dict()` of a {type(source).__name__}, "
                    "and not that object\n"
                    "  cause: a resumed run would restore the dict, and start the object afresh\n"
                    f"hint: pass the object itself, as in `{name}={name}`"
                )


def _written_as_copies() -> Iterator[str]:
    for frame in script_frames()[:3]:
        for statement in statements_around(frame)[-1:]:
            for node in ast.walk(statement):
                if isinstance(node, ast.keyword) and called(node.value) == "state_dict":
                    yield node.arg or ""


def _script_loads_states() -> bool:
    files = {frame.f_code.co_filename for frame in script_frames()[:3]}
    return any("load_state_dict(" in line for file in files for line in linecache.getlines(file))


def _stateful() -> Iterator[Any]:
    for frame in script_frames()[:3]:
        for value in generators.variables(frame).values():
            inner = value if type(value) is dict else generators.attributes_of(value)
            for each in (value, *inner.values()):
                if has_state(type(each)):
                    yield each


def _is_state_of(source: Any, copy: dict[Any, Any]) -> bool:
    state = source.state_dict()
    return isinstance(state, dict) and state.keys() == copy.keys() and _stamp(state) == _stamp(copy)


def _is_saved(source: Any, named: Mapping[str, Any]) -> bool:
    saved = saved_with(named.values()).values()
    if not isinstance(source, nn.Module):
        return any(each is source for each in saved)
    weights = {id(w) for each in saved if isinstance(each, nn.Module) for w in each.parameters()}
    return all(id(weight) in weights for weight in source.parameters())


def _stamp(state: Any) -> str:
    if isinstance(state, Mapping):
        return str({key: _stamp(value) for key, value in state.items()})
    if isinstance(state, list | tuple):
        return str([_stamp(item) for item in state])
    if isinstance(state, Tensor):
        return str(samples.digest(state))
    return repr(state) if isinstance(state, int | float | str) else ""
