"""A script's own count of its batches, as in `for i, batch in enumerate(loader)`.

Scripts step their optimizer at every fourth `i`, or warm up by it, so a resumed pass must count on
from where it was.
"""

import ctypes
import gc
import re
import sys
from collections.abc import Iterator
from functools import cache
from types import GeneratorType
from typing import Any

from abreast._report import note, script_line


def wind_forward(iterator: object, count: int) -> None:
    """Called while the script's loop asks `iterator` for its first batch after `count` others."""
    line = script_line()
    if re.search(r"enumerate\(.*\.step\b", line):
        return  # It counts from `run.step`, though that may be 1 like a count that starts again.
    found = [each for each in gc.get_objects() if type(each) is enumerate]
    wound = [_advance(each, count) for each in found if _reads(each, iterator)]
    if (not any(wound) and "enumerate(" in line) or re.search(r"islice\(|zip\(range\(", line):
        note(
            f"{line} goes on from batch {count}, but its own count starts again; count in a dict "
            "that is passed to `abreast.resume`, or use `run.step`"
        )


def warn_of_cycle() -> None:
    if re.search(r"itertools\.cycle\(|in cycle\(", line := script_line()):
        note(
            f"{line}: `itertools.cycle` reads a loader only once, and no step can be saved after "
            "that; write `while True: yield from loader`"
        )


def _reads(reader: Any, iterator: object) -> bool:
    """Whether each item of `reader` is one item of `iterator`."""
    if reader is iterator:
        return True
    if type(reader) is enumerate:
        return _reads(reader.__reduce__()[1][0], iterator)
    if type(reader) is zip:
        return any(_reads(each, iterator) for each in reader.__reduce__()[1])
    # A progress bar is a generator, and if it is running then it is what asks for the batch.
    if type(reader) is not GeneratorType or not (reader.gi_running and reader.gi_frame):
        return False
    return str(reader.gi_frame.f_globals.get("__name__")).startswith(("tqdm.", "rich."))


def _advance(counter: Any, count: int) -> bool:
    start = counter.__reduce__()[1][1]
    # Any other start is the script's own way to count on.
    if start not in (0, 1) or not _counts_can_be_set():
        return False
    _count_in(counter).value += count
    return True


def _count_in(counter: object) -> ctypes.c_ssize_t:
    """`enumerate` has no setter, and cannot be stepped behind a progress bar that is running. Its
    count is the first field of the C object, and it reads that once the item has come."""
    return ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)


@cache
def _counts_can_be_set() -> bool:
    """Tries it on a counter of our own, whose start no other field would hold by chance."""
    start = 0x5EED_C0DE

    def items() -> Iterator[None]:
        _count_in(probe).value += 1
        yield None

    probe = enumerate(items(), start)
    is_found = sys.implementation.name == "cpython" and _count_in(probe).value == start
    return is_found and next(probe)[0] == start + 1
