"""Copies state at every boundary, in a time that does not grow with a history of losses."""

import copy
from collections import deque
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

_SCALARS = {int, float, bool, str, bytes, type(None)}
_LONG = 128
_TAIL = 4
"""The last entries of a history may still be filled in, as is the row of an epoch."""


class Rewritten(Exception):
    """A history's old entries have changed, so its copy is not to be trusted."""


def snapshot(value: Any) -> Any:
    """A deep copy that is quick for the values that state usually holds."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if isinstance(value, Tensor):
        return value if is_lazy(value) else value.detach().clone()
    if kind in (list, tuple):
        return kind(value if _SCALARS.issuperset(map(type, value)) else map(snapshot, value))
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, item in value.items():
            copied[key] = snapshot(item)
        return copied
    if kind is deque:
        return deque(map(snapshot, value), value.maxlen)
    return copy.deepcopy(value)


class _History:
    """A long list or dict. Once it is seen to grow, only its new entries are copied."""

    def __init__(self, live: Any) -> None:
        self.live, self._first_length = live, len(live)
        self._old: list[Any] = []
        self._holds = 0
        self._is_rewritten = False

    def hold(self) -> Any:
        self._holds += 1
        # At every doubling, so that a list which is no history is soon found out at little cost.
        if len(self.live) < len(self._old) or not (self._holds.bit_count() > 1 or self._is_kept()):
            self._is_rewritten, self._old = True, []
        if self._is_rewritten or len(self.live) == self._first_length:
            return snapshot(self.live)
        newest = islice(reversed(self._entries()), len(self.live) - len(self._old))
        new = [snapshot(entry) for entry in newest][::-1]
        self._old += new[:-_TAIL]
        return _Held(self, len(self._old), new[-_TAIL:])

    def _entries(self) -> Any:
        return self.live.items() if isinstance(self.live, dict) else self.live

    def _is_kept(self) -> bool:
        return len(self.live) >= len(self._old) and all(map(_same, self._old, self._entries()))

    def as_it_was(self, length: int, tail: list[Any]) -> Any:
        if len(self._old) != length or not self._is_kept():
            raise Rewritten
        if type(self.live) is list:
            return self._old + tail
        whole = copy.copy(self.live)
        whole.clear()
        whole.update(dict(self._old + tail))
        return whole


@dataclass
class _Held:
    history: _History
    length: int
    tail: list[Any]


class Snapshots:
    """Successive copies of one state. Only the newest can be read, with `read`."""

    def __init__(self) -> None:
        self._histories: dict[int, _History] = {}

    def take(self, state: Any) -> Any:
        known, self._histories = self._histories, {}

        def take(value: Any) -> Any:
            if not (type(value) is list or isinstance(value, dict)):
                return snapshot(value)
            if len(value) < _LONG:
                return _map(take, value)
            history = self._histories[id(value)] = known.get(id(value)) or _History(value)
            return history.hold()

        return take(state)


def read(taken: Any) -> Any:
    if type(taken) is _Held:
        return taken.history.as_it_was(taken.length, taken.tail)
    return _map(read, taken) if type(taken) is list or isinstance(taken, dict) else taken


def _map(function: Any, container: Any) -> Any:
    if type(container) is list:
        return [function(item) for item in container]
    mapped = copy.copy(container)
    for key, item in container.items():
        mapped[key] = function(item)
    return mapped


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.layout is torch.strided and torch.equal(a, b)
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b)
    if isinstance(a, dict):
        return len(a) == len(b) and all(map(_same, a.items(), b.items()))
    if isinstance(a, list | tuple | deque):
        return len(a) == len(b) and all(map(_same, a, b))
    try:
        return bool(a == b)
    except (RuntimeError, ValueError):  # A dataclass that holds arrays.
        return False
