"""The default way to load: the lead of each machine runs the loader for all on it.

Starting a pass and taking a batch are both steps of the same kind. The lead makes the call alone,
then sends what came of it and what it changed. So after each step all workers are where the plain
script would be. If the first batch cannot be sent, every worker loads for itself instead.
"""

import math
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader

from abreast._errors import AbreastError
from abreast._loader import upload
from abreast._loader.changes import Watch
from abreast._loader.company import in_company, leads
from abreast._loader.pace import Pace
from abreast._loader.packing import CannotSend, pack, unpack
from abreast._loader.reach import Path
from abreast._loader.spread import why_not_spread
from abreast._native import comm
from abreast._runtime import record
from abreast._runtime.place import alone
from abreast._runtime.report import note, script_line
from abreast._transport import connect
from abreast._transport.outcome import Outcome, first_problem
from abreast._values.generators import swap_states


class LoadedByLead:
    spread = False

    def __init__(
        self,
        source: Any,
        start: Callable[[], Iterator[Any]] | None = None,
        on_giving_up: Callable[[], None] = lambda: None,
    ) -> None:
        self.source, self.on_giving_up = source, on_giving_up
        self.start = start or (lambda: iter(source))
        self.pace = Pace(lambda: _remedy(source))
        self.unshared: set[Path] = set()
        self.given_up = False
        self.uploads = upload.Uploads()

    def begin(self) -> Iterator[Any]:
        if self.given_up or not in_company():
            return self.start()
        return _Pass(self)


def _remedy(source: Any) -> str:
    if not isinstance(source, DataLoader):
        return "load in the background, as a DataLoader with `num_workers` does"
    remedy = f"raise `num_workers` (now {source.num_workers})"
    if why_not_spread(source) is None:
        remedy += ", or let all workers load with `abreast.loader(loader, spread=True)`"
    return remedy


class _Pass:
    def __init__(self, loading: LoadedByLead) -> None:
        self._loading = loading
        self._iterator: Iterator[Any] | None = None
        """The real iterator, on the workers that load."""
        self._shared = True
        self._steps = 0
        self._rewind: list[tuple[Any, Any]] | None = []
        """The states that undo the steps so far, while they can be undone."""
        loading.pace.new_pass()
        self._step(self._start, "starting a pass over a loader")

    def __iter__(self) -> "_Pass":
        return self

    def __len__(self) -> int:
        return len(self._loading.source)

    def __next__(self) -> Any:
        if self._shared and in_company():
            return self._loading.pace.timed(self._next_together)
        if self._iterator is None:
            self._catch_up("its iterator was handed to another thread or process")
            self._shared = False
        return self._take()

    def _next_together(self) -> Any:
        batch = self._step(self._take, "loading a batch")
        if upload.pays(link := connect()):
            self._loading.uploads.begin(batch, link)
        return batch

    def _start(self) -> None:
        self._iterator = self._loading.start()

    def _take(self) -> Any:
        assert self._iterator is not None
        return next(self._iterator)

    def _step(self, call: Callable[[], Any], tag: str) -> Any:
        link = connect()
        lead = leads(link)[link.rank]
        parcels: list[comm.Parcel] = []
        outcome, resolved, message, problem = None, None, b"", ""
        waiting = record.Spending(record.Phase.DATA)
        if lead == link.rank:
            with waiting:
                outcome, message, problem = self._load(call, parcels, leads(link).count(lead) > 1)
        message = link.exchange(message, tag)[lead]
        if lead != link.rank and message:
            try:
                outcome, changes, seconds = unpack(message)
                waiting.loaded_elsewhere(seconds)
                resolved = changes.resolve(self._loading.source)
            except Exception as error:
                problem = f"worker {link.rank} cannot unpickle it ({error!r})"
        if problem := first_problem(link, problem, tag):
            return self._give_up(problem, outcome if lead == link.rank else None, call)
        if resolved is not None:
            moved = resolved.apply()
            self._rewind = None if resolved.edits or self._steps > 0 else moved
        self._steps += 1
        assert outcome is not None
        return outcome.result()

    def _load(
        self, call: Callable[[], Any], parcels: list[comm.Parcel], has_followers: bool
    ) -> tuple[Outcome | None, bytes, str]:
        """The lead's part of a step: its outcome, and a message or else a problem."""
        source, began = self._loading.source, perf_counter()
        watch = Watch(source, self._loading.unshared, at_start=self._steps < 2)
        if self._steps == 0 and watch.sees_lazy_tensor():
            return None, b"", "its data is a tensor that is not in the host's memory"
        with alone():
            outcome = Outcome.of(call)
        if not has_followers:
            return outcome, b"", ""
        pins = upload.LARGE_BYTES if self._loading.uploads.is_sending else math.inf
        pins = pins if getattr(source, "pin_memory", False) is True else 0
        try:
            news = outcome, watch.changes(parcels), perf_counter() - began
            return outcome, pack(news, parcels, pins=pins), ""
        except CannotSend as reason:
            return outcome, b"", str(reason)

    def _give_up(self, problem: str, outcome: Outcome | None, call: Callable[[], Any]) -> Any:
        """Lets every worker load. `outcome` is this worker's, if it has made the call already."""
        link = connect()
        why = f"a batch cannot be sent to the other workers, as {problem}"
        if first_problem(link, "too late" if self._rewind is None else "", "loading a batch"):
            raise _too_late(why)
        note(f"every worker loads for itself at {script_line()}: {why}")
        self._shared, self._loading.given_up = False, True
        self._loading.on_giving_up()
        if outcome is not None:
            return outcome.result()
        if self._steps > 0:
            self._catch_up(why)
        return call()

    def _catch_up(self, why: str) -> None:
        """Starts the pass here as the lead did, though the script may have drawn since."""
        if self._rewind is None:
            raise _too_late(why)
        current = swap_states(self._rewind)
        self._start()
        swap_states(current)


def _too_late(why: str) -> AbreastError:
    return AbreastError(
        f"abreast.loader cannot go on at {script_line()}\n"
        f"  cause: {why}\n"
        "hint: leave this loader unwrapped; every worker then loads it, with the same result"
    )
