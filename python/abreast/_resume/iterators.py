"""A DataLoader's passes, with their draws journalled, so that one can start in its middle."""

import copy
import os
import signal
import zlib
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from abreast._compat import loader_iterators, patched
from abreast._native.store import obey_sigterm_only_from
from abreast._resume import generators
from abreast._resume.generators import States
from abreast._resume.journal import Journal
from abreast._resume.position import Position, has_state


@dataclass
class _Indices:
    """A loader's sampler, pulled through a journal."""

    sampler: Any
    position: Position
    journal: Journal

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        return self._pulls(self.journal.pull(partial(iter, self.sampler)))

    def _pulls(self, source: Iterator[Any]) -> Iterator[Any]:
        while (indices := self.journal.pull(partial(next, source, self))) is not self:
            if self.position.first_indices is None:
                with suppress(TypeError, OverflowError):  # Indices need not be numbers.
                    numbers = [indices] if isinstance(indices, int) else indices
                    self.position.first_indices = zlib.crc32(array("q", numbers))
            yield indices


def in_process(loader: DataLoader[Any], position: Position, journal: Journal) -> Iterator[Any]:
    """The batches of an indexed dataset from `position` on, loaded by this process."""
    watch = partial(_Indices, position=position, journal=journal)
    return loader_iterators.in_process(loader, watch, position.batches)


@dataclass
class _Report:
    """What a loader process sends along with each batch."""

    generators: States
    stream: Any
    ended: bool
    """There is no batch: the stream has run out, perhaps after some last draws."""


class Processes(loader_iterators.Processes):
    """Loader processes whose generators are recorded with each batch, and start as recorded."""

    position: Position

    def __init__(self, loader: DataLoader[Any], position: Position, journal: Journal) -> None:
        self.position, self._journal = position, journal
        self._streamed = isinstance(loader.dataset, IterableDataset)
        replay = self._streamed and not has_state(loader.dataset)
        if replay:
            position.processes = dict(position.processes_at_start)
        start = _Start(loader.worker_init_fn, dict(position.processes), dict(position.streams))
        skip = 0 if self._streamed else position.batches
        super().__init__(loader, start, skip if position.batches and not replay else None)
        if replay:
            self.drop_batches(position.batches)

    def restart(self, loader: DataLoader[Any], position: Position, journal: Journal) -> None:
        """Begins another pass with persistent processes."""
        self.position, self._journal = position, journal
        self.begin_pass(loader)

    def watch(self, sampler: Any) -> Any:
        return sampler if self._streamed else _Indices(sampler, self.position, self._journal)

    def receive(self, data: Any, process: int) -> Any:
        batch, report = data
        self.position.processes[process] = report.generators
        if report.stream is not None:
            self.position.streams[process] = report.stream
        return self if report.ended else batch

    def settle(self) -> None:
        """Takes in the batches prefetched for an abandoned pass, as they moved the generators."""
        for process, data in self.take_prefetched():
            if isinstance(data, tuple | list) and isinstance(data[-1], _Report):
                self.position.processes[process] = data[-1].generators


@dataclass
class _Start:
    """Runs in each loader process, in place of the script's `worker_init_fn`."""

    init: Callable[[int], None] | None
    states: dict[int, States]
    streams: dict[int, Any]
    script: int = field(default_factory=os.getpid)

    def __call__(self, process: int) -> None:
        # A scheduler signals all of a job's processes, and the script needs this one until it has
        # saved. Its own SIGTERM is how it shuts a loader down.
        signal.signal(signal.SIGUSR1, lambda *_: None)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        obey_sigterm_only_from(self.script)

        if self.init is not None:
            self.init(process)
        info = get_worker_info()
        assert info is not None

        def create_fetcher(
            create: Any, kind: int, dataset: Any, batched: bool, collate: Any, drop: bool
        ) -> Any:
            if dataset is not info.dataset:  # The dataset has a loader of its own inside.
                return create(kind, dataset, batched, collate, drop)
            found = generators.of_script(None)
            found.update(generators.held_by(dataset=dataset, collate=collate))
            found.restore(self.states.pop(process, {}))
            if process in self.streams:
                stream: Any = dataset
                stream.load_state_dict(self.streams.pop(process))
            return _Fetcher(create(kind, dataset, batched, collate, drop), found)

        patched.FETCHER.around(create_fetcher)


class _Fetcher:
    def __init__(self, fetcher: Any, found: generators.Generators) -> None:
        self._fetcher, self._generators = fetcher, found
        self._streamed = isinstance(fetcher.dataset, IterableDataset)
        self._stream = fetcher.dataset if self._streamed and has_state(fetcher.dataset) else None
        self._ended = False

    def fetch(self, indices: Any) -> tuple[Any, _Report]:
        try:
            batch = self._fetcher.fetch(indices)
        except StopIteration:
            if self._ended or not self._streamed:
                raise
            batch, self._ended = None, True
        # Copied, as another thread pickles the report while this one goes on.
        stream = None if self._stream is None else copy.deepcopy(self._stream.state_dict())
        return batch, _Report(self._generators.states(), stream, self._ended)
