"""Runs scripts written for `nn.DataParallel`, unchanged.

The wrapper is built as it would be on a machine with one device, so it keeps its class, its
`.module` and its keys, and the module inside is made parallel.
"""

import linecache
import os
import re
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from abreast._compat import patched
from abreast._compat.cpython import frame_at
from abreast._compat.modules import interceptor_of
from abreast._models import make_parallel
from abreast._runtime.place import is_alone, workers
from abreast._runtime.report import describe, note, script_frame


def install() -> None:
    guard = _CountGuard()

    def init(
        plain_init: Any,
        /,
        self: nn.DataParallel[Any],
        module: nn.Module,
        device_ids: Any = None,
        output_device: Any = None,
        dim: int = 0,
    ) -> None:
        # A worker sees one device, whichever the script asks for.
        plain_init(self, module, [0], None, dim)
        guard.stand_down()
        if isinstance(module, nn.Module) and not is_alone():
            make_parallel(module)

    def data_parallel(
        _plain: Any,
        /,
        module: nn.Module,
        inputs: Any,
        device_ids: Any = None,
        output_device: Any = None,
        dim: int = 0,
        module_kwargs: Any = None,
    ) -> Any:
        if not isinstance(inputs, tuple):
            inputs = () if inputs is None else (inputs,)
        return nn.DataParallel(module, dim=dim)(*inputs, **(module_kwargs or {}))

    patched.DATA_PARALLEL.around(init)
    patched.DATA_PARALLEL_CALL.around(data_parallel)
    if workers() > 1:
        patched.DEVICE_COUNT.replace(guard.counting)


class _CountGuard:
    """Serves scripts that say `if torch.cuda.device_count() > 1: model = nn.DataParallel(model)`.

    A worker sees one device, so the script takes its one-device branch, and a larger count would
    change what it computes and saves. Instead, once a file that names `DataParallel` has asked for
    the count, the models that the script calls before its first optimizer step are made parallel.
    """

    def __init__(self) -> None:
        self.hooks: list[RemovableHandle] = []
        self.askers: set[str] = set()
        self.done = False
        self.worker_pid = os.getpid()
        self.line = ""

    def counting(self, plain_count: Any) -> Any:
        @wraps(plain_count)
        def device_count() -> int:
            if not (self.done or self.hooks or torch.compiler.is_compiling()):
                self.consider(frame_at(1))
            return plain_count()

        return device_count

    def consider(self, caller: Any) -> None:
        file = caller.f_code.co_filename
        if file in self.askers:
            return
        self.askers.add(file)
        if caller is script_frame() and re.search(
            r"\bDataParallel\b", "".join(linecache.getlines(file))
        ):
            self.line = describe(caller)
            self.hooks = [
                nn.modules.module.register_module_forward_pre_hook(self.adopt),
                register_optimizer_step_pre_hook(lambda *_: self.stop_adopting()),
            ]

    def adopt(self, module: nn.Module, _inputs: Any) -> None:
        if os.getpid() != self.worker_pid or is_alone() or interceptor_of(module) is not None:
            return
        if next(module.parameters(), None) is not None:
            note(
                f"each worker sees one device at {self.line}, "
                "so the script's models are split without an nn.DataParallel wrapper"
            )
            make_parallel(module)

    def stop_adopting(self) -> None:
        """The optimizer's hook stays, as torch is iterating over those."""
        self.done = True
        self.hooks[0].remove()

    def stand_down(self) -> None:
        if self.hooks:
            self.stop_adopting()
