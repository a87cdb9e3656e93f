"""Calls that make, move or remove files and folders happen once."""

import os
from typing import Any

from abreast._compat import patched
from abreast._effects.actor import callers, ledger


def prepare() -> None:
    for patch in patched.PATHS:
        patch.around(on_paths)
    patched.FILE_LOCKS.around(_lock)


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
