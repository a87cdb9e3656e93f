"""Makes `for i, batch in enumerate(loader)` count on from where it was.

Scripts step their optimizer at every fourth `i`, or warm up by it. Python's `enumerate` has no
setter, and cannot be stepped behind a progress bar that is running. So while a resumed script finds
its way back to its batch, that name gives a subclass whose count can be moved.
"""

import builtins
import gc
import re
import threading
from collections.abc import Iterable
from typing import Any

from abreast._report import script_line
from abreast._resume.loaders import Batches, Loaders

_BUILTIN: Any = enumerate


class Counting(enumerate[Any]):
    def __new__(cls, iterable: Iterable[Any], start: int = 0) -> "Counting":
        self = super().__new__(cls, iterable, start)
        self.may_move = _may_move(start)
        return self

    may_move: bool
    skipped = 0

    def __next__(self) -> tuple[int, Any]:
        asking = vars(_thread).setdefault("asking", [])
        asking.append(self)
        try:
            count, item = super().__next__()
        finally:
            asking.pop()
        return count + self.skipped, item


_thread = threading.local()


def stand_in() -> None:
    if builtins.enumerate is _BUILTIN:
        vars(builtins)["enumerate"] = Counting


def stand_down() -> None:
    if builtins.enumerate is Counting:
        vars(builtins)["enumerate"] = _BUILTIN


def wind_forward(batches: Batches | None, count: int, loaders: Loaders) -> None:
    """Called while the script's loop asks `batches` for its first after `count` others."""
    asking = vars(_thread).get("asking", ())
    for counter in asking:
        counter.skipped = count if counter.may_move else 0
    if asking or not (batches and count):
        return
    # The script may have had Python's own under another name. That one is stepped, with blanks.
    holders = gc.get_referrers(batches)
    if tuples := [each for each in holders if type(each) is tuple]:
        holders += gc.get_referrers(*gc.get_referrers(*tuples))  # Through a `zip`.
    for each in [each for each in holders if type(each) is _BUILTIN]:
        source, start = each.__reduce__()[1]
        parts = source.__reduce__()[1] if type(source) is zip else (source,)
        if all(type(part) is Batches for part in parts) and batches in parts and _may_move(start):
            with loaders.read_through(lambda *_: None):
                for _ in range(count):
                    next(each)


def _may_move(start: int) -> bool:
    """Any other start is the script's own way to count on, and a saved count may be 1 too."""
    return start == 0 or (
        start == 1 and not re.search(r"enumerate\(.*,.*(\.step\b|\[)", script_line())
    )
