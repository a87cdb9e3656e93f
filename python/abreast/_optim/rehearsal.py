"""Finds out, before an optimizer has any state, what its update costs in time and in memory."""

import marshal
import math
from collections.abc import Callable
from time import perf_counter

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast._compat.dispatch import on_the_side
from abreast._compat.optimizers import Update
from abreast._engine import peers
from abreast._native import owners, planner
from abreast._optim.kinds import twin_of
from abreast._runtime.place import workers

_SAMPLE_BYTES = {True: 8 << 20, False: 64 << 20}
"""By whether it is on the host. With its state, a sample must not fit in the cache."""
_TRIES = 3


def judge(update: Update, optimizer: Optimizer, weights: list[Tensor]) -> tuple[bool, bool]:
    """Whether dividing the state of these weights is needed, and whether it pays. A collective."""
    largest, total = max(weights, key=lambda weight: weight.nbytes), sum(w.nbytes for w in weights)
    room = _room_on(largest.device)
    shape = [*largest.shape]
    if largest.nbytes > (most := _SAMPLE_BYTES[largest.is_cpu]):
        shape[0] = math.ceil(shape[0] * most / largest.nbytes)
    with on_the_side():
        try:
            sample = largest.new_ones(shape)
            updating, state = _time_update(update, optimizer, largest, sample)
        except torch.OutOfMemoryError:
            sample = None
        if any(peers.exchange(b"!" * (sample is None), "rehearsing the optimizer's step")):
            return True, False
        assert sample is not None
        sending = _least_time(lambda: peers.broadcast(sample, "timing how weights travel"), sample)
    scale = total / sample.nbytes
    # On a GPU, torch makes a temporary for all weights at once.
    needed = round(scale * state) + (0 if largest.is_cpu or not state else total)
    mine = marshal.dumps((scale * updating, scale * sending, needed, room))
    estimates = peers.exchange(mine, "deciding whether to divide the optimizer's state")
    return owners.judge([*map(marshal.loads, estimates)], len(weights))


def _time_update(
    update: Update, optimizer: Optimizer, like: Tensor, sample: Tensor
) -> tuple[float, int]:
    """The seconds that an update of the sample takes, and the bytes of its state."""
    sample.grad = torch.ones_like(sample)
    groups = [[sample] * any(w is like for w in each["params"]) for each in optimizer.param_groups]
    twin = twin_of(optimizer, groups, {})
    if type(twin) is torch.optim.Adagrad:  # It makes its state when it is made itself.
        twin.state = torch.optim.Adagrad([sample], **optimizer.defaults).state
    seconds = _least_time(lambda: update(twin), sample)
    state = [value for value in twin.state[sample].values() if isinstance(value, Tensor)]
    return seconds, sum(tensor.nbytes for tensor in state if tensor.ndim)


def _least_time(work: Callable[[], object], on: Tensor) -> float:
    def now() -> float:
        if on.is_cuda:
            torch.cuda.synchronize(on.device)
        return perf_counter()

    times = []
    for _ in range(_TRIES):
        began = now()
        work()
        times.append(now() - began)
    return min(times)


def _room_on(device: torch.device) -> int | None:
    """The bytes that were to spare at the fullest point of the step so far."""
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        return max(free - torch.cuda.max_memory_allocated(device), 0)
    available = planner.available_memory() if device.type == "cpu" else None
    return available and available // workers()
