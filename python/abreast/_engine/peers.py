"""The collectives of a split call, and what happens when an operation fails on some workers only.

In one process an error in any row reaches the script's `except`. So a worker whose operation
fails, say for lack of memory, tells the others at their next collective, and they raise it too.
"""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch import Tensor

from abreast._engine import meter
from abreast._engine.world import dispatcher, world
from abreast._errors import AbreastError, OutOfStep
from abreast._runtime import record
from abreast._runtime.place import workers
from abreast._runtime.report import advise_on_memory
from abreast._transport import Pending, connect
from abreast._values.generators import set_states_of_process, states_of_process

_FAILED = "telling the others that an operation failed: "

traffic = world.traffic


class _Done:
    def wait(self) -> None:
        """One worker's term is the sum."""


def sum(tensor: Tensor, tag: str) -> None:
    if workers() > 1:
        _collective("sum", tensor.nbytes, connect().sum, tensor, tag)


def start_sum(tensors: Sequence[Tensor], nbytes: int, tag: str, root: int | None) -> Pending:
    if workers() == 1:
        return _Done()
    kind = "sum" if root is None else "sum to an owner"
    return _collective(kind, nbytes, connect().start_sum, tensors, tag, root)


def gather(local: Tensor, into: Tensor, periods: int, counts: Sequence[int], tag: str) -> None:
    if workers() == 1:
        into.view(-1).copy_(local.view(-1))
    else:
        _collective("gather", into.nbytes, connect().gather, local, into, periods, counts, tag)


def broadcast(tensor: Tensor, tag: str, root: int = 0) -> None:
    if workers() > 1:
        _collective("broadcast", tensor.nbytes, connect().broadcast, tensor, tag, root)


def exchange(message: bytes, tag: str) -> list[bytes]:
    if workers() == 1:
        return [message]
    return _collective("exchange", len(message), connect().exchange, message, tag)


def stack(tensor: Tensor, tag: str) -> Tensor:
    """Every worker's tensor, along a new first dimension."""
    stacked = tensor.new_empty((workers(), *tensor.shape))
    gather(tensor.contiguous(), stacked, 1, (tensor.numel(),) * workers(), tag)
    return stacked


def _collective(kind: str, nbytes: int, call: Callable[..., Any], *args: Any) -> Any:
    world.collectives += 1
    traffic[kind] += 1
    traffic[f"{kind} bytes"] += nbytes
    record.exchanged(nbytes)
    try:
        with record.Spending(record.Phase.EXCHANGE):
            return meter.current.collective(call, *args) if meter.current else call(*args)
    except OutOfStep as mismatch:
        if not any(tag.startswith(_FAILED) for tag in mismatch.tags):
            raise
    _raise_everywhere(None)


def report_failure(error: Exception, operation: str) -> None:
    """Returns if the operation failed on every worker. Otherwise all raise the first failure."""
    advise_on_memory(error)
    error.is_known_to_all = True  # type: ignore[attr-defined]
    try:
        if workers() > 1:
            connect().barrier(_FAILED + operation)
    except OutOfStep:
        _raise_everywhere(error)


def _raise_everywhere(error: Exception | None) -> NoReturn:
    mine = b"" if error is None else pickle.dumps((type(error), str(error)))
    failures = connect().exchange(mine, "sharing a failure")
    source = next(rank for rank, failure in enumerate(failures) if failure)
    progress = pickle.dumps((states_of_process(), dispatcher.cells_made))
    everyone = [pickle.loads(one) for one in connect().exchange(progress, "catching up")]
    set_states_of_process(everyone[source][0])
    dispatcher.restart(max(cells_made for _, cells_made in everyone))
    world.state_source = source
    if error is not None:
        raise error
    kind, message = pickle.loads(failures[source])
    error = kind(f"{message} (abreast: this happened on worker {source})")
    error.is_known_to_all = True
    advise_on_memory(error)
    raise error


def is_known_to_all(error: Exception) -> bool:
    """Whether `error` came out of a collective, and so is being raised on every worker."""
    return isinstance(error, AbreastError) or hasattr(error, "is_known_to_all")
