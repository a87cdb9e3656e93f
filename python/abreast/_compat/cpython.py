"""CPython's private parts."""

import _thread
import atexit
import ctypes
import gc
import os
import pathlib
import random
import runpy
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from abreast._compat.checks import expect_members, relied_on

with relied_on():
    frame_at, frames_of_threads = sys._getframe, sys._current_frames
    run_exit_handlers = atexit._run_exitfuncs
    wait_for_threads: Callable[[], None] = vars(threading)["_shutdown"]
    run_as_main: Callable[[str, bool], Any] = vars(runpy)["_run_module_as_main"]
    global_random: random.Random = vars(random)["_inst"]
    Environ = os._Environ
    _FileCloser: Any = vars(tempfile)["_TemporaryFileCloser"]
    FINDS_TEMPORARY_FOLDER: str = vars(tempfile)["_get_default_tempdir"].__name__

start_unlisted_thread = _thread.start_new_thread


def change_environment_to(kind: type[Any]) -> None:
    """Gives `os.environ`, to which many hold references, a subclass of `Environ`."""
    os.environ.__class__ = kind


def follow_patched_files() -> None:
    """Has the library call today's functions of `os` and `io`, where it has kept earlier ones."""
    with relied_on():
        method = getattr(_FileCloser, "cleanup", _FileCloser.close)
        method.__defaults__ = *method.__defaults__[:-1], os.unlink
        if sys.version_info < (3, 11):
            accessor = vars(pathlib)["_NormalAccessor"]
            for name, kept in [*vars(accessor).items()]:
                if getattr(getattr(os, name, None), "__wrapped__", accessor) is kept:
                    setattr(accessor, name, staticmethod(getattr(os, name)))
            accessor.open = open


def import_in_fork_server(module: str) -> None:
    """Adds to what multiprocessing's fork server will import, if it has yet to start."""
    from multiprocessing import forkserver

    with relied_on():
        modules = vars(forkserver)["_forkserver"]._preload_modules
    if module not in modules:
        modules.append(module)


def make_childless(popen: Any, **facts: Any) -> None:
    """Makes a `Popen` that was never started fit for use, as far as `facts` go."""
    expect_members(type(popen), "_child_created _sigint_wait_secs")
    vars(popen).update(facts, returncode=None, _sigint_wait_secs=0)


def has_child(popen: Any) -> bool:
    return popen._child_created


def open_log(handler: Any) -> None:
    """Opens the file of a logging handler that has put that off."""
    handler.stream = handler._open()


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
