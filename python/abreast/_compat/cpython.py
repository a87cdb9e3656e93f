"""CPython's private parts."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from functools import cache


def set_on_builtin_type(kind: type, name: str, value: object) -> None:
    """Python refuses to. But pickles would name a subclass, and extensions would not know it."""
    assert sys.implementation.name == "cpython"
    (members,) = gc.get_referents(vars(kind))
    members[name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def is_being_imported(names: dict[str, object]) -> bool:
    """Whether an `import` is running the module with these globals."""
    return getattr(names.get("__spec__"), "_initializing", False)


def move_count(counter: "enumerate[object]", by: int) -> bool:
    """Adds to the count of an `enumerate`, even one that waits for its item. False if it can't.

    There is no setter, and one cannot be stepped behind a generator that is running. A subclass in
    its place would miss those that were made earlier, or through another name.
    """
    if can_move := _counts_can_be_moved():
        _count_in(counter).value += by
    return can_move


def _count_in(counter: object) -> ctypes.c_ssize_t:
    """The first field of the C object, which is read once the item has come."""
    return ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)


@cache
def _counts_can_be_moved() -> bool:
    """Tries it on a counter of our own, whose start no other field would hold by chance."""
    start = 0x5EED_C0DE

    def items() -> Iterator[None]:
        _count_in(probe).value += 1
        yield None

    probe = enumerate(items(), start)
    is_found = sys.implementation.name == "cpython" and _count_in(probe).value == start
    return is_found and next(probe)[0] == start + 1
