"""Notices a cycle that caches: it reads a loader once, and then repeats the batches it has kept.

Of a pass that was taken up in its middle, it has kept only the rest.
"""

import dis
import inspect
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from abreast._compat.cpython import frame_at
from abreast._resume import generators
from abreast._resume.checks import WRAP_IT, warn
from abreast._resume.checks.readers import is_read_by
from abreast._runtime.report import is_in_package, script_line
from abreast._values.nested import leaves

Activity = Callable[[], object]
_Variable = tuple[CodeType, str]


class Cache:
    """Watches the code that reads one pass for a container that grows with every batch.

    A step of several batches fills one too, and so does a prefetcher. But the first empties it once
    they are trained on, and the second stops at a few.
    """

    def __init__(self, activity: Activity, is_found: bool | None = None) -> None:
        self.is_found = is_found
        """None until a step has shown it."""
        self._is_watching = is_found is None
        self._activity, self._stamp = activity, activity()
        self._lengths: dict[_Variable, int] = {}
        self._given = 0
        self._kind: object = None

    def ask(self) -> None:
        if not self._is_watching:
            return
        if not self._given:
            self._lengths = {key: len(each) for key, each in _containers()}
        elif self._stamp is None or self._stamp != self._activity():
            was = self._lengths
            self._lengths = {
                key: len(each)
                for key, each in _containers()
                if len(each) > was.get(key, len(each)) and self._ends_with_batch(each, key[0])
            }
            has_all = any(now - was[key] == self._given for key, now in self._lengths.items())
            self.is_found, self._is_watching = True, not (has_all or self.is_found)
        if not self._lengths:
            self.is_found = self._is_watching = False

    def give(self, batch: Any) -> None:
        if self._is_watching:
            self._given, self._kind, self._stamp = self._given + 1, _kind(batch), self._activity()

    def may_be_empty(self) -> bool:
        """Whether a reader that is given no batch at all might loop over nothing for ever."""
        return self.is_found or (self.is_found is None and 0 in self._lengths.values())

    def _ends_with_batch(self, container: Any, code: CodeType) -> bool:
        """An iterator may keep what it has made of a batch. Other code also keeps its results."""
        kind = _kind(next(reversed(container.values() if type(container) is dict else container)))
        return kind == self._kind or (_is_iterator(code) and type(kind) is tuple and kind != ())


def warn_if_cycled(batches: object, name: str, is_cached: bool) -> None:
    """A pass that began in its middle has ended."""
    if is_cached or is_read_by(itertools.cycle, batches):
        warn(
            f"a cycle over `{name}` lacks its batches from before the stop, so it repeats "
            f"others\n  at {script_line()}\nhint: {WRAP_IT}, the cycle too"
        )


def _kind(batch: Any) -> object:
    """What a batch shares with its copies, on any device."""
    shapes = (leaf.shape for leaf in leaves(batch) if hasattr(type(leaf), "shape"))
    return next((tuple(shape) for shape in shapes if isinstance(shape, tuple)), type(batch))


def _containers() -> Iterator[tuple[_Variable, Any]]:
    """Those of the readers that are now asking for a batch, unless they are only written to."""
    frame: FrameType | None = frame_at()
    while frame := frame and frame.f_back:
        code = frame.f_code
        is_reader = _is_iterator(code) or "StopIteration" in code.co_names
        if is_reader and not is_in_package(code.co_filename):
            own = generators.own_variables(frame)
            for name, value in {**generators.attributes_of(own.get("self")), **own}.items():
                if type(value) in (list, tuple, dict, deque) and name in _used_again(code):
                    yield (code, name), value


def _is_iterator(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_GENERATOR) or code.co_name == "__next__"


@lru_cache(256)
def _used_again(code: CodeType) -> set[str]:
    """The variables and attributes that `code` loads in more than one place."""
    loads = [each.argval for each in dis.get_instructions(code) if "LOAD_" in each.opname]
    names = [name for each in loads for name in (each if type(each) is tuple else [each])]
    return {name for name in names if type(name) is str and names.count(name) > 1}
