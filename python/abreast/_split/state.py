"""What one worker knows about the call that it is in. Equal on all workers, but for `rank`."""

import os
import threading
from dataclasses import dataclass, field

import torch

from abreast._native import tracker
from abreast._place import place

# A result up to this size is joined as soon as the script gets it. Reading a larger one is a
# collective, which every worker must then do; sparing small ones that makes logging safe.
SMALL_BYTES = 1 << 20


@dataclass(slots=True)
class State:
    rank: int
    weights: tuple[int, ...]
    """The workers' relative speeds, by which rows are divided."""
    explains: bool
    local_batch_norm: bool
    independent_draws: bool
    thread: int = field(default_factory=threading.get_ident)
    """The thread whose calls are split. Workers can't keep two threads in step."""
    process: int = field(default_factory=os.getpid)
    in_call: bool = False
    max_rows: int | None = None
    """The most rows that a cut made in the running call may give to one chunk."""
    has_chunks: bool = False
    """Whether any model has `max_rows`."""
    chunk: int = 0
    """Which chunk of this worker's share is being computed; 0 but in a replay."""
    cuts_forbidden: int = 0
    """How many modules are running that were asked to stay whole."""
    trail: int = 0
    """A hash of the operations split so far."""
    is_checking: bool = False
    """Whether the last call was one of those at which the workers compare all that they can."""
    cells_made: int = 0

    def mark(self, digest: int) -> None:
        """Adds an operation to the trail."""
        if not self.chunk:
            self.trail = (self.trail * 31 + digest) & 0xFFFFFFFF

    def divide(self, rows: int) -> tuple[int, ...]:
        """How many rows each worker takes or, with `max_rows`, each chunk of each worker."""
        shares = tracker.divide(rows, self.weights)
        chunks = -(-max(shares) // self.max_rows) if self.max_rows else 1
        return tuple(n for share in shares for n in tracker.divide(share, [1] * chunks))

    def part(self, parts: int) -> int:
        """Which of the `parts` that rows were divided into is being computed here."""
        chunks = parts // len(self.weights)
        return self.rank * chunks + min(self.chunk, chunks - 1)


state = State(
    rank=place().rank,
    weights=(1,) * place().workers,
    explains=os.environ.get("ABREAST_EXPLAIN") == "1",
    local_batch_norm=os.environ.get("ABREAST_BATCH_NORM") == "local",
    independent_draws=os.environ.get("ABREAST_DRAWS") == "independent",
)

graph_task = torch._C._current_graph_task_id


def in_backward() -> bool:
    return graph_task() != -1
