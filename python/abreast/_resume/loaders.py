"""The loaders of a run, each with a cursor, and the iterator that the script is given.

A loader may be a front for one that only the lead iterates. Such a front names the real loader in
its attribute `_abreast_source`, calls `iter()` on it once a pass, and takes one batch from it for
each that it gives, never ahead. The cursor then sits on the source, and after each batch the lead
tells the others where it stands, so that they can still save if the lead is lost.
"""

import pickle
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from abreast._compat.loaders import Begin, intercept
from abreast._resume import generators
from abreast._resume.checks.cycles import Activity, warn_if_cycled
from abreast._resume.cursor import Cursor
from abreast._resume.team import Team
from abreast._runtime.report import script_frame


class Batches:
    """What `iter(loader)` returns."""

    def __init__(
        self, name: str, loader: Any, source: Iterator[Any], owner: "Loaders | None" = None
    ) -> None:
        self.name, self.is_new = name, True
        self.before: Callable[[], None] | None = None
        self.after: Callable[[bool, Any], None] | None = None
        frame = script_frame()
        self.made_at = frame and (id(frame), frame.f_lasti)
        """The script's instruction that asked for this iterator, until a batch has been taken."""
        self._loader, self._source, self._owner = loader, source, owner

    def __iter__(self) -> "Batches":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        self.made_at, self.is_new = None, False
        if self.before:
            self.before()
        batch = self._owner.take(self, self._source) if self._owner else next(self._source, self)
        if self.after:
            self.after(batch is self, batch)
        if batch is self:
            raise StopIteration
        return batch


Drive = Callable[[Callable[[], Batches]], Iterator[Any]]
Reader = Callable[[Batches, Callable[[], Any]], Any]


class Loaders:
    def __init__(self, team: Team, frame: FrameType | None, activity: Activity) -> None:
        self.cursors: dict[str, Cursor] = {}
        self._team, self._frame, self._activity = team, frame, activity
        self._loaders: dict[str, Any] = {}
        self._first_begun: weakref.ref[Batches] | None = None
        self._undo: list[Callable[[], None]] = []
        self._fronted: list[str] = []
        self._told: dict[str, dict[str, Any]] = {}
        self._reader: Reader | None = None
        self._thread = threading.get_ident()
        self.read_by_threads: set[str] = set()

    def add(self, name: str, loader: Any, drive: Drive | None = None) -> None:
        """Follows `loader`. `drive` stands between `iter(loader)` and the script."""
        source = getattr(loader, "_abreast_source", loader)
        if any(cursor.loader is source for cursor in self.cursors.values()):
            return
        cursor = self.cursors[name] = Cursor(name, source, self._frame, self._activity)
        if source is not loader:
            self._fronted.append(name)

        def wrap(begin: Begin) -> Batches:
            batches = Batches(name, loader, begin(), self)
            if self.first_zipped_with(batches) is batches:
                self._first_begun = weakref.ref(batches)
            return batches

        def handle(begin: Begin) -> Iterator[Any]:
            return drive(partial(wrap, begin)) if drive else wrap(begin)

        self._loaders[name] = loader
        self._undo += [intercept(source, cursor.begin), intercept(loader, handle)]

    def take(self, batches: Batches, source: Iterator[Any]) -> Any:
        """The next batch, or `batches` itself at the end."""

        def take() -> Any:
            batch = next(source, batches)
            if batches.name in self._fronted:
                self.share()
            cursor = self.cursors[batches.name]
            if cache := cursor.ended_part:
                cursor.ended_part = None
                warn_if_cycled(batches, batches.name.removeprefix("script."), bool(cache.is_found))
            if batch is batches:
                raise StopIteration
            return batch

        if threading.get_ident() != self._thread:
            self.read_by_threads.add(batches.name)
        try:
            return self._reader(batches, take) if self._reader else take()
        except StopIteration:
            return batches

    @property
    def is_read_through(self) -> bool:
        return self._reader is not None

    @contextmanager
    def read_through(self, reader: Reader) -> Iterator[None]:
        """Meanwhile `reader` gets each request for a batch, and the call that would serve it."""
        self._reader = reader
        try:
            yield
        finally:
            self._reader = None

    def name_of(self, loader: object) -> str | None:
        return next((name for name, each in self._loaders.items() if each is loader), None)

    def adopt(self) -> None:
        """Follows the other DataLoaders in the script's variables, such as one for validation.

        They matter to training too: one with persistent processes draws a seed only the first time.
        """
        found: dict[str, Any] = {}
        for name, value in generators.variables(self._frame).items():
            found[f"script.{name}"] = value
            if type(value) in (dict, list, tuple) and len(value) <= 16:
                items = value.items() if type(value) is dict else enumerate(value)
                found.update((f"script.{name}.{key}", item) for key, item in items)
        loaders = {name: each for name, each in found.items() if issubclass(type(each), DataLoader)}
        # A front comes before its source, which must not be taken for a loader of its own.
        for name in sorted(loaders, key=lambda name: not hasattr(loaders[name], "_abreast_source")):
            if name not in self.cursors:
                self.add(name, loaders[name])

    def first_zipped_with(self, batches: Batches) -> Batches:
        """In `zip(other, loader)` a step begins when the other's batch is asked for."""
        first = self._first_begun() if self._first_begun else None
        if first is not None and first.made_at and first.made_at == batches.made_at:
            return first
        return batches

    def length(self, name: str) -> int | None:
        """How many batches a pass has, where that is known for certain."""
        loader = self.cursors[name].loader
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            return None
        try:
            return len(loader)
        except TypeError:
            return None

    def set_epoch(self, epoch: int) -> None:
        for cursor in self.cursors.values():
            cursor.epoch = epoch

    def states(self) -> dict[str, Any]:
        return {name: self._hearsay(name) or each.state() for name, each in self.cursors.items()}

    def generator_states(self, name: str) -> generators.States:
        told = self._hearsay(name)
        return told["generators"] if told else self.cursors[name].generators.states()

    def _hearsay(self, name: str) -> dict[str, Any] | None:
        return None if self.cursors[name].used else self._told.get(name)

    def load(self, name: str, state: dict[str, Any], *, next_pass: bool = False) -> None:
        if name in self.cursors:
            self.cursors[name].load(state, next_pass=next_pass)

    def share(self) -> bool:
        """Tells the others where the lead's own loaders stand. Returns whether there are any."""
        if not (self._fronted and self._team.has_others):
            return False
        news = {}
        if self._team.leads:
            for name in self._fronted:
                state = self.cursors[name].state()
                news[name] = _news(state, self._told.get(name))
                self._told[name] = state
        message = self._team.exchange(pickle.dumps(news), "sharing the loaders' positions")[0]
        if not self._team.leads:
            for name, (state, known) in pickle.loads(message).items():
                if known:
                    state["pass"]["journal"][:0] = _journal(self._told[name])
                self._told[name] = state
        return True

    def release(self) -> None:
        while self._undo:
            self._undo.pop()()
        for cursor in self.cursors.values():
            cursor.close()
        self._frame = None


def _journal(state: dict[str, Any] | None) -> list[Any]:
    return state["pass"]["journal"] if state and state["pass"] else []


def _news(state: dict[str, Any], told: dict[str, Any] | None) -> tuple[dict[str, Any], bool]:
    """`state` without the start of its journal, if the others know that; and whether they do."""
    old, new = _journal(told), _journal(state)
    if old and new and old[0] is new[0]:
        return {**state, "pass": {**state["pass"], "journal": new[len(old) :]}}, True
    return state, False
