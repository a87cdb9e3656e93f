"""Follows the passes over one loader, and takes one up again where a checkpoint left it.

A cursor sits on the loader that does the real loading, and knows nothing of steps or workers.

| Loader                         | How it gets back to its position                     |
|--------------------------------|------------------------------------------------------|
| DataLoader, indexed dataset    | The sampler is replayed; no skipped sample is loaded |
| A stream with a `state_dict`   | That state is loaded                                 |
| Any other stream or iterable   | It is replayed, and the batches are thrown away      |
"""

import copy
import inspect
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from abreast._compat.loader_iterators import end_persistent_processes
from abreast._compat.loaders import Begin, iterates_as_dataloader, stop_if_loading
from abreast._resume import generators, iterators
from abreast._resume.checks.cycles import Activity, Cache
from abreast._resume.journal import Journal
from abreast._resume.position import Position, has_state
from abreast._runtime.report import note, script_frame


class Pass:
    """The iterator of one pass. Its source can be exchanged under the script's hands."""

    def __init__(self, cursor: "Cursor", begin: Begin) -> None:
        self.cursor, self.begin = cursor, begin
        self.source: Iterator[Any] = iter(())
        self.position = Position()
        self.epoch = cursor.epoch
        self.open = True
        self.skipped = 0
        self.cache = Cache(cursor.activity)
        frame = script_frame()
        self.in_generator = bool(frame and frame.f_code.co_flags & inspect.CO_GENERATOR)

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Any:
        if self.epoch != self.cursor.epoch:
            self.cursor.spans_epochs = True
        self.cache.ask()
        try:
            batch = next(self.source)
        except StopIteration:
            if self.open and self.skipped:
                self.cursor.ended_part = self.cache
                if self.position.batches == self.skipped and self.cache.may_be_empty():
                    self.cursor.begin_again(self)
                    return next(self)
            self.open = False
            raise
        except Exception:
            self.position.batches += 1  # A script that goes on will not be given this one again.
            raise
        self.cache.give(batch)
        self.position.batches += 1
        return batch


class Cursor:
    def __init__(self, name: str, loader: Any, frame: FrameType | None, activity: Activity) -> None:
        self.name, self.loader, self.activity = name, loader, activity
        self.epoch: int | None = None
        """The epoch that the script is in; the run keeps it up to date."""
        self.spans_epochs = False
        """Whether the script has been seen to carry a pass over from one epoch to the next."""
        self.used = False
        """Whether this worker has done any loading."""
        self.ended_part: Cache | None = None
        """Set when a pass ends that was taken up in its middle."""
        self._was_cached: bool | None = False
        self.generators = self._find_generators()
        self._frame = frame
        self._passes: list[weakref.ref[Pass]] = []
        self._resumed: Position | None = None
        self._stock = iterates_as_dataloader(loader) and not isinstance(
            loader.dataset, IterDataPipe
        )
        """Whether the loader's iterators may be stood in for."""
        self._process_count = loader.num_workers if self._stock else 0
        self._persistent = self._stock and loader.persistent_workers
        self._pool: iterators.Processes | None = None
        self._pool_position = Position()
        if self._persistent:
            self._pool_position.seed = end_persistent_processes(loader)
        elif not self._stock and getattr(loader, "persistent_workers", False):
            note(f"`{name}` has its own `__iter__`, so draws in its processes are not saved")

    def _find_generators(self) -> generators.Generators:
        loader = self.loader
        if not isinstance(loader, DataLoader):
            return generators.held_by(loader=loader)
        parts = ("generator", "dataset", "sampler", "batch_sampler", "collate_fn")
        return generators.held_by(**{part: getattr(loader, part) for part in parts})

    def begin(self, begin: Begin) -> Pass:
        """Stands in for `iter(loader)`."""
        self.used = True
        self.generators = self._find_generators()
        earlier = self._open_passes()
        if self._persistent:  # Its passes share one iterator, so a new one ends the others.
            for other in earlier:
                other.open = False
        new = Pass(self, begin)
        resumed, self._resumed = self._resumed, None
        if resumed is None:
            self._open(new, self._fresh_position())
        else:
            self._rejoin(new, resumed)
        self._passes = [weakref.ref(each) for each in (*earlier, new)]
        return new

    def begin_again(self, ended: Pass) -> None:
        """Gives a whole pass to a cycle that has been left with no batch, and would spin."""
        ended.skipped = 0
        self._open(ended, self._fresh_position())

    def _open_passes(self) -> list[Pass]:
        return [each for ref in self._passes if (each := ref()) is not None and each.open]

    def _fresh_position(self) -> Position:
        position = Position(
            batch_size=getattr(self.loader, "batch_size", None), process_count=self._process_count
        )
        if self._pool is not None:
            self._pool.settle()
        if self._persistent:
            position.seed = self._pool_position.seed
            position.processes = dict(self._pool_position.processes)
            position.processes_at_start = dict(position.processes)
        return position

    def _open(self, opened: Pass, position: Position) -> None:
        watched = generators.of_script(self._frame)
        watched.update(self.generators)
        journal = Journal(watched, replay=position.journal)
        position.journal, opened.position = journal.entries, position
        stream = self._stream()
        if self._pool is not None:
            self._pool.restart(self.loader, position, journal)
            opened.source = self._pool
        elif self._process_count:
            opened.source = pool = iterators.Processes(self.loader, position, journal)
            self._pool = pool if self._persistent else None
        elif stream is None:
            opened.source = iterators.in_process(self.loader, position, journal)
        elif has_state(stream):
            if position.streams:
                stream.load_state_dict(position.streams[0])
            opened.source = opened.begin()
        else:
            opened.source = _Replayed(opened.begin, journal, position.batches)
        if self._persistent:
            self._pool_position = position

    def _stream(self) -> Any:
        """What gives the samples in an order of its own, or None for an indexed dataset."""
        if not self._stock:
            return self.loader
        return self.loader.dataset if isinstance(self.loader.dataset, IterableDataset) else None

    def _rejoin(self, opened: Pass, saved: Position) -> None:
        position = self._fitted(saved)
        opened.skipped, opened.cache = position.batches, Cache(self.activity, self._was_cached)
        # The replay draws, but the draws were made before and must not count twice.
        everything = generators.of_script(self._frame)
        everything.update(self.generators)
        states = everything.states()
        self._open(opened, position)
        everything.restore(states)
        orders = {saved.first_indices, position.first_indices} - {None}
        if len(orders) > 1 and position.batch_size == saved.batch_size:
            note(
                f"`{self.name}` does not repeat the order it had before the stop, so the rest of "
                "this pass has other samples. Has its dataset changed, or does its sampler keep "
                "state that no generator holds?",
                key=object(),
            )

    def _fitted(self, saved: Position) -> Position:
        """The saved position for the loader as it is now, which the user may have changed."""
        position = replace(saved, first_indices=None)
        old, new = saved.batch_size, getattr(self.loader, "batch_size", None)
        if old and new and old != new:
            position.batches, position.batch_size = saved.batches * old // new, new
            note(
                f"`{self.name}` had batches of {old} and now has batches of {new}; it goes on from "
                f"sample {position.batches * new} of its pass"
            )
        if saved.process_count != self._process_count:
            note(
                f"`{self.name}` had num_workers={saved.process_count} and now has "
                f"{self._process_count}, so its augmentation, and a stream's order, will differ"
            )
            position = Position(position.batches, position.batch_size, journal=position.journal)
            position.process_count = self._process_count
        return position

    def close(self) -> None:
        """Ends persistent processes now; the garbage collector would wait seconds for each."""
        pool, self._pool, self._frame = self._pool, None, None
        if pool is not None:
            stop_if_loading(pool)

    def state(self) -> dict[str, Any]:
        """Where the loader stands, in plain values that will not change."""
        passes = self._open_passes()
        if self._pool is not None and not passes:
            self._pool.settle()
        pool = self._pool_position
        state = {
            "generators": self.generators.states(),
            "spans_epochs": self.spans_epochs,
            "seed": pool.seed,
            "processes": dict(pool.processes),
            "pass": None,
        }
        if passes:
            current = passes[-1]
            state["pass"] = position = current.position.to_state()
            stream = self._stream()
            if not self._process_count and position["batches"] and has_state(stream):
                position["streams"] = {0: copy.deepcopy(stream.state_dict())}
            state["is_cached"] = current.cache.is_found
            state["older_passes"] = len(passes) - 1
            # Whether the script, started again, will ask for this pass in order to go on with it.
            state["goes_on"] = (
                current.epoch == self.epoch or self.spans_epochs or current.in_generator
            )
        return state

    def load(self, state: dict[str, Any], *, next_pass: bool = False) -> None:
        """Goes back to a state.

        A pass that was open goes on in the iterator that the script holds, if it has made one as
        it did before, or else in the next one. `next_pass` insists on the next.
        """
        self.generators = self._find_generators()
        self.generators.restore(state["generators"])
        self.spans_epochs, self._resumed = state["spans_epochs"], None
        if self._persistent:
            self._pool = None
            self._pool_position = Position(seed=state["seed"], processes=dict(state["processes"]))
        if state["pass"] is None:
            return
        position = Position(**Position(**state["pass"]).to_state())  # The state stays as it is.
        self._was_cached = state.get("is_cached", False)
        held = self._open_passes()[state["older_passes"] :]
        if held and not next_pass:
            self._rejoin(held[0], position)
        elif next_pass or state["goes_on"]:
            self._resumed = position


class _Replayed:
    """The batches of any iterable, from the one after `skip` on."""

    def __init__(self, begin: Begin, journal: Journal, skip: int) -> None:
        self._pull = partial(journal.pull, journal.pull(begin).__next__)
        with suppress(StopIteration):
            for _ in range(skip):
                self._pull()

    def __iter__(self) -> "_Replayed":
        return self

    def __next__(self) -> Any:
        return self._pull()
