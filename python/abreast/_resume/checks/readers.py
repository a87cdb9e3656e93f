"""Finds the iterators through which the script is now asking for a batch."""

import gc
from types import GeneratorType


def is_read_by(kind: type, iterator: object) -> bool:
    return any(may_read(each, iterator) for each in gc.get_objects() if type(each) is kind)


def may_read(reader: object, iterator: object, depth: int = 6) -> bool:
    """A generator that is running is one through which the script now asks for a batch."""
    if reader is iterator or (type(reader) is GeneratorType and reader.gi_running):
        return True
    inner = gc.get_referents(reader) if depth else ()
    leading_on = (each for each in inner if type(each) is tuple or hasattr(type(each), "__next__"))
    return any(may_read(each, iterator, depth - 1) for each in leading_on)
