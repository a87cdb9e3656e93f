"""Changes a type that is written in C, which Python itself refuses to do."""

import ctypes
import gc
import sys


def set_on_builtin_type(kind: type, name: str, value: object) -> None:
    """A subclass would not do: pickles name it, and extensions test for the very type."""
    assert sys.implementation.name == "cpython"
    (members,) = gc.get_referents(vars(kind))
    members[name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))
