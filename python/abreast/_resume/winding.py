"""`run.batches`: winds any iterable to where it was, by taking its items once more.

The loaders behind it go back to where they stood at its first item, and a journal repeats its
draws. A loader whose batches nothing on the way looks at or keeps gives blanks instead, and then
jumps to its position.
"""

import gc
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from types import GeneratorType
from typing import Any, Generic, TypedDict, TypeVar, cast

from abreast._resume.generators import Generators
from abreast._resume.journal import Entry, Journal
from abreast._resume.loaders import Batches, Loaders

T = TypeVar("T")

_BLIND = {zip, enumerate, itertools.islice, itertools.chain, itertools.zip_longest}
_BLIND |= {tuple, type(iter(())), getattr(itertools, "batched", tuple)}
_INERT = (int, type, type(None), range, type(iter(range(0))), itertools.count)


class Wound(TypedDict):
    """All that is needed to wind the iterable again. The fields are part of the format."""

    journal: list[Entry]
    replayed: dict[str, Any]
    """The loaders that are read again, with their states at the first item."""
    skipped: dict[str, list[int]]
    """The loaders that give blanks, each with the requests at which a pass of it ended."""


class Wrapped(Generic[T]):
    """What `run.batches` returns. Each loop over it is a new pass, as with a loader."""

    def __init__(self, iterable: Iterable[T], follow: Callable[[Iterator[T]], Iterator[T]]) -> None:
        self._iterable, self._follow = iterable, follow
        self._own: Iterator[T] | None = None

    def __len__(self) -> int:
        return len(cast(Sized, self._iterable))

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[T]:
        return self._own or WrappedPass(iter(self._iterable), self._follow)

    def __next__(self) -> T:
        self._own = iter(self)
        return next(self._own)


class WrappedPass(Generic[T]):
    """It is followed from its first item on, as only then is it known which epoch it is in."""

    def __init__(self, source: Iterator[T], follow: Callable[[Iterator[T]], Iterator[T]]) -> None:
        self._source, self._follow = source, follow
        self.followed: Iterator[T] | None = None

    def __iter__(self) -> "WrappedPass[T]":
        return self

    def __next__(self) -> T:
        if self.followed is None:
            self.followed = self._follow(self._source)
        return next(self.followed)


class Winder:
    """Takes the items of one pass, and keeps what it would need to take them again."""

    def __init__(
        self, source: Iterator[Any], loaders: Loaders, watched: Generators, read: set[str]
    ) -> None:
        """`read` names the loaders that `source` has already taken batches from."""
        self._source, self._loaders = source, loaders
        self._unread, is_blind = _unread_loaders(source, loaders)
        self._watched = Generators() if is_blind else watched
        self._journal = Journal(self._watched)
        loaders.share()
        self._origin = loaders.states()
        self._replayed = read - self._unread.keys()
        self._requests = dict.fromkeys(self._unread, 0)
        self._ends: dict[str, list[int]] = {name: [] for name in self._unread}
        self._is_winding = False

    def __iter__(self) -> "Winder":
        return self

    def __next__(self) -> Any:
        with self._loaders.read_through(self._take):
            return self._journal.pull(partial(next, self._source))

    def _take(self, batches: Batches, take: Callable[[], Any]) -> Any:
        name = batches.name
        if name not in self._unread or self._unread[name] not in (None, id(batches)):
            self._replayed.add(name)
            return take()
        self._requests[name] += 1
        ends = self._ends.setdefault(name, [])
        with self._journal.aside():
            if self._is_winding:
                if self._requests[name] in ends:
                    raise StopIteration
                return None
            try:
                return take()
            except StopIteration:
                ends.append(self._requests[name])
                raise

    def state(self) -> Wound:
        self._replayed |= self._loaders.read_by_threads  # They read between our requests too.
        return Wound(
            journal=list(self._journal.entries),
            replayed={
                name: self._origin[name] for name in sorted(self._replayed & {*self._origin})
            },
            skipped={name: list(ends) for name, ends in self._ends.items()},
        )

    def wind(self, saved: Wound, count: int) -> int:
        """Takes `count` items and drops them. Returns how many there were."""
        for name, state in saved["replayed"].items():
            self._loaders.load(name, state)
        self._origin.update(saved["replayed"])
        self._replayed.update(saved["replayed"])
        self._journal = Journal(self._watched, replay=saved["journal"])
        self._ends = {name: list(ends) for name, ends in saved["skipped"].items()}
        self._is_winding = True
        try:
            return sum(1 for _ in itertools.islice(self, count))
        finally:
            self._is_winding = False


def _unread_loaders(source: object, loaders: Loaders) -> tuple[dict[str, int | None], bool]:
    """The loaders whose batches `source` only hands on, each with its iterator's `id` if it has one
    yet; and whether it does nothing else. Any kind of iterator that is not known here may look."""
    found: list[tuple[str, int | None]] = []
    is_blind, left = True, [source]
    while left:
        each = left.pop()
        if type(each) is Batches:
            found.append((each.name, id(each)))
        elif name := loaders.name_of(each):
            found.append((name, None))
        elif type(each) in _BLIND:
            left += gc.get_referents(each)
        elif (shown := _behind_progress_bar(each)) is not None:
            left.append(shown)
        elif not isinstance(each, _INERT):
            is_blind = False
    names = [name for name, _ in found]
    unread = {name: at for name, at in found if names.count(name) == 1 and (at or is_blind)}
    return unread, is_blind and len(unread) == len(found)


def _behind_progress_bar(iterator: object) -> object:
    frame = iterator.gi_frame if type(iterator) is GeneratorType else None
    if frame and str(frame.f_globals.get("__name__")).startswith("tqdm."):
        return getattr(frame.f_locals.get("self"), "iterable", None)
    return None
