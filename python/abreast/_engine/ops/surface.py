"""The methods and properties that are about a tensor, and not calls that compute with it."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast._compat import tensors as private
from abreast._compat.dispatch import body_of
from abreast._engine.grads import deferred, hooks, owned
from abreast._engine.grads.crossings import WithValue
from abreast._engine.ops.request import Handler
from abreast._engine.ops.whole import run_whole
from abreast._engine.tensor.absent import Absent
from abreast._engine.tensor.joining import copy_of, joined, readable, rows_as, rows_of, share_of
from abreast._engine.tensor.share import Share, become, from_rows, hold, is_cut, typed_like
from abreast._engine.world import dispatcher
from abreast._values.arguments import Args, Kwargs


def _has_rows(share: Any) -> bool:
    return isinstance(share, Share) and share._rows is not None


def _of_rows(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A question to which any rows give the whole tensor's answer."""
    share = args[0]
    if deferred.is_unsummed(share):
        return func(share._cell.history.term, *args[1:], **kwargs)
    return func(share._rows if _has_rows(share) else joined(share), *args[1:], **kwargs)


def _of_wrapper(func: Any, args: Args, kwargs: Kwargs) -> Any:
    if args[0]._plain is not None:
        return func(args[0]._plain, *args[1:], **kwargs)
    with private.no_overrides():
        return func(*args, **kwargs)


def _of_copy(func: Any, args: Args, kwargs: Kwargs) -> Any:
    share = args[0]
    plain = joined(share).detach().requires_grad_(share.requires_grad)
    return getattr(typed_like(share, plain), private.name_of(func))(*args[1:], **kwargs)


def _deepcopy(func: Any, args: Args, kwargs: Kwargs) -> Any:
    share = args[0]
    if not share.is_leaf:
        return deepcopy(joined(share))  # Raises torch's own error.
    return _of_copy(func, args, kwargs)


def _repr(func: Any, args: Args, kwargs: Kwargs) -> str:
    share = args[0]
    node, plain = share.grad_fn, readable(share).detach()
    if node is None:
        return repr(typed_like(share, plain.requires_grad_(share.requires_grad)))
    return f"{typed_like(share, plain)!r}"[:-1] + f", grad_fn=<{type(node).__name__}>)"


def _data(func: Any, args: Args, kwargs: Kwargs) -> Tensor:
    share = args[0]
    if _has_rows(share) and is_cut(share):
        return dispatcher.share(Share, share._cell, share._spec, share._rows.data)
    spec = share._spec
    return hold(joined(share).data, spec.layout, share._cell.origin, pins=spec.is_pinned)


def _assign_data(func: Any, args: Args, kwargs: Kwargs) -> None:
    """The share keeps its history, and its views keep their memory."""
    share, value = args
    spec = share._spec
    is_alike = (value.shape, value.dtype, value.device) == (spec.size, spec.dtype, spec.device)
    if is_cut(value) and is_cut(share) and is_alike and spec.layout and not share._cell.history:
        rows, cell = share._rows, share._cell
        if cell.rows is rows:
            with torch.enable_grad():
                cell.rows = WithValue.apply(rows, rows)
        with torch.no_grad():
            private.set_data(rows, share_of(rows_as(value, spec.layout), spec.gapless)._rows)
        return become(share, from_rows(rows, spec.gapless, cell.origin))
    plain = joined(share)
    private.set_data(plain, joined(value))
    hint = spec.layout if plain.shape == spec.size else None
    return become(share, hold(plain, hint, share._cell.origin))


def plain_value(tensor: Tensor, value: Tensor) -> Tensor:
    """What `tensor.data = value` assigns. A stand-in would go on with the old memory."""
    if isinstance(tensor, Share):
        return value
    if dispatcher.is_here():
        dispatcher.stand_ins.pop(id(tensor), None)
    owned.before_assigning(tensor, value)
    if isinstance(value, Absent):
        return value.detach()
    return joined(value) if isinstance(value, Share) else value


def _requires_grad_(func: Any, args: Args, kwargs: Kwargs) -> Tensor:
    share, wanted = args[0], args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
    is_in_chunks = is_cut(share) and share._cell.history and share._rows.requires_grad != wanted
    if is_in_chunks and len(share._cell.shares()) > 1:
        joined(share)  # Merged rows would be a copy, which no longer sees the others' writes.
    if not is_cut(share):
        if _has_rows(share):
            share._rows.requires_grad_(wanted)
        if share._plain.requires_grad != wanted:
            share._plain.requires_grad_(wanted)
    elif share._rows.requires_grad != wanted:
        if share._cell.history and share._rows.is_leaf:
            rows = rows_of(share).detach().clone().requires_grad_(wanted)
            become(share, share_of(rows, share._spec.gapless, share._cell.origin))
        else:
            share._rows.requires_grad_(wanted)
        if wanted and not hasattr(share, "_kept"):
            hooks.keep_gradient(share, rows_of(share), share._spec.layout)
    return share


def _is_leaf(func: Any, args: Args, kwargs: Kwargs) -> bool:
    share = args[0]
    return share._kept.rows.is_leaf if hasattr(share, "_kept") else _of_rows(func, args, kwargs)


def _retains_grad(func: Any, args: Args, kwargs: Kwargs) -> bool:
    share = args[0]
    return not share.is_leaf if hasattr(share, "_kept") else _of_rows(func, args, kwargs)


def _grad(func: Any, args: Args, kwargs: Kwargs) -> Tensor | None:
    share = args[0]
    if hasattr(share, "_kept"):
        return share._kept.read()
    return None if is_cut(share) else share._plain.grad


def _assign_grad(func: Any, args: Args, kwargs: Kwargs) -> None:
    share, grad = args[0], args[1] if len(args) > 1 else None
    if hasattr(share, "_kept"):
        share._kept.rows.grad, share._kept.grad = None, grad
    elif grad is not None or not is_cut(share):
        joined(share).grad = grad


def _grad_fn(func: Any, args: Args, kwargs: Kwargs) -> Any:
    share = args[0]
    if not _has_rows(share):
        return None if is_cut(share) else share._plain.grad_fn
    return None if share.is_leaf else hooks.node_of(share)


def _by_the_patch(name: str, func: Any, args: Args, kwargs: Kwargs) -> Any:
    return getattr(Tensor, name)(*args, **kwargs)


def _as_a_view(name: str, func: Any, args: Args, kwargs: Kwargs) -> Tensor:
    """`unsqueeze_` and its like."""
    share = args[0]
    if not is_cut(share):
        return run_whole(func, args, kwargs)
    view = getattr(share, name)(*args[1:], **kwargs)
    become(share, view if isinstance(view, Share) else hold(view))
    return share


def _apply_(func: Any, args: Args, kwargs: Kwargs) -> Tensor:
    return args[0].copy_(copy_of(args[0]).clone().apply_(*args[1:], **kwargs))


def _run_body(func: Any, args: Args, kwargs: Kwargs) -> Any:
    return body_of(func)(*args, **kwargs)


def _each(names: str, handler: Callable[..., Any]) -> dict[str, Handler]:
    return dict.fromkeys(names.split(), handler)


_IN_PLACE_VIEWS = "squeeze unsqueeze t transpose swapaxes swapdims as_strided detach"
_HANDLERS: dict[str, Handler] = {
    **_each("requires_grad output_nr _version is_inference is_pinned record_stream", _of_rows),
    **_each("shape size dim ndim ndimension __len__ dtype device layout", _of_wrapper),
    **_each("is_nested is_sparse is_sparse_csr names", _of_wrapper),
    **_each(
        "stride storage_offset is_contiguous numel nelement element_size itemsize", _of_wrapper
    ),
    **_each("nbytes is_floating_point is_complex is_conj is_neg is_signed get_device", _of_wrapper),
    **_each("is_cpu is_cuda is_meta is_mps is_xpu is_xla is_quantized is_mkldnn", _of_wrapper),
    **_each("__reduce_ex__ __format__", _of_copy),
    # These read or lend memory without asking the dispatcher.
    **_each("numpy __array__ tolist data_ptr const_data_ptr storage untyped_storage", run_whole),
    **_each("__dlpack__ __cuda_array_interface__ share_memory_ is_shared is_set_to", run_whole),
    **_each(
        "_base set_ resize_ resize_as_ map_ map2_ register_post_accumulate_grad_hook", run_whole
    ),
    **{f"{name}_": partial(_as_a_view, name) for name in _IN_PLACE_VIEWS.split()},
    **{name: partial(_by_the_patch, name) for name in ("register_hook", "retain_grad")},
    **_each("requires_grad_ requires_grad=", _requires_grad_),
    "__deepcopy__": _deepcopy,
    "__repr__": _repr,
    "apply_": _apply_,
    "backward": _run_body,
    "data": _data,
    "data=": _assign_data,
    "grad": _grad,
    "grad=": _assign_grad,
    "grad_fn": _grad_fn,
    "is_leaf": _is_leaf,
    "retains_grad": _retains_grad,
}


def handler_for(func: Any, name: str) -> Handler | None:
    if getattr(func, "__module__", None) == "torch.autograd":
        return _run_body
    return _HANDLERS.get(name)
