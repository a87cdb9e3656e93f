"""Takes one of dynamo's graphs down to ATen operations, without running any of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from abreast._compat.autograd import OwnFunction
from abreast._compat.dispatch import HigherOrderOperator, OpOverload
from abreast._engine.compiled.cutting import name_of
from abreast._engine.ops.operation import operation

_TORCHS_OWN = ("torch", "_operator", "builtins", "math", "abreast")
_ABOUT_AUTOGRAD = {
    *("_set_grad_enabled", "_enter_inference_mode", "_get_data_attr", "requires_grad_"),
    *("register_hook", "trace_wrapped", "retain_grad", "grad", "backward"),
}


def blank_like(tensor: Tensor, strides: Sequence[int] | None = None) -> Tensor:
    """A plain tensor that tracing can't tell from `tensor`. Its memory is never written."""
    offset = int(tensor.storage_offset()) if strides is None else 0
    strides = tensor.stride() if strides is None else strides
    span = sum(max(size - 1, 0) * step for size, step in zip(tensor.shape, strides, strict=True))
    with torch.inference_mode(tensor.is_inference()):
        memory = torch.empty(offset + span + 1, dtype=tensor.dtype, device=tensor.device)
        blank = memory.new_empty(0).set_(memory.untyped_storage(), offset, tensor.shape, strides)
        blank.requires_grad_(tensor.requires_grad)
        with torch.enable_grad():
            return blank if tensor.is_leaf else _NoLeaf.apply(blank)


class _NoLeaf(OwnFunction):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()


def operations_of(function: Callable[..., Any], tensors: Sequence[Tensor]) -> fx.GraphModule:
    # Left to itself, tracing turns `detach` into `alias`, which lets the gradient through.
    kept: Any = {torch.ops.aten.detach.default: lambda tensor: NotImplemented}
    return make_fx(function, kept, tracing_mode="fake", _allow_non_fake_inputs=True)(*tensors)


def trace(gm: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
    """The operations that `gm` runs on such inputs. Its own inputs are the tensors among them."""

    def run(*tensors: Tensor) -> tuple[Any, ...]:
        fresh = iter(tensors)
        return tuple(gm.forward(*(next(fresh) if isinstance(v, Tensor) else v for v in inputs)))

    tensors = [value for value in inputs if isinstance(value, Tensor)]
    traced = operations_of(run, tensors)
    traced.graph.eliminate_dead_code(lambda node: node.is_impure() or _draws(node))
    return traced


def first_draw(traced: fx.GraphModule) -> str | None:
    """The name of the first operation that draws random numbers."""
    return next((operation(n.target).name for n in traced.graph.nodes if _draws(n)), None)


def _draws(node: Any) -> bool:
    return isinstance(node.target, OpOverload) and operation(node.target).draws(
        node.args, node.kwargs
    )


def first_opaque(gm: fx.GraphModule) -> str | None:
    """The first call that a share can't be taken through, such as `cond` or a Triton kernel."""
    calls = (node for node in gm.graph.nodes if node.op.startswith("call_"))
    is_opaque = lambda target: isinstance(target, HigherOrderOperator)  # noqa: E731
    return next((name_of(n) for n in calls if is_opaque(n.target) or n.op == "call_module"), None)


def first_beyond_aten(gm: fx.GraphModule) -> str | None:
    """The first call whose gradient may be other than that of the operations that it runs."""
    for node in gm.graph.nodes:
        home = getattr(node.target, "__module__", None) or "torch"
        is_foreign = node.op == "call_function" and home.split(".")[0] not in _TORCHS_OWN
        if is_foreign or (node.op.startswith("call_") and name_of(node) in _ABOUT_AUTOGRAD):
            return name_of(node)
    return None
