"""Makes a sampler or a stream repeat its draws, so that a pass can be replayed up to a position.

Such a source may draw at any moment, from generators that dropout uses too. So each pull from it
is watched, and where it draws from a generator that has moved since its own last draw, that
generator's state is noted. An ordinary shuffle needs a single note.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from abreast._resume.generators import Generators, States
from abreast._runtime.report import note

T = TypeVar("T")

MAX_ENTRIES = 20_000

Entry = tuple[int, str, bytes]
"""The number of a pull, a generator's name, and its state before that pull."""


class Journal:
    def __init__(self, generators: Generators, replay: Iterable[Entry] = ()) -> None:
        self.entries: list[Entry] = []
        self._generators = generators
        self._pulls = 0
        self._before: States = {}
        self._left: States = {}
        self._replay: dict[int, States] = defaultdict(dict)
        for pull, name, state in replay:
            self._replay[pull][name] = state

    def pull(self, source: Callable[[], T]) -> T:
        """Calls `source`; in a replay, with the generators as they were at this pull."""
        self._open()
        try:
            return source()
        finally:
            self._close()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Inside a pull: a part whose draws a replay does not make."""
        self._close()
        try:
            yield
        finally:
            self._open()

    def _open(self) -> None:
        self._generators.restore(self._replay.pop(self._pulls, {}))
        self._before = self._generators.states()

    def _close(self) -> None:
        for name, after in self._generators.states().items():
            if after != self._before[name]:
                if self._before[name] != self._left.get(name):
                    self._note(name, self._before[name])
                self._left[name] = after
        self._pulls += 1

    def _note(self, name: str, state: bytes) -> None:
        if len(self.entries) < MAX_ENTRIES:
            self.entries.append((self._pulls, name, state))
        else:
            note(
                f"the loader and the training step take turns to draw from `{name}`, and this "
                f"pass is too long to record it all: resumed after batch {MAX_ENTRIES}, its "
                "samples will differ. Give the sampler or stream a generator of its own"
            )
