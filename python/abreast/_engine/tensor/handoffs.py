"""Joins a large result that the script hands to a thread, a pool or a child process.

Only the script's own thread can enter a collective, so this is the last moment to do it.
"""

import functools
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from abreast._compat import patched
from abreast._compat.cpython import frame_at
from abreast._engine.grads import owned
from abreast._engine.tensor.joining import join
from abreast._engine.tensor.share import is_cut
from abreast._engine.world import dispatcher, kept_apart_by

# From a process to its arguments, a dataset, the one that this wraps, its tensors and each of them.
_MOST_DEPTH = 6
_MOST_ITEMS = 256
_MOST_OBJECTS = 4096


def join_reachable(*things: Any) -> None:
    """Joins the shares among `things`, and those that they refer to in a few steps."""
    if kept_apart_by() or not (dispatcher.cut_cells() or owned.has_unsent()):
        return
    seen: dict[int, Any] = {}
    for _ in range(_MOST_DEPTH + 1):
        things = tuple({id(t): t for t in things if id(t) not in seen}.values())
        seen.update((id(thing), thing) for thing in things)
        things = tuple(islice((part for t in things for part in _parts(t)), _MOST_OBJECTS))
    cells = {t._cell.number: t._cell for t in seen.values() if is_cut(t) and t._rows is not None}
    for number in sorted(cells):
        join(cells[number])
    if any(map(owned.is_unsent, seen.values())):
        owned.give_up()


def _parts(thing: Any) -> Iterable[Any]:
    kind = type(thing)
    if issubclass(kind, Tensor | nn.Module | ModuleType | type):
        return ()
    if issubclass(kind, list | tuple | dict):
        return islice(thing.values() if issubclass(kind, dict) else thing, _MOST_ITEMS)
    if kind is FunctionType:
        return _used_by(thing)
    if kind is MethodType:
        return thing.__self__, thing.__func__
    if kind is functools.partial:
        return thing.func, thing.args, thing.keywords
    return _parts(vars(thing)) if kind.__dictoffset__ else ()


def _used_by(function: FunctionType) -> Iterator[Any]:
    yield from function.__defaults__ or ()
    yield from map(function.__globals__.get, function.__code__.co_names)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            continue  # The variable has no value yet.


def install() -> None:
    """It imports none of them: the executors refuse that once the main thread has ended."""
    for patch in (*patched.STARTS, *patched.HANDOFFS):
        patch.replace(functools.partial(_joining_first, hands_itself_over=patch in patched.STARTS))


def _joining_first(method: Any, hands_itself_over: bool) -> Any:
    @functools.wraps(method)
    def hand_over(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # What abreast starts, it starts on the lead alone.
        if not frame_at(1).f_globals.get("__name__", "").startswith("abreast."):
            join_reachable(self) if hands_itself_over else join_reachable(args, kwargs)
        return method(self, *args, **kwargs)

    return hand_over
