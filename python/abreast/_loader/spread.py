"""`spread=True`: each worker loads some rows of every batch.

All workers run the sampler, so the order is the plain script's. Each sample is loaded from a seed
of its own, which does not depend on who loads it. The workers then swap samples and each collates
the whole batch, since collation, such as padding, may need all rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from abreast._compat.loaders import iterates_as_dataloader, pin_memory
from abreast._engine import loading_a_part
from abreast._errors import AbreastError
from abreast._loader import reach
from abreast._loader.company import in_company, leads
from abreast._loader.pace import Pace
from abreast._loader.packing import CannotSend, is_lazy, pack, unpack
from abreast._native import comm
from abreast._runtime.place import alone, rank, workers
from abreast._runtime.report import script_line
from abreast._transport import connect
from abreast._transport.outcome import Outcome, first_problem
from abreast._values import generators

_KEPT_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


def why_not_spread(loader: Any) -> str | None:
    if not isinstance(loader, DataLoader):
        return f"a {type(loader).__name__} is no DataLoader"
    if isinstance(loader.dataset, IterableDataset):
        return "the rows of a stream cannot be loaded separately"
    if loader.batch_sampler is None:
        return "with `batch_size=None` the dataset gives whole batches"
    if not iterates_as_dataloader(loader):
        return f"{type(loader).__name__} iterates in its own way"
    return None


@dataclass
class _Order:
    """One batch to load, of which this worker takes `rows`."""

    indices: list[Any]
    seed: int
    rows: range | None
    """None if no other worker takes any."""


@dataclass
class _Part:
    """The samples of some rows, packed as one array, which crosses between processes quickly."""

    order: _Order
    packed: torch.Tensor


class _Orders:
    """The batch sampler of the inner loader."""

    def __init__(self, batches: Any) -> None:
        self.batches = batches
        self.seeds = torch.Generator()
        self.divide = True

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[_Order]:
        return self._orders(iter(self.batches), self.divide)

    def _orders(self, batches: Iterator[Any], divide: bool) -> Iterator[_Order]:
        of_pass = int(
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=self.seeds)
        )
        for number, batch in enumerate(batches):
            indices = list(batch)
            rows = range(rank(), len(indices), workers()) if divide and workers() > 1 else None
            yield _Order(indices, _mix(of_pass, number), rows)


class _Samples(Dataset[Any]):
    """The dataset of the inner loader. To a `worker_init_fn` it shows the user's attributes."""

    _abreast_dataset: Any
    _collate: Any

    def __init__(self, dataset: Any, collate: Any) -> None:
        vars(self).update(_abreast_dataset=dataset, _collate=collate)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._abreast_dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._abreast_dataset, name, value)

    def __len__(self) -> int:
        return len(self._abreast_dataset)

    def __getitems__(self, order: _Order) -> Any:
        """A `_Part`, or the batch itself if this worker loads it alone."""
        if order.rows is None:
            return self._abreast_batch(order, {})
        with self._seeding() as seed:
            samples = [self._sample(order, row, seed) for row in order.rows]
        try:
            return _Part(order, torch.frombuffer(bytearray(pack(samples)), dtype=torch.uint8))
        except CannotSend as reason:
            raise _cannot_spread(str(reason)) from None

    def _abreast_batch(self, order: _Order, loaded: dict[int, Any]) -> Any:
        """Collates the batch, having loaded the rows that nobody else has."""
        with self._seeding() as seed:
            rows = range(len(order.indices))
            samples = [loaded[r] if r in loaded else self._sample(order, r, seed) for r in rows]
            seed(order.seed)
            return self._collate(samples)

    def _sample(self, order: _Order, row: int, seed: Any) -> Any:
        seed(_mix(order.seed, row))
        if fetch := getattr(self._abreast_dataset, "__getitems__", None):
            return fetch([order.indices[row]])[0]
        return self._abreast_dataset[order.indices[row]]

    @contextmanager
    def _seeding(self) -> Iterator[Any]:
        """Gives a function that seeds every generator in reach, and puts them all back after."""
        near = reach.things((self._abreast_dataset, self._collate))
        found = [thing for thing in near if generators.is_generator(thing.value)]
        found = [thing for thing in found if generators.is_usable(thing.value)]
        salts = [_mix(thing.path) for thing in found]
        states = [(thing.value, generators.state_of(thing.value)) for thing in found]

        def seed(value: int) -> None:
            for thing, salt in zip(found, salts, strict=True):
                generators.seed(thing.value, value ^ salt)

        try:
            yield seed
        finally:
            generators.swap_states(states)


class Spread:
    spread = True

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.samples = _Samples(loader.dataset, loader.collate_fn)
        self._orders = _Orders(loader.batch_sampler)
        options = {name: getattr(loader, name) for name in _KEPT_OPTIONS}
        self.source: DataLoader[Any] = DataLoader(
            self.samples,
            batch_sampler=self._orders,  # type: ignore[arg-type]
            collate_fn=_as_it_is,
            **options,
        )
        self.pace = Pace(lambda: f"raise `num_workers` (now {loader.num_workers} a worker)")
        self._last_state: bytes | None = None

    def begin(self) -> Iterator[Any]:
        # The seeds follow the script's generator without drawing from it, which would change the
        # order. If that has not moved since the last pass, they go on from where they were.
        state = generators.state_of(self.source.generator or torch.default_generator)
        if state != self._last_state:
            self._orders.seeds.manual_seed(_mix(state))
        self._last_state = state
        data = reach.things(self.samples._abreast_dataset)
        self._orders.divide = in_company() and not any(is_lazy(thing.value) for thing in data)
        self.pace.new_pass()
        return _Pass(self, iter(self.source), self._orders.divide)


class _Pass:
    def __init__(self, spread: Spread, parts: Iterator[Any], divided: bool) -> None:
        self._spread, self._parts, self._divided = spread, parts, divided

    def __iter__(self) -> "_Pass":
        return self

    def __len__(self) -> int:
        return len(self._spread.source)

    def __next__(self) -> Any:
        if self._divided and in_company():
            return self._spread.pace.timed(self._together)
        own = next(self._parts)
        return self._collated(own, [own])

    def _together(self) -> Any:
        link, tag = connect(), "loading a batch in parts"
        with alone(), loading_a_part():
            own = Outcome.of(lambda: next(self._parts))
        parcels: list[comm.Parcel] = []
        message = pack(own, parcels if len(set(leads(link))) == 1 else None)
        messages, outcomes, problem = link.exchange(message, tag), [], ""
        try:
            outcomes = [own if r == link.rank else unpack(m) for r, m in enumerate(messages)]
        except Exception as error:
            problem = f"worker {link.rank} cannot unpickle it ({error!r})"
        if problem := first_problem(link, problem, tag):
            raise _cannot_spread(problem)
        return self._collated(own.value, [outcome.result() for outcome in outcomes])

    def _collated(self, own: Any, parts: list[Any]) -> Any:
        if not isinstance(own, _Part):
            return own
        loaded: dict[int, Any] = {}
        for part in parts:
            loaded.update(zip(part.order.rows or (), unpack(part.packed.numpy()), strict=True))
        batch = self._spread.samples._abreast_batch(own.order, loaded)
        pins = self._spread.source.pin_memory and torch.accelerator.is_available()
        return pin_memory(batch) if pins else batch


def _as_it_is(loaded: Any) -> Any:
    return loaded


def _mix(*values: Any) -> int:
    """63 bits that depend on all of `values`, and are the same in every process."""
    return int.from_bytes(blake2b(repr(values).encode(), digest_size=8).digest(), "little") >> 1


def _cannot_spread(why: str) -> AbreastError:
    return AbreastError(
        f"abreast.loader cannot spread the loading at {script_line()}\n"
        f"  cause: a sample cannot be sent to the other workers, as {why}\n"
        "hint: leave out `spread=True`, or let the dataset give tensors, arrays and plain data"
    )
