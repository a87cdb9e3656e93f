"""DataLoader's own iterators, made to start in mid-pass without loading the samples before it.

The batches and the draws are the same as without that.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader

from abreast._compat.checks import expect_members, expect_parameters, relied_on

with relied_on():
    from torch.utils.data._utils.worker import _IterableDatasetStopIteration
    from torch.utils.data.dataloader import (
        _MultiProcessingDataLoaderIter,
        _SingleProcessDataLoaderIter,
    )

    expect_members(DataLoader, "_index_sampler _iterator")
    expect_members(
        _MultiProcessingDataLoaderIter,
        """_base_seed _get_data _index_sampler _next_data _next_index _num_workers _task_info
        _try_put_index _worker_queue_idx_cycle _workers_status""",
    )
    expect_parameters(_MultiProcessingDataLoaderIter._process_data, "self data worker_idx")
    expect_parameters(_MultiProcessingDataLoaderIter._reset, "self loader first_iter")


class _Altered:
    """A loader with some attributes replaced, for an iterator to read."""

    def __init__(self, loader: DataLoader[Any], **replaced: Any) -> None:
        vars(self).update(replaced, _loader=loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def in_process(loader: DataLoader[Any], watch: Callable[[Any], Any], skip: int) -> Iterator[Any]:
    """An indexed dataset's batches after the first `skip`, with indices from `watch(sampler)`."""
    indices = watch(loader._index_sampler)
    iterator = _SingleProcessDataLoaderIter(_Altered(loader, _index_sampler=indices))
    _skip_indices(iterator, skip)
    return iterator


def _skip_indices(iterator: Any, count: int) -> None:
    with suppress(StopIteration):
        for _ in range(count):
            iterator._next_index()


def end_persistent_processes(loader: Any) -> Any:
    """Returns the seed that they had, or None if the loader has none."""
    iterator, loader._iterator = loader._iterator, None
    return None if iterator is None else iterator._base_seed


class Position(Protocol):
    seed: Any
    """That of the processes, or None until it is drawn."""
    turn: int
    """The process that gives the next batch."""


class Processes(_MultiProcessingDataLoaderIter):
    """Loader processes that keep their `position` up to date, and start from it."""

    position: Position

    def __init__(self, loader: DataLoader[Any], start: Any, skip: int | None) -> None:
        """`start` is the `worker_init_fn`. Unless `skip` is None, they go on in mid-pass, after
        so many of the sampler's batches."""
        self._skip = skip
        # Processes that go on from an earlier run must not cost a draw that the first ones did.
        repeats = {"generator": torch.Generator(), "_index_sampler": ()}
        replaced = {} if self.position.seed is None else repeats
        super().__init__(_Altered(loader, worker_init_fn=start, **replaced))

    def watch(self, sampler: Any) -> Any:
        """What a pass is to take its indices from."""
        raise NotImplementedError

    def receive(self, data: Any, process: int) -> Any:
        """The batch in what a process has sent, or `self` if there is none."""
        raise NotImplementedError

    def drop_batches(self, count: int) -> None:
        with suppress(StopIteration):
            for _ in range(count):
                self._next_data()

    def begin_pass(self, loader: DataLoader[Any]) -> None:
        self._reset(loader)

    def take_prefetched(self) -> Iterator[tuple[int, Any]]:
        """Each process and what it has sent, for all that was asked of them and not handed out."""
        for index in sorted(self._task_info):
            process = self._task_info[index][0]
            while len(self._task_info[index]) == 1 and self._workers_status[process]:
                arrived, data = self._get_data()
                self._task_info[arrived] += (data,)
                if isinstance(data, _IterableDatasetStopIteration):
                    self._workers_status[data.worker_id] = False
            yield process, self._task_info.pop(index)[-1]

    @property
    def _base_seed(self) -> Any:
        return self.position.seed

    @_base_seed.setter
    def _base_seed(self, drawn: Any) -> None:
        if self.position.seed is None:
            self.position.seed = drawn

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._index_sampler = self.watch((loader._loader if first_iter else loader)._index_sampler)
        super()._reset(loader, first_iter)

    def _try_put_index(self) -> None:
        # The first call comes after the sampler has been opened and before any work is given out.
        skip, self._skip = self._skip, None
        if skip is not None:
            _skip_indices(self, skip)
            for _ in range(self.position.turn):
                next(self._worker_queue_idx_cycle)
        super()._try_put_index()

    def _process_data(self, data: Any, worker_idx: int) -> Any:
        self.position.turn = (worker_idx + 1) % self._num_workers
        return self.receive(super()._process_data(data, worker_idx), worker_idx)

    def _next_data(self) -> Any:
        while (batch := super()._next_data()) is self:
            pass
        return batch
