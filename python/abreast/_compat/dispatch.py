"""Torch's dispatcher: its schemas, its modes, and ways past one level of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from inspect import unwrap
from types import CellType, FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from abreast._compat.checks import expect_members, relied_on

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket"]

with relied_on():
    from torch._C import (
        DisableTorchFunction,
        DispatchKey,
        DispatchKeySet,
        _AutoDispatchBelowADInplaceOrView,
        _dispatch_tls_local_exclude_set,
        _dispatch_tls_local_include_set,
        _ForceDispatchKeyGuard,
        _get_function_stack_at,
        _get_tracing_state,
        _len_torch_function_stack,
        _pop_torch_dispatch_stack,
        _pop_torch_function_stack,
        _push_on_torch_dispatch_stack,
        _push_on_torch_function_stack,
    )
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
    from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
    from torch.autograd.forward_ad import _current_level  # noqa: F401 - `is_dual` reads it afresh.
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

    expect_members(OpOverload, "_schema _op_dk")
    untransformed = temporarily_clear_interpreter_stack
    no_modes = _disable_current_modes
    is_transforming = torch._C._are_functorch_transforms_active
    is_autocasting = torch._C._is_any_autocast_enabled
    no_autocast = torch._C._DisableAutocast
    has_torch_functions = torch._C._is_torch_function_enabled
    has_modes = torch._C._is_torch_function_mode_enabled
    with_torch_functions = torch._C._EnableTorchFunction
    unobserved = torch._C._DisableTorchDispatch
    """A context in which a dispatch mode of the user's doesn't see our own bookkeeping."""
    above_autograd_again = torch._C._RestorePythonTLSSnapshot  # type: ignore[attr-defined]
    """Within `__torch_dispatch__`, a context in which autograd records again."""

    _has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key

_AUTOCAST = {"cpu": DispatchKey.AutocastCPU, "cuda": DispatchKey.AutocastCUDA}
_ALL_AUTOCAST = DispatchKeySet(DispatchKey.AutocastPrivateUse1)
for _key in _AUTOCAST.values():
    _ALL_AUTOCAST = _ALL_AUTOCAST.add(_key)


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


@cache
def is_composite(op: OpOverload) -> bool:
    """Whether autograd sees only the operations that `op` is made of."""
    has = partial(_has_kernel, op.name())
    return has(DispatchKey.CompositeImplicitAutograd) and not has(DispatchKey.CPU)


def is_dual() -> bool:
    """Whether forward-mode derivatives are being taken."""
    return torch.autograd.forward_ad._current_level >= 0


def is_tracing() -> bool:
    return _get_tracing_state() is not None


@contextmanager
def on_the_side() -> Iterator[None]:
    """For calls that neither the script's modes nor autograd are to know of."""
    with (
        _disable_current_modes(),
        DisableTorchFunction(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


Handler = Callable[[OpOverload, Sequence[Any], dict[str, Any]], Any]


class _Mode(TorchDispatchMode):
    def __init__(self, handle: Handler) -> None:
        self.handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import it, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handle(func, args, kwargs or {})


def watching(handle: Handler, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls `func`, and has `handle` run each ATen operation that comes of it."""
    _push_on_torch_dispatch_stack(_Mode(handle))
    try:
        return func(*args, **kwargs)
    finally:
        _pop_torch_dispatch_stack(None)


def taking_apart(handle: Handler, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The same, but `handle` stands above autograd and autocast, and gets composites whole.

    If `func` is itself such a composite, `handle` gets its parts.
    """
    included = _dispatch_tls_local_include_set()
    excluded = inner = _dispatch_tls_local_exclude_set()
    outer = excluded | _ALL_AUTOCAST
    if isinstance(func, OpOverload):
        if any(_autocasts(func, device) for device in _AUTOCAST):
            # Autocast converts its operands and calls it again, to be taken apart then.
            outer, inner = inner, outer
        else:
            func = partial(func._op_dk, DispatchKey.CompositeImplicitAutograd)

    def above(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with _ForceDispatchKeyGuard(included, inner), with_torch_functions():
            return handle(op, args, kwargs)

    with (
        _ForceDispatchKeyGuard(included, outer),
        _AutoDispatchBelowADInplaceOrView(),
        DisableTorchFunction(),
    ):
        return watching(above, func, args, kwargs)


def _autocasts(op: OpOverload, device: str) -> bool:
    return torch.is_autocast_enabled(device) and _has_kernel(op.name(), _AUTOCAST[device])


_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


class _Unchecked(dict[str, Any]):
    """A module's globals as they are at any time, but for the checks for `__torch_function__`."""

    def __init__(self, live: dict[str, Any]) -> None:
        super().__init__(dict.fromkeys(_CHECKS, lambda *_: False), __name__=live["__name__"])
        self["__builtins__"], self.live = live["__builtins__"], live

    def __missing__(self, name: str) -> Any:
        return self.live[name]


@cache
def body_of(func: Callable[..., Any]) -> Callable[..., Any]:
    """One of torch's Python functions, less its own hand-over to `__torch_function__`.

    `torch.overrides.redispatch_function` does this in later versions than our oldest.
    """
    func = unwrap(func)
    assert isinstance(func, FunctionType)
    # A function that only chooses between two others has those in its closure.
    inner = [cell.cell_contents for cell in func.__closure__ or ()]
    closure = tuple(CellType(body_of(v) if isinstance(v, FunctionType) else v) for v in inner)
    scope = _Unchecked(func.__globals__)
    body = FunctionType(func.__code__, scope, func.__name__, func.__defaults__, closure)
    body.__kwdefaults__ = func.__kwdefaults__
    return body


class FunctionMode(TorchFunctionMode):
    """A mode that dynamo can trace through, and that does nothing in compiled code."""

    def __init__(self, handle: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()
        self.handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        return self.handle(func, args, kwargs or {})

    def suspended(self) -> AbstractContextManager[Any]:
        """Takes it off the stack for a while, unless another mode lies on top of it."""
        return _without(self)


@contextmanager
def _without(mode: FunctionMode) -> Iterator[None]:
    depth = _len_torch_function_stack()
    if not depth or _get_function_stack_at(depth - 1) is not mode:
        yield
        return
    _pop_torch_function_stack()
    try:
        yield
    finally:
        _push_on_torch_function_stack(mode)
