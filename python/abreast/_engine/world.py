"""What one worker knows of its run, of the call and of the backward that it is in.

All of it is equal on all workers, but for `rank`.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from abreast._compat.autograd import graph_task
from abreast._compat.dispatch import is_dual, is_transforming
from abreast._native import steady, tracker
from abreast._runtime.place import is_alone, place

# A result up to this size is joined as soon as the script gets it. Reading a larger one is a
# collective, which every worker must then do; sparing small ones that makes logging safe.
SMALL_BYTES = 1 << 20


@dataclass(slots=True)
class Call:
    """The outermost call of a parallel model."""

    has_gradients: bool
    max_rows: int | None
    cuts: list[Any] = field(default_factory=list)
    """Where its batch has been cut."""
    diverged: dict[int, Tensor] = field(default_factory=dict)
    """Running statistics that `--batch-norm local` has updated from this worker's rows alone."""


@dataclass(slots=True)
class Backward:
    """One run of autograd's engine. A checkpoint may start another inside it."""

    stores: bool
    """Whether it adds to the `.grad` of every leaf that it reaches."""
    filling: dict[object, Any] = field(default_factory=dict)
    """For each dtype, device and owner, the bucket that takes the next gradient."""
    started: list[Any] = field(default_factory=list)
    """The buckets whose sums are under way."""
    unsummed: dict[int, Tensor] = field(default_factory=dict)
    """The weights to whose gradients each worker adds a term that it has computed whole."""


@dataclass(slots=True)
class World:
    """The run."""

    rank: int
    speeds: tuple[int, ...]
    """The workers' relative speeds, by which rows are divided."""
    explains: bool
    local_batch_norm: bool
    independent_draws: bool
    dispatcher: steady.Dispatcher = field(default_factory=steady.Dispatcher)
    traffic: Counter[str] = field(default_factory=Counter)
    """How many collectives of each kind there have been, and their bytes."""
    collectives: int = 0
    judgements: int = 0
    unused_rows: set[int] = field(default_factory=set)
    """The numbers of the optimizer state that the script can no longer reach on this worker."""
    forget_rows: Callable[[set[int]], None] | None = None
    summed_backwards: int = 0
    lone_backwards: int = 0
    """Those that have stored gradients with no word to the other workers, who may have had none."""
    bytes_elsewhere: int = 0
    """About how much optimizer state the other workers hold for this one."""
    has_chunks: bool = False
    """Whether any model has `max_rows`."""
    has_owners: bool = False
    """Whether any gradient has been meant for its weight's owners alone."""
    is_checking: bool = False
    """Whether the last call was one of those at which the workers compare all that they can."""
    state_source: int | None = None
    """After an error on some workers, the one that stopped first. Its state is the right one."""

    all_come: Callable[[int], bool] | None = None
    """As a found model has it, for a compiled graph whose weights are of no known model."""

    choices: dict[object, int | None] = field(default_factory=dict)
    """The dimensions that layers cut. Replaced, never cleared: a checkpoint's replay needs it."""

    # These say where the code is now, and are changed only through `within`.
    call: Call | None = None
    backward: Backward | None = None
    is_inside: bool = False
    """Whether the model's own code is running, forward or backward, and not the script's."""
    stays_whole: bool = False
    """Whether a module is running that must cut nothing."""
    is_in_function: bool = False
    """Whether the forward of a custom `autograd.Function` is running."""
    marks: Any = None
    """The whole tensors that the running layer is to work on by rows."""
    survey: Any = None
    """Notes what each module does, in a few calls."""
    chunk: int = 0
    """Which chunk of this worker's share is being computed."""
    is_recomputing: bool = False
    """Whether recorded operations are being run again, for a chunk."""

    @contextmanager
    def within(self, **changes: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in changes}
        self._change(changes)
        try:
            yield
        finally:
            self._change(before)

    def _change(self, changes: dict[str, Any]) -> None:
        for name, value in changes.items():
            setattr(self, name, value)
        is_steady = self.is_inside and not (self.stays_whole or self.marks or self.survey)
        self.dispatcher.set_context(self.chunk << 1 | self.is_inside, is_steady)

    def divide(self, rows: int, max_rows: int | None = None) -> tuple[int, ...]:
        """How many rows each worker takes or, with `max_rows`, each chunk of each worker."""
        shares = tracker.divide(rows, self.speeds)
        chunks = -(-max(shares) // max_rows) if max_rows else 1
        return tuple(n for share in shares for n in tracker.divide(share, [1] * chunks))


world = World(
    rank=place().rank,
    speeds=(1,) * place().workers,
    explains=os.environ.get("ABREAST_EXPLAIN") == "1",
    local_batch_norm=os.environ.get("ABREAST_BATCH_NORM") == "local",
    independent_draws=os.environ.get("ABREAST_DRAWS") == "independent",
)
dispatcher = world.dispatcher
os.register_at_fork(after_in_child=lambda: dispatcher.belong_here(False))

ALONE, OTHER_PROCESS, OTHER_THREAD, TRANSFORMED = "alone", "process", "thread", "transform"


def kept_apart_by() -> str | None:
    """Why the running code may not enter a collective; None if it may."""
    if is_alone():
        return ALONE
    if not dispatcher.is_here():
        if os.getpid() != place().process:
            return OTHER_PROCESS
        # Workers can't keep two threads in step, but they can wait for one thread's backward.
        return OTHER_THREAD if graph_task() == -1 else None
    return TRANSFORMED if is_transforming() or is_dual() else None


def has_split() -> bool:
    """Whether any work has been divided so far."""
    return dispatcher.cells_made > 0
