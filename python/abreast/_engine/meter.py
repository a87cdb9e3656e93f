"""Times the parts of a round for the planner, and rehearses its operations on one worker.

`current` is None but for the few rounds that are measured. On a GPU it waits for the device where a
call or a backward begins and ends, and nowhere between.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from abreast._compat.dispatch import on_the_side
from abreast._engine.world import dispatcher
from abreast._native.steps import Rounds
from abreast._runtime import record
from abreast._values.arguments import substitute, tensors_among

# A rehearsal starts with the largest operations, and starts none after this long.
_MOST_SECONDS = 2.0
# An operation that takes this long is timed once: setting up its kernel is a small part of it.
_LONG_SECONDS = 0.1
_MOST_REPEATS = 4
_MOST_CALLS_A_ROUND = 256


@dataclass
class _Operand:
    shape: Sequence[int]
    stride: Sequence[int]
    dtype: torch.dtype
    device: torch.device

    def make(self) -> Tensor:
        """Zero is a valid index. Real numbers vary, as a kernel's branches would like zeros."""
        span = sum(max(n - 1, 0) * step for n, step in zip(self.shape, self.stride, strict=True))
        if self.dtype.is_floating_point:
            pattern = torch.rand(4099, device=self.device).to(self.dtype)
            memory = pattern.repeat(span // len(pattern) + 1)
        else:
            memory = torch.zeros(span + 1, dtype=self.dtype, device=self.device)
        return memory.as_strided(self.shape, self.stride)


@dataclass
class _Counted:
    """The calls of one function with one signature."""

    func: Callable[..., Any]
    arguments: tuple[Sequence[Any], dict[str, Any]]
    """With a tensor that has no memory in each one's place."""
    operands: list[_Operand]
    cuts: Sequence[Any]
    autocast: torch.dtype | None
    calls: int = 0

    @property
    def size(self) -> int:
        return self.calls * sum(math.prod(operand.shape) for operand in self.operands)


class Meter:
    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu = on_gpu
        self.counted: dict[object, _Counted] = {}
        self.in_calls = self.in_backwards = self.own = 0.0
        """Seconds in all the rounds that `counted` has seen, without their collectives."""
        self.waits: list[tuple[Any, Any]] = []
        """On a GPU, the events around each collective that are not counted yet."""
        self.exchange = 0.0
        self.rounds = Rounds(_MOST_CALLS_A_ROUND)
        self.restart()

    def restart(self) -> None:
        """Begins a round."""
        self.rounds.restart()
        self.began = self.now()
        self.saw_backward = self.saw_split = self.saw_compiled = False
        self.in_model = self.loading = self.updating = self.exchange = 0.0

    def end_backward(self) -> None:
        self.saw_backward = True
        self.rounds.backward()

    def forget(self) -> None:
        self.counted.clear()
        self.in_calls = self.in_backwards = self.own = 0.0

    def now(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
            self.exchange += sum(start.elapsed_time(end) for start, end in self.waits) / 1e3
            self.waits.clear()
        return perf_counter()

    def count(self, recipe: Any, func: Any, args: Sequence[Any], kwargs: Any) -> None:
        self.saw_split = True
        if (counted := self.counted.get(recipe)) is None:
            tensors = tensors_among(args, kwargs or {})
            operands = [_Operand(t.shape, t.stride(), t.dtype, t.device) for t in tensors]
            arguments = substitute(args, kwargs or {}, [torch.empty(0)] * len(tensors))
            device = operands[0].device.type
            autocast = (
                torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
            )
            counted = self.counted[recipe] = _Counted(
                func, arguments, operands, recipe.cuts, autocast
            )
        counted.calls += 1

    def collective(self, call: Callable[..., Any], *args: Any) -> Any:
        """A GPU's host only enqueues one, so there it is the stream's wait that counts."""
        began = _mark_stream() if self.on_gpu else perf_counter()
        try:
            return call(*args)
        finally:
            if self.on_gpu:
                self.waits.append((began, _mark_stream()))
            else:
                self.exchange += perf_counter() - began

    @contextmanager
    def timing(self, is_backward: bool) -> Iterator[None]:
        began = self.now() - self.exchange
        yield
        seconds = self.now() - self.exchange - began
        self.in_model += seconds
        if is_backward:
            self.in_backwards += seconds
        else:
            self.in_calls += seconds

    def rehearse(self, as_if_alone: Callable[[], AbstractContextManager[Any]]) -> float | None:
        """How many times longer the model takes here on the whole batch than it did on a share:
        None if that can't be told, and infinite if memory runs out."""
        deadline, on_shares, whole = self.now() + _MOST_SECONDS, 0.0, 0.0
        devices = [torch.cuda.current_device()] if self.on_gpu else []
        kernels = None
        with torch.random.fork_rng(devices), on_the_side():
            for counted in sorted(self.counted.values(), key=lambda counted: -counted.size):
                if self.now() > deadline:
                    kernels = self.in_calls - self.own
                    break
                try:
                    on_rows = self._time(counted, is_whole=False)
                    with as_if_alone():
                        whole += counted.calls * self._time(counted, is_whole=True)
                    on_shares += counted.calls * on_rows
                except torch.OutOfMemoryError:
                    return math.inf
                except (RuntimeError, IndexError, ValueError):
                    continue  # It doesn't take made-up values.
        if not on_shares:
            return None
        # Backward is taken to grow as the kernels do. The model's own Python doesn't grow.
        measured = self.in_calls + self.in_backwards
        growing = min((kernels or on_shares) + self.in_backwards, measured - self.own)
        return (measured - self.own + (whole / on_shares - 1) * growing) / measured

    def _time(self, counted: _Counted, is_whole: bool) -> float:
        made = zip((operand.make() for operand in counted.operands), counted.cuts, strict=True)
        tensors = [t if is_whole or not cut else cut.as_in_a_share(t) for t, cut in made]
        args, kwargs = substitute(*counted.arguments, tensors)
        kwargs.pop("generator", None)
        times: list[float] = []
        device, dtype = tensors[0].device.type, counted.autocast
        with torch.autocast(device, dtype, enabled=dtype is not None):
            if self.on_gpu:
                counted.func(*args, **kwargs)  # cuDNN searches or plans for each new shape.
            while len(times) < _MOST_REPEATS and sum(times) < _LONG_SECONDS:
                began = self.now()
                counted.func(*args, **kwargs)
                times.append(self.now() - began)
        return min(times)


def _mark_stream() -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


current: Meter | None = None


def use(meter: Meter | None) -> None:
    global current
    current = meter
    dispatcher.observe(meter.count if meter else None)


class OwnTime:
    """Counts a `with` block as abreast's own time, but for the collectives in it."""

    __slots__ = ("began", "spending")

    def __enter__(self) -> None:
        self.spending = record.Spending(record.Phase.OWN)
        self.began = perf_counter() - current.exchange if current else None

    def __exit__(self, *error: object) -> None:
        self.spending.end()
        if current and self.began is not None:
            current.own += perf_counter() - current.exchange - self.began


def account_for_dispatch() -> None:
    """Counts the time that the dispatcher has spent around torch's functions as abreast's own."""
    seconds = dispatcher.account()
    if current:
        current.own += seconds


@contextmanager
def loading_a_part() -> Iterator[None]:
    began = perf_counter()
    yield
    if current:
        current.loading += perf_counter() - began


@contextmanager
def updating_a_part() -> Iterator[None]:
    """For an optimizer's update, which would take longer on fewer workers."""
    began = current.now() if current else 0.0
    with record.Spending(record.Phase.MODEL):
        yield
    if current:
        current.updating += current.now() - began
