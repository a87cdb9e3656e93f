"""This process's place in its run, as the launcher described it."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING

from abreast._native import cluster
from abreast._runtime.board import Activity, showing

if TYPE_CHECKING:
    import torch


@dataclass
class Place:
    rank: int
    workers: int
    device: str | None
    """`cpu` or `cuda` where the launcher chose; None under plain `python`."""
    job: cluster.Rank | None = None
    """Set if the launcher is not abreast's own, but torchrun, MPI, Slurm or Ray."""
    process: int = field(default_factory=os.getpid)
    """The worker's own process. One that it forks inherits the place, and is no worker."""
    thread: threading.Thread | None = None
    """The thread that has joined the job."""
    is_known: bool = False
    """Whether the script has asked for its rank, and so may differ from worker to worker."""
    seed: int | None = None
    """The seed that `abreast run` has given the script."""
    seed_request: str | None = None
    """A script that exits with this text and a seed is started again with that seed."""


@cache
def place() -> Place:
    device = os.environ.get("ABREAST_DEVICE")
    # With no rank beside it, ABREAST_WORKERS is the user's default for `abreast run -n`.
    if "ABREAST_RANK" in os.environ:
        count = int(os.environ.get("ABREAST_WORKERS", "1"))
        return Place(int(os.environ["ABREAST_RANK"]), count, device)
    if job := cluster.current():
        return Place(job.rank, job.size, device, job)
    return Place(0, 1, device)


def script_thread() -> threading.Thread:
    """The thread that runs the script, in step with the other workers'.

    It is the main one, unless a launcher runs the script as a function in another, as Ray does.
    """
    thread = place().thread
    return thread if thread and thread.is_alive() else threading.main_thread()


@dataclass(frozen=True)
class Machine:
    """The workers of a job that share this one's machine."""

    ranks: Sequence[int]
    name: str
    """Known to them all, and to no other job."""


_machine: Machine | None = None


def settle_among(ranks: Sequence[int], name: str) -> None:
    global _machine
    _machine = Machine(ranks, name)


def machine() -> Machine:
    """Under `abreast run` alone it has every worker, and no name."""
    return _machine or Machine(range(workers()), "")


def rank() -> int:
    return place().rank


before_paths_part: set[Callable[[], None]] = set()
"""Each is called when the script asks for its rank, until it takes itself out."""


def rank_for_the_script() -> int:
    """This worker's number, from 0. A script seldom needs it: see `abreast.once`.

    From this call on, abreast must allow for workers that take different paths. Each then loads
    its own batches, unless `abreast.loader` is used, and has its own process id and temporary
    names.
    """
    place().is_known = True
    for hook in [*before_paths_part]:
        hook()
    return place().rank


def workers() -> int:
    """How many workers run the script; 1 under plain `python`. `-n auto` may lower it."""
    return place().workers


def go_on_with(workers: int) -> None:
    """From here on, the run has only its first so many workers."""
    place().workers = workers


def device() -> "torch.device":
    """The device that this worker computes on: its own GPU, or the CPU."""
    import torch

    return torch.device(place().device or ("cuda" if torch.cuda.is_available() else "cpu"))


alone_now: list[None] = []
"""An entry for each `alone` that is open."""


@contextmanager
def alone() -> Iterator[None]:
    """Marks code that this worker runs without the others, so nothing in it may wait for them.

    It holds for the whole process, since such code may start threads and loader processes.
    """
    alone_now.append(None)
    try:
        with showing(Activity.ALONE):
            yield
    finally:
        alone_now.pop()


def is_alone() -> bool:
    """Whether this worker is inside `alone`."""
    return bool(alone_now)
