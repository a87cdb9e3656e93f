"""What every transport offers, and how it says that the workers are out of step."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from abreast._errors import OutOfStep

if TYPE_CHECKING:
    import torch
    from torch import Tensor

END_OF_SCRIPT = "the end of the script"


class Pending(Protocol):
    """A sum that has started."""

    def wait(self) -> None:
        """Returns once the tensors hold the sum. It may be called again."""


class Transport(ABC):
    """Collectives among all workers of a run.

    All workers call the same methods in the same order, each with a `tag` that says in words what
    the step is for. If tag, method, dtype or size differ, all raise `OutOfStep`; no tensor has
    changed, and the transport can be used further. A dead worker makes the others raise
    `WorkerLost`. A slow one is no error. Tensors are plain and contiguous, and autograd does not
    see what is written to them.
    """

    rank: int
    workers: int

    @abstractmethod
    def sum(self, tensor: Tensor, tag: str) -> None:
        """Sums in place. All workers get the same bits; the sum of booleans is their `or`."""

    @abstractmethod
    def start_sum(self, tensors: Sequence[Tensor], tag: str, root: int | None = None) -> Pending:
        """Starts to sum tensors of one dtype and device in place, as one bucket.

        They must be left alone until `wait` returns. Other collectives may be called meanwhile.
        Between GPUs it keeps the tensors' dtype, where `sum` takes float32 for half precision.
        With a `root`, only that worker is sure to get the sum.
        """

    @abstractmethod
    def gather(
        self, local: Tensor, into: Tensor, outer: int, counts: Sequence[int], tag: str
    ) -> None:
        """Fills `into`, seen as `[outer, sum(counts)]`. Worker `r` gives `[outer, counts[r]]`."""

    @abstractmethod
    def broadcast(self, tensor: Tensor, tag: str, root: int = 0) -> None:
        """Overwrites `tensor` with that of worker `root`."""

    @abstractmethod
    def exchange(self, message: bytes, tag: str) -> list[bytes]:
        """Every worker's message, in rank order. They may have any lengths."""

    @abstractmethod
    def barrier(self, tag: str) -> None:
        """Returns once all workers have called it."""

    def prepare(self, device: torch.device) -> None:  # noqa: B027
        """Takes what collectives need of a device's memory, before activations fill it."""

    def keep(self, workers: int, tag: str) -> None:
        """Goes on with the first `workers` alone. The others may then end."""
        raise NotImplementedError("only the workers that `abreast run` has started can be shed")

    def waiting(self) -> int:
        """How many workers are known to wait at the next collective already. No collective."""
        return 0


class Attempt(NamedTuple):
    """What one worker was about to do when the workers were found to be out of step."""

    tag: str
    collective: str
    line: str


def out_of_step(attempts: Sequence[Attempt]) -> OutOfStep:
    """The error for one attempt a worker, in rank order. Workers that agree share a line."""
    ranks: dict[Attempt, list[str]] = {}
    for rank, attempt in enumerate(attempts):
        ranks.setdefault(attempt, []).append(f"worker {rank}")
    lines = ["the workers are out of step"]
    for (tag, collective, line), who in ranks.items():
        where = "" if tag == END_OF_SCRIPT else f" ({collective}) at {line}"
        lines.append(f"  {', '.join(who)}: {tag}{where}")
    lines.append(
        "hint: every worker must take the same path through the script. Look for a branch or an "
        "early exit that depends on the rank (`if rank == 0:`), the clock or an unseeded draw; "
        "`abreast.once(fn)` runs such code once and gives all workers its result"
    )
    error = OutOfStep("\n".join(lines))
    error.tags = [attempt.tag for attempt in attempts]
    return error
