"""Holds an optimizer's state once, and divides its update. docs/training.md has the rules.

It imports neither torch nor the engine until an optimizer needs them.
"""

import atexit
import os
import sys
from functools import cache
from types import ModuleType
from typing import Any

from abreast._errors import AbreastError
from abreast._optim.wishes import HAS_MOMENTS, wishes
from abreast._runtime.place import workers

__all__ = ["install", "wishes"]

_VARIABLE = "ABREAST_OPTIMIZER_STATE"


@cache
def install(torch: ModuleType) -> None:
    """Follows every optimizer of the process."""
    setting = os.environ.get(_VARIABLE) or "auto"
    if setting not in ("auto", "divided", "whole"):
        raise AbreastError(f"{_VARIABLE} is {setting!r}; set it to `auto`, `divided` or `whole`")
    if workers() == 1 or setting == "whole":
        return
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    from abreast._compat.modules import compiler
    from abreast._compat.optimizers import before_loading, outside_of_graphs

    def before_step(optimizer: Any, _args: Any, _kwargs: Any) -> None:
        if not (torch.compiler.is_compiling() or compiler()):
            _before_step(optimizer)
        elif HAS_MOMENTS in optimizer.__dict__:
            before_compiled_step(optimizer)

    wishes.setting, before_compiled_step = setting, outside_of_graphs(_before_compiled_step)
    register_optimizer_step_pre_hook(before_step)
    before_loading(_before_loading)
    atexit.register(_before_exit)


def _before_step(optimizer: Any) -> None:
    if "abreast._engine" in sys.modules:
        from abreast._optim.division import follow

        follow(optimizer)


def _before_compiled_step(optimizer: Any) -> None:
    from abreast._optim.division import release

    release(optimizer)


def _before_loading(optimizer: Any, saved: Any) -> Any:
    from abreast._optim.division import kept_on_the_host

    return kept_on_the_host(optimizer, saved)


def _before_exit() -> None:
    if shelf := sys.modules.get("abreast._optim.shelf"):
        shelf.wait_for_readers()
