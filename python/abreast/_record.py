"""Shows the recorder, which is in Rust, a script's steps and what it spends its time on.

It reads only clocks and shapes, so it adds no collective and waits for no device. It imports no
torch. Outside `abreast run` every function here does nothing.
"""

import atexit
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import ref

from abreast._native import record, steps
from abreast._native.record import Phase, Spending, exchanged
from abreast._native.steps import called, end_call, runs_split, runs_whole

__all__ = ["Phase", "Spending", "called", "end_call", "exchanged", "runs_split", "runs_whole"]

_MOST_DEPTH = 3


@dataclass(slots=True)
class _Hooked:
    torch: Any = None
    """The module, from the moment that it has been hooked."""
    has_optimizer: bool = False
    optimizer_is_compiled: bool = False
    """Whether one has stepped inside compiled code, from where the recorder can't be called."""


_now = _Hooked()


def start() -> bool:
    """Called once by each worker. Returns whether there is a run to record."""
    is_on = record.open()
    os.environ.pop(record.FOLDER_VARIABLE, None)  # A program that the script starts is no worker.
    atexit.register(record.flush)
    return is_on


def hook(torch: Any) -> None:
    """Follows every optimizer, backward pass and DataLoader of the process."""
    from torch.optim.optimizer import register_optimizer_step_post_hook
    from torch.utils.data.dataloader import _BaseDataLoaderIter

    _now.torch = torch
    register_optimizer_step_post_hook(_after_optimizer)
    end_backward = steps.EndBackward(torch._C._current_graph_task_id, _expects_optimizer, _gauge)
    torch.autograd._engine_run_backward = record.Timed(
        torch.autograd._engine_run_backward, Phase.MODEL, steps.begin_backward, end_backward
    )
    iterator: Any = _BaseDataLoaderIter
    iterator.__next__ = record.Timed(iterator.__next__, Phase.DATA, None, _after_loading)


def is_on() -> bool:
    return _now.torch is not None


def event(kind: str, **fields: object) -> None:
    """Records an event of the whole run. All workers may call it: the lead's copy is kept."""
    if is_on():
        text = json.dumps({"event": kind, **fields}, ensure_ascii=False, default=str)
        record.event(text.encode(errors="replace").decode())


def decision(workers: int, why: str) -> None:
    """Records that the planner keeps `workers`."""
    record.flush()
    event("decision", workers=workers, why=why)


def first_batch(values: Iterable[Any], depth: int = 0) -> Any:
    """The first tensor with rows among nested values, or None."""
    for value in values:
        if isinstance(value, _now.torch.Tensor):
            if value.ndim and not value.is_nested:
                return value
        elif depth < _MOST_DEPTH and isinstance(value, list | tuple | Mapping):
            inner = list(value.values()) if isinstance(value, Mapping) else value
            if (found := first_batch(inner[:8], depth + 1)) is not None:
                return found
    return None


def count_rows_of(model: Any) -> None:
    """Counts a model's samples on one worker, where no boundary does."""
    if is_on() and model._compiled_call_impl is None:
        kind, module = type(model), _now.torch.nn.Module
        # Another way to copy the model might copy the counter, which would call the original.
        if kind.__getstate__ is module.__getstate__ and not hasattr(kind, "__copy__"):
            model.__dict__["_compiled_call_impl"] = _Counter(model)


class _Counter:
    def __init__(self, model: Any) -> None:
        self.model = ref(model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        torch, model = _now.torch, self.model()
        if not torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():
            batch = first_batch((*args, *kwargs.values()) if kwargs else args)
            if batch is not None and type(rows := batch.shape[0]) is int:
                called(rows, rows)
        return model._call_impl(*args, **kwargs)  # type: ignore[union-attr]

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()


def _after_loading(batch: Any, _options: Any) -> None:
    first = first_batch((batch,))
    steps.loaded(0 if first is None else first.shape[0])


def _expects_optimizer() -> bool:
    _now.has_optimizer = _now.has_optimizer or _has_instances(_now.torch.optim.Optimizer)
    return _now.has_optimizer and not _now.optimizer_is_compiled


def _has_instances(kind: Any) -> bool:
    """Torch marks the `step` of an optimizer class when it makes the first instance."""
    return hasattr(kind.step, "hooked") or any(map(_has_instances, type.__subclasses__(kind)))


def _after_optimizer(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    _now.optimizer_is_compiled = _now.torch.compiler.is_dynamo_compiling()
    if not _now.optimizer_is_compiled and steps.optimized(optimizer):
        _gauge()


def _gauge() -> None:
    if _now.torch.cuda.is_initialized():
        record.device_memory(_now.torch.cuda.memory_reserved())
