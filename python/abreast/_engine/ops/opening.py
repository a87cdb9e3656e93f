"""Opens a function that can't simply be called on rows, so that each of its parts is planned.

It runs at the whole shapes, as in the plain script, and so is right whatever it does with them.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast._compat import dispatch as private
from abreast._compat.tensors import name_of
from abreast._engine.ops.operation import operation
from abreast._engine.tensor.joining import whole_if_small
from abreast._engine.tensor.share import Share, hold, is_ordinary
from abreast._engine.world import dispatcher, world
from abreast._errors import AbreastError
from abreast._values.arguments import Args, Kwargs, each_tensor, tensors_among


def has_open_body(func: Any) -> bool:
    return getattr(func, "__module__", None) == "torch.nn.functional" and hasattr(func, "__code__")


def run_body(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """For torch's functions that are written in Python. Their parts are other torch functions."""
    return private.body_of(func)(*args, **kwargs)


def run_parts(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """For any function. Its parts are ATen operations."""
    result = private.taking_apart(_run_part, func, args, kwargs)
    if world.is_inside:
        return result
    given = {id(tensor) for tensor in tensors_among(args, kwargs)}
    return each_tensor(result, lambda out: out if id(out) in given else _if_own_and_small(out))


def _if_own_and_small(tensor: Tensor) -> Tensor:
    is_view = isinstance(tensor, Share) and tensor._rows is not tensor._cell.rows
    return tensor if is_view else whole_if_small(tensor)


def _run_part(op: Any, args: Args, kwargs: Kwargs) -> Any:
    if any(isinstance(tensor, Share) for tensor in tensors_among(args, kwargs)):
        return dispatcher.call(op, (), tuple(args), kwargs)
    return op(*args, **kwargs)


def run_script(call: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """TorchScript's optimiser would fuse a share's operations, and differentiate them itself."""
    values = [*args, *kwargs.values()]
    values += [item for value in values if isinstance(value, dict) for item in value.values()]
    if not private.has_torch_functions() or not any(
        isinstance(tensor, Share) for tensor in tensors_among(values, {})
    ):
        return call(function, *args, **kwargs)
    with torch.jit.optimized_execution(False):
        return run_parts(partial(call, function), args, kwargs)


def catch(cls: type, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
    """`__torch_dispatch__`: the net for code that goes round `__torch_function__`.

    Autograd has been here first, and has seen no history on a share. So the operation is recorded
    again, on the rows, and its results are shares, which keep that record from being overwritten.
    """
    kwargs = kwargs or {}
    tensors = tensors_among(args, kwargs)
    is_native = private.has_torch_functions()
    with private.above_autograd_again(), private.with_torch_functions():
        has_history = any(tensor.requires_grad for tensor in tensors)
        if has_history:
            _check_gradients_can_pass(op, tensors, is_native)
        result = dispatcher.call(op, (), tuple(args), kwargs)
    if operation(op).written:
        return args[0] if isinstance(result, Tensor) else result
    if not (has_history and torch.is_grad_enabled()):
        return result
    return each_tensor(result, lambda out: hold(out) if _is_plain(out) else out)


def _is_plain(tensor: Tensor) -> bool:
    return not isinstance(tensor, Share) and is_ordinary(tensor)


def _check_gradients_can_pass(op: Any, tensors: list[Tensor], is_native: bool) -> None:
    if torch.is_grad_enabled():
        plain = [tensor for tensor in tensors if not isinstance(tensor, Share)]
        is_lost = bool(operation(op).written) and not isinstance(tensors[0], Share)
        is_lost = is_lost and any(tensor.requires_grad for tensor in plain)
    else:
        # A Function written in C++ turns gradients off, and hangs its own on the result.
        is_expected = world.call.has_gradients if world.call else not world.is_inside
        is_lost = is_native and is_expected and not world.is_in_function and name_of(op) != "detach"
    if is_lost:
        raise AbreastError(
            f"native code has run `{name_of(op)}` on a share of the batch, in a way that would "
            "lose its gradient\n  cause: such code, unlike an operation registered with torch, "
            "can't be followed\nhint: run its module whole: `parallel(model, whole=[name])`"
        )
