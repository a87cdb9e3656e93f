"""Carries to the other workers what loading changed on the lead, besides the batch.

A dataset may count its samples, draw from a generator of its own or reshuffle itself, and the
script may then read that. The lead looks at everything in reach before and after each step of its
loader, and sends the differences. An object's edits go all or not at all: half of them, such as a
shard's number without the shard, would be worse than none.
"""

from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch

from abreast._compat.tensors import version
from abreast._loader import reach
from abreast._loader.packing import CannotSend, is_lazy, pack, unpack
from abreast._loader.reach import Path
from abreast._native import comm
from abreast._runtime.report import note
from abreast._values import generators

# Longer containers are only checked for growth. Shuffles come as a pass starts, so then it is more.
_ITEMS_COMPARED = 4096
_ITEMS_COMPARED_AT_START = 100_000
_ARRAY_BYTES_PER_ITEM = 16
_MAX_EDIT_BYTES = 16 << 20
_ABSENT = object()


@dataclass
class Changes:
    states: dict[Path, Any]
    """The generators that moved."""
    edits: list[bytes]
    """For each object that changed, its packed edits."""

    def resolve(self, root: Any) -> "Resolved":
        """Finds here the things that changed on the lead, whose parcels must still be on offer."""
        found = Resolved([], [])
        for path, state in self.states.items():
            with suppress(LookupError):  # It is inside something that only the lead has.
                found.states.append((reach.follow(root, path), state))
        for packed in self.edits:
            with suppress(LookupError):
                found.edits.extend(unpack(packed, lambda path: reach.follow(root, path)))
        return found


class Resolved(NamedTuple):
    states: list[tuple[Any, Any]]
    edits: list[tuple[Any, Any]]

    def apply(self) -> list[tuple[Any, Any]]:
        """Makes the changes. Returns each generator that moved, with its old state."""
        for target, edit in self.edits:
            _apply(target, edit)
        return generators.swap_states(self.states)


class Watch:
    """A look at everything within reach of a loader, to compare with later."""

    def __init__(self, root: Any, unshared: set[Path], at_start: bool) -> None:
        """`unshared` holds the objects that only the lead keeps up to date, and is added to."""
        self._unshared = unshared
        self._limit = _ITEMS_COMPARED_AT_START if at_start else _ITEMS_COMPARED
        self._things = list(reach.things(root))
        self._looks = [_look(thing.value, self._limit) for thing in self._things]

    def sees_lazy_tensor(self) -> bool:
        return any(is_lazy(thing.value) for thing in self._things)

    def changes(self, parcels: list[comm.Parcel]) -> Changes:
        states: dict[Path, Any] = {}
        edits: dict[Path, list[tuple[Any, Any]]] = defaultdict(list)
        for (path, value, owner), before in zip(self._things, self._looks, strict=True):
            if before is None:
                continue
            if generators.is_generator(value):
                if (state := generators.state_of(value)) != before:
                    states[path] = state
            elif (edit := _edit(value, before)) is not None:
                edits[owner].append((value, edit))
        packed = (self._pack(owner, its, parcels) for owner, its in edits.items())
        return Changes(states, [each for each in packed if each is not None])

    def _pack(self, owner: Path, edits: list[Any], parcels: list[comm.Parcel]) -> bytes | None:
        if any(owner[: len(path)] == path for path in self._unshared):
            return None
        names = {id(thing.value): thing.path for thing in self._things}
        try:
            return pack(edits, parcels, names=names, max_bytes=_MAX_EDIT_BYTES)
        except CannotSend as reason:
            self._unshared.add(owner)
            note(
                f"`{'.'.join(map(str, owner))}` changes as it loads, and {reason}, so only the "
                "lead's stays up to date. The batches are right; to read its attributes, use "
                "`abreast.once`",
                key=("unshared", owner),
            )
            return None


class _Entries(NamedTuple):
    """An edit of a list, a dict or an object's attributes."""

    changed: dict[Any, Any]
    removed: list[Any]


def _look(value: Any, limit: int) -> Any:
    """Enough of `value` to see later how it has changed; None if it is not watched."""
    kind = type(value)
    if generators.is_generator(value):
        return generators.state_of(value)
    if reach.has_attributes(value):
        return dict(reach.attributes(value))
    if issubclass(kind, dict):
        return dict(value) if len(value) <= limit else len(value)
    if issubclass(kind, list | deque | set):
        return list(value) if len(value) <= limit else len(value)
    if issubclass(kind, torch.Tensor):
        return None if is_lazy(value) or value.is_inference() else version(value)
    if kind is np.ndarray and value.nbytes <= limit * _ARRAY_BYTES_PER_ITEM:
        return None if value.dtype.hasobject else value.tobytes()
    return None


def _edit(value: Any, before: Any) -> Any:
    """What `_apply` needs to repeat the change since `_look`; None if there was none."""
    if isinstance(value, torch.Tensor):
        return None if version(value) == before else value.detach()
    if isinstance(value, np.ndarray):
        return None if value.tobytes() == before else value.copy()
    if reach.has_attributes(value):
        return _difference(before, reach.attributes(value))
    if isinstance(before, int):
        return None if len(value) == before else _growth(value, before)
    if isinstance(value, dict):
        return _difference(before, value)
    if len(value) == len(before) and all(map(is_, value, before)):
        return None
    if isinstance(value, list):
        return _difference(dict(enumerate(before)), dict(enumerate(value)))
    return list(value)


def _difference(before: Mapping[Any, Any], now: Mapping[Any, Any]) -> _Entries | None:
    changed = {key: value for key, value in now.items() if before.get(key, _ABSENT) is not value}
    if not changed and len(now) == len(before):
        return None
    return _Entries(changed, [key for key in before if key not in now])


def _growth(value: Any, length: int) -> Any:
    if len(value) > length and isinstance(value, list):
        return _Entries(dict(enumerate(value[length:], length)), [])
    if len(value) > length and isinstance(value, dict):
        newest = list(islice(reversed(value.items()), len(value) - length))
        return _Entries(dict(reversed(newest)), [])
    return dict(value) if isinstance(value, dict) else list(value)


def _apply(target: Any, edit: Any) -> None:
    if isinstance(target, torch.Tensor):
        with torch.no_grad():
            target.copy_(edit)
    elif isinstance(target, np.ndarray):
        target[...] = edit
    elif not isinstance(edit, _Entries):
        target.clear()
        (target.extend if isinstance(target, list | deque) else target.update)(edit)
    elif isinstance(target, list):
        del target[len(target) - len(edit.removed) :]
        for index, item in edit.changed.items():
            target[index : index + 1] = [item]
    else:
        entries = vars(target) if reach.has_attributes(target) else target
        for key in edit.removed:
            entries.pop(key, None)
        for key, item in edit.changed.items():
            entries[key] = item
