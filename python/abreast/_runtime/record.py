"""Shows the recorder, which is in Rust, a script's steps and what it spends its time on.

It reads only clocks and shapes, so it adds no collective and waits for no device. It imports no
torch. Outside `abreast run` every function here does nothing.
"""

import atexit
import json
import os
from dataclasses import dataclass
from typing import Any

from abreast._native import record, steps
from abreast._native.record import Phase, Spending, exchanged
from abreast._native.steps import called, end_call, runs_split, runs_whole
from abreast._values.nested import find

__all__ = ["Phase", "Spending", "called", "end_call", "exchanged", "runs_split", "runs_whole"]

_MOST_DEPTH, _MOST_ITEMS = 4, 16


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

    from abreast._compat import patched
    from abreast._compat.autograd import graph_task

    _now.torch = torch
    register_optimizer_step_post_hook(_after_optimizer)
    end = steps.EndBackward(graph_task, _expects_optimizer, _gauge)
    patched.ENGINE.replace(lambda run: record.Timed(run, Phase.MODEL, steps.begin_backward, end))
    patched.NEXT_BATCH.replace(lambda load: record.Timed(load, Phase.DATA, None, _after_loading))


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


def first_batch(value: Any) -> Any:
    """The first tensor with rows in a nested value, or None."""
    for _, tensor in find(_now.torch.Tensor, value, _MOST_DEPTH, _MOST_ITEMS):
        if tensor.ndim and not tensor.is_nested:
            return tensor
    return None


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
