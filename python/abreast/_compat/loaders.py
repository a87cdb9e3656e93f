"""DataLoader's private parts, and a way into `for batch in loader` that keeps the loader."""

import functools
from collections.abc import Callable, Iterator
from inspect import unwrap
from typing import Any

from torch.utils.data import DataLoader

from abreast._compat.checks import expect_members, relied_on

__all__ = ["LoaderIterator", "pin_memory"]

with relied_on():
    from torch.utils.data._utils.pin_memory import pin_memory
    from torch.utils.data.dataloader import _BaseDataLoaderIter as LoaderIterator
    from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

    KEPT_ITERATOR = "_iterator"
    """The attribute in which a loader keeps its persistent processes."""
    expect_members(DataLoader, f"_get_iterator {KEPT_ITERATOR}")
    expect_members(_MultiProcessingDataLoaderIter, "_shutdown_workers")

Begin = Callable[[], Iterator[Any]]
Handler = Callable[[Begin], Iterator[Any]]

_handlers: dict[int, list[Handler]] = {}
_patched: set[type] = set()


def intercept(loader: Any, handler: Handler) -> Callable[[], None]:
    """Makes `iter(loader)` return `handler(begin)`, where `begin()` is what it did until now.

    Python looks `__iter__` up on the class, so that is patched; other instances, copies and
    pickles are unaffected. The caller keeps `loader` alive until it calls the returned undo.
    """
    _patch(type(loader))
    handlers = _handlers.setdefault(id(loader), [])
    handlers.append(handler)
    return functools.partial(handlers.remove, handler)


def is_intercepted(loader: Any) -> bool:
    return bool(_handlers.get(id(loader)))


def iterates_as_dataloader(loader: Any) -> bool:
    """Whether `loader` is a DataLoader whose class keeps torch's own iterators."""
    kind = type(loader)
    return (
        isinstance(loader, DataLoader)
        and unwrap(kind.__iter__) is unwrap(DataLoader.__iter__)
        and kind._get_iterator is DataLoader._get_iterator
    )


def _patch(kind: Any) -> None:
    if kind in _patched:
        return
    original = kind.__iter__

    @functools.wraps(original)
    def __iter__(self: Any) -> Iterator[Any]:
        begin: Begin = functools.partial(original, self)
        if type(self) is kind:  # Otherwise this is a subclass's call of `super().__iter__()`.
            for handler in _handlers.get(id(self), ()):
                begin = functools.partial(handler, begin)
        return begin()

    kind.__iter__ = __iter__
    _patched.add(kind)


def stop_if_loading(thing: object) -> None:
    """Asked to stop, a DataLoader's processes remove their temporary files."""
    if issubclass(type(thing), _MultiProcessingDataLoaderIter):
        thing._shutdown_workers()  # type: ignore[attr-defined]
