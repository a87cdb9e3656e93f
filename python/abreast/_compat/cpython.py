"""CPython's private parts."""

import ctypes
import gc
import sys


def set_on_builtin_type(kind: type, name: str, value: object) -> None:
    """Python refuses to. But pickles would name a subclass, and extensions would not know it."""
    assert sys.implementation.name == "cpython"
    (members,) = gc.get_referents(vars(kind))
    members[name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def is_being_imported(names: dict[str, object]) -> bool:
    """Whether an `import` is running the module with these globals."""
    return getattr(names.get("__spec__"), "_initializing", False)
