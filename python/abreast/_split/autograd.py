"""The crossings between plain tensors and shares, each the derivative of another.

Being differentiable in pairs, they give second derivatives too.
"""

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.autograd import Function
from torch.utils._python_dispatch import TorchDispatchMode

from abreast import _record
from abreast._split import gradients, meter, witness
from abreast._split.joining import pin, undo_cuts
from abreast._split.layout import Layout, contiguous_strides, cut_spec, laid_out
from abreast._split.share import Origin, Share, from_rows, from_term, hold
from abreast._split.state import state
from abreast._tensors import is_dense

_is_batched = torch._C._functorch.is_legacy_batchedtensor

open_crossings: WeakSet[Any] = WeakSet()
"""The nodes behind which a graph holds plain rows, and that a backward may still pass through."""


def _open(node: Any) -> None:
    open_crossings.add(node)
    if meter.current:
        meter.current.enter_rows()


def _close(node: Any) -> None:
    if not torch._C._autograd._get_current_graph_task_keep_graph():
        open_crossings.discard(node)


class _Aliasing(TorchDispatchMode):
    """Answers `alias` with a share. Autograd then treats it as a view of the plain tensor, so a
    layer that changes its input in place changes the caller's tensor and history as it would."""

    def __init__(self, layout: Layout | None, origin: Origin | None) -> None:
        self.layout, self.origin = layout, origin

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import it, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        (tensor,) = args
        plain = tensor.joined() if type(tensor) is Share else tensor
        # A tensor of our own, since the caller may give theirs another shape or memory later.
        with torch._C._InferenceMode(plain.is_inference()):
            plain = plain.detach()
            return hold(plain, self.layout, self.origin) if self.layout else pin(plain)


def cut(tensor: Tensor, layout: Layout | None, origin: Origin | None = None) -> Tensor:
    """A view of a whole tensor whose users each take their rows; with no layout, all rows."""
    torch._C._push_on_torch_dispatch_stack(_Aliasing(layout, origin))
    try:
        share = torch.ops.aten.alias.default(tensor)
    finally:
        torch._C._pop_torch_dispatch_stack(None)
    if share.grad_fn is not None:
        share.grad_fn.register_hook(_join_gradient)
    return share


def _join_gradient(grads: tuple[Tensor | None], _: Any) -> tuple[Tensor] | None:
    _record.runs_whole()  # What came before the cut.
    # A copy, because autograd may hand the same gradient on to something else.
    return (_Join.apply(grads[0], True),) if type(grads[0]) is Share else None


def join(tensor: Tensor) -> Tensor:
    """A plain tensor with the value and the history of any tensor."""
    return _Join.apply(tensor, False) if type(tensor) is Share else tensor


class _Join(Function):
    @staticmethod
    def forward(ctx: Any, share: Share, copies: bool) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.layout = share.spec.layout
        return (share.gathered() if copies else share.readable()).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if ctx.layout and type(grad) is Tensor and can_cut(grad):
            witness.see(grad.real if grad.is_complex() else grad)
            grad = cut(grad, ctx.layout) if grad.requires_grad else hold(grad, ctx.layout)
        return grad, None


def can_cut(tensor: Tensor) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()
    is_transformed = torch._C._are_functorch_transforms_active() or _is_batched(tensor)
    return is_dense(tensor) and not (is_lazy or is_transformed) and tensor.numel() > 0


def recut(user: str, tensor: Tensor, layout: Layout) -> Tensor:
    """Any tensor as a share with this layout."""
    if type(tensor) is Share:
        if tensor.spec.layout == layout:
            return tensor
        if tensor.spec.layout:
            undo_cuts(user, [tensor])
        tensor = join(tensor)
    return cut(tensor, layout)


def to_rows(user: str, tensor: Tensor, layout: Layout) -> Tensor:
    """This worker's rows as a plain tensor, for code that is to run without the tracker."""
    _record.runs_split()
    state.mark(len(user))
    return _ToRows.apply(recut(user, tensor, layout), user)


class _ToRows(Function):
    @staticmethod
    def forward(ctx: Any, share: Share, user: str) -> Tensor:
        ctx.user, ctx.layout = user, share.spec.layout
        _open(ctx)
        return (
            share.local() if share.cell.is_local else ctx.layout.rows_of(share.joined())
        ).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        _close(ctx)
        return FromRows.apply(grad.clone(), ctx.layout, None, ctx.user), None


class FromRows(Function):
    """The contiguous share that is made of each worker's plain rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, layout: Layout, origin: Origin | None, user: str) -> Tensor:
        ctx.user, ctx.layout = user, layout
        if meter.current:
            meter.current.leave_rows()
        size = list(rows.shape)
        size[layout.dim] = layout.whole_size
        spec = cut_spec(size, contiguous_strides(size), rows.dtype, layout)
        return from_rows(laid_out(rows.detach(), *spec.local[:2]), spec, origin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return to_rows(ctx.user, grad, ctx.layout), None, None, None


class UseWithRows(Function):
    """A whole tensor, such as a weight, for use with plain rows. Its gradient is then a sum."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        _open(ctx)
        return (tensor.joined() if type(tensor) is Share else tensor).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        _close(ctx)
        gradients.finish_later()
        return None if grad is None else _Sum.apply(grad)


class _Sum(Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor) -> Tensor:
        if meter.current:
            meter.current.leave_rows()
        # A copy, because it is summed in place and two biases may have been given one gradient.
        return from_term(term.detach().clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return UseWithRows.apply(grad)
