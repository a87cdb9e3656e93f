"""Shows the recorder each outermost model call and each backward pass.

The hooks sit outside `abreast.parallel` and are the same in a plain run, so they see what the
script sees, and a script that makes no model parallel is recorded all the same.
"""

import atexit
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import nn

from abreast import _models
from abreast._check.recorder import Recorder
from abreast._place import is_alone


def attach(recorder: Recorder) -> None:
    plain_call = nn.Module.__call__
    plain_backward = torch.autograd.backward
    scope = _Scope()

    @wraps(plain_call)
    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not scope.is_outermost() or next(module.parameters(), None) is None:
            return plain_call(module, *args, **kwargs)
        name = recorder.before_call(module, args, kwargs)
        with scope.inside():
            result = plain_call(module, *args, **kwargs)
        recorder.after_call(name, result)
        return result

    @wraps(plain_backward)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not scope.is_outermost():
            return plain_backward(tensors, *args, **kwargs)
        recorder.before_backward(tensors)
        with scope.inside():
            plain_backward(tensors, *args, **kwargs)
        recorder.after_backward()

    def meet(model: nn.Module) -> None:
        # The script may call only the model's parts, which are then named as its parts.
        if scope.is_outermost():
            recorder.meet(model)

    @atexit.register
    def end() -> None:
        # An error may have cut the step short, and its weights would then seem to differ.
        has_failed = isinstance(getattr(sys, "last_value", None), Exception)
        if scope.is_outermost() and not has_failed:
            recorder.end_step()

    nn.Module.__call__ = call  # type: ignore[method-assign]
    torch.autograd.backward = backward
    _models.observers.append(meet)


class _Scope:
    """Knows whether code runs in the script's own line of work, which every worker shares."""

    def __init__(self) -> None:
        self.owner = os.getpid(), threading.get_ident()
        self.busy = False

    def is_outermost(self) -> bool:
        return not (
            torch.compiler.is_compiling()
            or self.busy
            or is_alone()
            or self.owner != (os.getpid(), threading.get_ident())
            or torch._C._current_graph_task_id() != -1  # A checkpoint's replay.
            or torch._C._are_functorch_transforms_active()
            or torch.jit.is_tracing()
        )

    @contextmanager
    def inside(self) -> Iterator[None]:
        self.busy = True
        try:
            yield
        finally:
            self.busy = False
