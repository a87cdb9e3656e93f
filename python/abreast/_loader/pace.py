"""Says so, once, when a run spends most of its time waiting for batches."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from abreast._runtime.report import note, script_line

_MIN_BATCHES = 5
_MIN_WAIT_SECONDS = 0.5
_LIMITING_SHARE = 0.5


class Pace:
    """Times one loader. The first batch of a pass, which pays for its start, is left out."""

    def __init__(self, remedy: Callable[[], str]) -> None:
        self._remedy = remedy
        self._batches, self._waited, self._elapsed = 0, 0.0, 0.0
        self._last: float | None = None

    def new_pass(self) -> None:
        self._last = None

    def timed(self, load: Callable[[], Any]) -> Any:
        asked = perf_counter()
        batch = load()
        now = perf_counter()
        if self._last is not None:
            self._count(now - asked, now - self._last)
        self._last = now
        return batch

    def _count(self, waited: float, elapsed: float) -> None:
        self._batches += 1
        self._waited += waited
        self._elapsed += elapsed
        if self._batches < _MIN_BATCHES or self._waited < _MIN_WAIT_SECONDS:
            return
        if (share := self._waited / self._elapsed) > _LIMITING_SHARE:
            line = script_line()
            note(
                f"the loader limits this run: {share:.0%} of the time at {line} is spent waiting "
                f"for batches ({1e3 * self._waited / self._batches:.1f} ms each); {self._remedy()}",
                key=("slow loader", line),
            )
        self._batches, self._waited, self._elapsed = 0, 0.0, 0.0
