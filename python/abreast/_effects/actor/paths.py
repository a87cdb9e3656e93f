"""Calls that make, move or remove files and folders happen once."""

import fcntl
import os
import pathlib
import shutil
import sys
import tempfile
from typing import Any

from abreast._effects.actor import callers, ledger

_OF_OS = """mkdir makedirs rmdir removedirs remove unlink rename renames replace link symlink mkfifo
    truncate chmod chown utime"""
_OF_SHUTIL = "copy copy2 copyfile copytree move rmtree make_archive unpack_archive"


def prepare() -> None:
    for owner, names in ((os, _OF_OS), (shutil, _OF_SHUTIL)):
        for name in names.split():
            ledger.replace(owner, name, on_paths)
    for name in ("flock", "lockf"):
        ledger.replace(fcntl, name, _lock)
    # It has kept the plain `unlink` as an argument's default.
    closer = tempfile._TemporaryFileCloser  # type: ignore[attr-defined]
    method = getattr(closer, "cleanup", closer.close)
    method.__defaults__ = *method.__defaults__[:-1], os.unlink


def follow_os_in_pathlib() -> None:
    """Before Python 3.11, `pathlib` keeps the functions that `os` and `io` had at its import."""
    if sys.version_info < (3, 11):
        accessor = pathlib._NormalAccessor  # type: ignore[attr-defined]
        for name in vars(accessor).keys() & {*_OF_OS.split(), "stat"}:
            setattr(accessor, name, staticmethod(getattr(os, name)))
        accessor.open = open


def absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))  # noqa: PTH100


def on_paths(plain: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For any function whose job is told by the paths among its arguments."""
    if (site := ledger.here()) is None:
        return plain(*args, **kwargs)
    given = (*args, *kwargs.values())
    paths = tuple(absolute(p) for p in given if isinstance(p, str | os.PathLike))
    # A descriptor's number differs by worker, and may be that of a worker's own copy.
    is_own = any(kwargs.get(name) is not None for name in ("dir_fd", "src_dir_fd", "dst_dir_fd"))
    if is_own or (paths and all(map(callers.is_left_alone, paths))):
        return plain(*args, **kwargs)
    return ledger.act(site, paths, lambda: plain(*args, **kwargs))


def _lock(plain: Any, file: Any, /, *args: Any) -> Any:
    """The lead holds it for all. Otherwise they would wait for one another, inside and outside."""
    site = ledger.here()
    if site is not None:
        descriptor = file if isinstance(file, int) else file.fileno()
        is_own = callers.is_left_alone(os.path.realpath(f"/proc/self/fd/{descriptor}"))
        site = None if is_own else site
    return ledger.act(site, args, lambda: plain(file, *args))
