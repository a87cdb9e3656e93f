"""Private facts about tensors, and the means to make one that has no memory."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from abreast._compat import patched
from abreast._compat.checks import expect_members, relied_on

with relied_on():
    make_wrapper = Tensor._make_wrapper_subclass
    # Native code that reads a wrapper's memory directly would otherwise follow a null pointer.
    guard_memory = torch._C._set_throw_on_mutable_data_ptr
    no_torch_function = torch._C._disabled_torch_function_impl
    flatten = torch._C._nn.flatten_dense_tensors
    unflatten = torch._C._nn.unflatten_dense_tensors
    multiply_all, copy_all, norms_of = (
        torch._foreach_mul_,
        torch._foreach_copy_,
        torch._foreach_norm,
    )
    parse_to = torch._C._nn._parse_to
    attention_backend = torch._fused_sdp_choice
    safe_softmax = torch._safe_softmax
    is_view, is_zero_tensor = Tensor._is_view, Tensor._is_zerotensor
    no_overrides = torch._C.DisableTorchFunction
    sparse_indices, sparse_values, sparse_count = Tensor._indices, Tensor._values, Tensor._nnz
    unsafe_index = torch.ops.aten._unsafe_index.Tensor
    when_cuda_starts = torch.cuda._lazy_call
    expect_members(Tensor, "_backward_hooks _post_accumulate_grad_hooks")

    VERSION = "_version"
    version: Callable[[Tensor], int] = attrgetter(VERSION)
    """How often its memory has been changed in place. An inference tensor has no such count."""

    _MEMBERS: Any = vars(torch._C.TensorBase)
    _FIELDS = "requires_grad", "layout", "shape", "dtype", "is_cpu", "stride"
    FIELDS = {"version": _MEMBERS[VERSION], **{name: _MEMBERS[name] for name in _FIELDS}}

    _DATA = _MEMBERS["data"]
    set_data: Callable[[Tensor, Tensor], None] = _DATA.__set__
    _batch_norm_backend = vars(torch._C)["_select_batch_norm_backend"]
    _NATIVE = vars(torch._C)["_BatchNormBackend"].Native


def takes_cudnn_batch_norm(x: Tensor, *per_channel: Tensor | None) -> bool:
    if any(tensor is None for tensor in per_channel[:2]):
        return False
    with no_overrides():
        weight, bias, *running = per_channel
        running = [weight if tensor is None else tensor for tensor in running]
        backend = _batch_norm_backend(x, weight, bias, *running, True, 1e-5)
    return backend != _NATIVE


def has_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def name_of(func: Any) -> str:
    """What `__torch_function__` calls `func`. A property's reader has the property's name, and
    its writer that name with `=`."""
    name: str = getattr(func, "__name__", "")
    if name not in ("__get__", "__set__", "__delete__"):
        return name.partition(".")[0]
    own = "data" if func.__self__ is Tensor.__dict__.get("data") else ""
    return (own or getattr(func.__self__, "__name__", "")) + "=" * (name != "__get__")


def on_data_assignment(plain_value: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Passes the value of `tensor.data = value`, which torch doesn't dispatch, through a hook."""

    def assign(tensor: Tensor, value: Tensor) -> None:
        set_data(tensor, plain_value(tensor, value))

    patched.DATA.put(property(_DATA.__get__, assign))
