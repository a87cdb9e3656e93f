"""The object that the script iterates in place of its loader, and that is like it in all else."""

import copy
from collections.abc import Iterator
from functools import cache
from typing import Any, Protocol

from torch.utils.data import DataLoader

from abreast._compat.loaders import is_intercepted
from abreast._engine import join_reachable
from abreast._runtime.report import note, script_line


class Loading(Protocol):
    """A way to get a loader's batches to all workers."""

    source: Any
    """The loader that does the loading. It is iterated once a pass, and never ahead."""
    spread: bool

    def begin(self) -> Iterator[Any]: ...


class Front:
    __slots__ = ()
    _abreast_original: Any
    _abreast_loading: Loading

    @property
    def _abreast_source(self) -> Any:
        """Where `abreast.resume` sets the position."""
        return self._abreast_loading.source

    def __iter__(self) -> Iterator[Any]:
        if _is_bypassed_by_resume(self):
            note(
                "`abreast.resume` follows the bare loader, so `abreast.loader` has no effect at "
                f"{script_line()}; write `loader = abreast.loader(loader)` before `abreast.resume`"
            )
            return iter(self._abreast_original)
        join_reachable(self._abreast_original)  # The lead reads the data without the others.
        return self._abreast_loading.begin()

    def __copy__(self) -> Any:
        return _wrap(copy.copy(self._abreast_original), self._abreast_loading.spread)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _wrap, (self._abreast_original, self._abreast_loading.spread)


class _Proxy(Front):
    """The front of an iterable that is no DataLoader."""

    __slots__ = ("__weakref__", "_abreast_loading", "_abreast_original")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._abreast_original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._abreast_original, name, value)

    def __len__(self) -> int:
        return len(self._abreast_original)

    def __bool__(self) -> bool:
        return bool(self._abreast_original)


def front_for(original: Any, loading: Loading) -> Front:
    """A DataLoader's front is of a subclass, and has the very same attribute dictionary."""
    if isinstance(original, DataLoader):
        front: Front = object.__new__(_subclass(type(original)))  # type: ignore[arg-type]
        object.__setattr__(front, "__dict__", vars(original))
    else:
        front = _Proxy()
    object.__setattr__(front, "_abreast_original", original)
    object.__setattr__(front, "_abreast_loading", loading)
    return front


@cache
def _subclass(kind: type) -> type[Front]:
    members = {
        "__slots__": ("_abreast_original", "_abreast_loading"),
        "__module__": kind.__module__,
        # Libraries rebuild a loader as `type(loader)(dataset, ...)`.
        "__new__": lambda _, *args, **kwargs: kind(*args, **kwargs),
    }
    return type(kind.__name__, (Front, kind), members)


def _is_bypassed_by_resume(front: Front) -> bool:
    """Whether checkpoints are saved between the original's batches, which all must then load."""
    return is_intercepted(front._abreast_original) and not is_intercepted(front)


def _wrap(original: Any, spread: bool) -> Any:
    """Pickled loaders name this function, so it stays here though it must import upward."""
    import abreast

    return abreast.loader(original, spread=spread)
