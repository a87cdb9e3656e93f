"""Shows the transcript each outermost model call and each backward pass.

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
from abreast._commands.check.transcript import Transcript
from abreast._compat import patched
from abreast._compat.autograd import graph_task
from abreast._compat.dispatch import is_transforming
from abreast._runtime.place import is_alone


def attach(transcript: Transcript) -> None:
    scope = _Scope()

    def call(plain_call: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not scope.is_outermost() or next(module.parameters(), None) is None:
            return plain_call(module, *args, **kwargs)
        name = transcript.before_call(module, args, kwargs)
        with scope.inside():
            result = plain_call(module, *args, **kwargs)
        transcript.after_call(name, result)
        return result

    def backward(plain_backward: Any, /, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not scope.is_outermost():
            return plain_backward(tensors, *args, **kwargs)
        transcript.before_backward(tensors)
        with scope.inside():
            plain_backward(tensors, *args, **kwargs)
        transcript.after_backward()

    def meet(model: nn.Module) -> None:
        # The script may call only the model's parts, which are then named as its parts.
        if scope.is_outermost():
            transcript.meet(model)

    @atexit.register
    def end() -> None:
        # An error may have cut the round short, and its weights would then seem to differ.
        has_failed = isinstance(getattr(sys, "last_value", None), Exception)
        if scope.is_outermost() and not has_failed:
            transcript.end_round()

    def traceable(plain_call: Any) -> Any:
        """Dynamo follows a call of a submodule into this file, and into none of `_compat`'s."""
        return wraps(plain_call)(lambda *args, **kwargs: call(plain_call, *args, **kwargs))

    patched.MODULE_CALL.replace(traceable)
    patched.BACKWARD.around(backward)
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
            or graph_task() != -1  # A checkpoint's replay.
            or is_transforming()
            or torch.jit.is_tracing()
        )

    @contextmanager
    def inside(self) -> Iterator[None]:
        self.busy = True
        try:
            yield
        finally:
            self.busy = False
