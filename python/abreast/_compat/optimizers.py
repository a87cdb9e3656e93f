"""Private facts about torch's optimizers, and the patches that let their update be divided."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast._compat import patched
from abreast._compat.checks import relied_on
from abreast._compat.modules import compiler

with relied_on():
    from torch.utils._foreach_utils import _foreach_supported_types

    unscale_all = torch._amp_foreach_non_finite_check_and_unscale_
    outside_of_graphs = torch._disable_dynamo
    compilation = torch._guards.CompileContext.try_get
    """None unless dynamo is tracing."""
    _storage_users = torch._C._storage_Use_Count

SCALERS_KEY = "_growth_tracker"
"""Only the state of a `GradScaler` has it."""

Update = Callable[..., Any]
"""A class's own `step`, without the hooks around it."""


def around_update(kind: type[Optimizer], handler: Callable[..., Any]) -> bool:
    """Has `handler(update, optimizer, closure)` run between the hooks of `kind.step`.

    A scheduler keeps the `step` that it found, so it is the function inside that is replaced.
    Returns False if this torch has built `step` in another way, or another library has wrapped it.
    """
    step: Any = kind.step
    names = step.__code__.co_freevars if inspect.isfunction(step) else ()
    if names != ("func",) or step.__code__.co_filename != inspect.getfile(Optimizer):
        return False
    cell = step.__closure__[0]
    update = cell.cell_contents
    if hasattr(update, "is_handled"):  # The class has inherited its `step`.
        return True
    if not inspect.getfile(update).startswith(torch.__path__[0]):
        return False

    @wraps(update)
    def handled(self: Optimizer, closure: Any = None) -> Any:
        if torch.compiler.is_compiling() or compiler():
            return update(self, closure)
        return handler(update, self, closure)

    handled.is_handled = True  # type: ignore[attr-defined]
    cell.cell_contents = handled
    return True


def before_loading(change: Callable[[Optimizer, Any], Any]) -> None:
    """Passes the argument of every `load_state_dict` through `change`."""

    def load(plain: Any, self: Optimizer, state_dict: Any) -> None:
        plain(self, change(self, state_dict))

    patched.OPTIMIZER_LOAD.around(load)


def takes_foreach(kind: type[Tensor]) -> None:
    """Has clipping treat all tensors of this type in one call."""
    _foreach_supported_types.append(kind)


def shares_memory(tensor: Tensor) -> bool:
    """Whether any other tensor has the same storage. Asking for it adds one user."""
    return _storage_users(tensor.untyped_storage()._cdata) > 2
