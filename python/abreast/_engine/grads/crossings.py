"""The crossings between whole tensors and this worker's rows. Backward meets Python only here.

They come in pairs, each the derivative of the other, which gives derivatives of any order: `cut`
and `gather`, `total` and the dispatcher's `used`, `muted` and `zeroed`. All take plain tensors.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from abreast._compat.autograd import OwnFunction, for_each, is_batched, keeps_graph
from abreast._compat.tensors import is_zero_tensor, sparse_indices, sparse_values
from abreast._engine import peers
from abreast._engine.grads import repeats
from abreast._engine.guards import witness
from abreast._engine.tensor.layout import Layout, Spec, contiguous_strides, cut_spec, flat, laid_out
from abreast._engine.world import dispatcher, world
from abreast._errors import AbreastError
from abreast._runtime import record

open_crossings: WeakSet[Any] = WeakSet()
"""The nodes at which rows enter a graph, and that a backward may still reach."""


def enter(node: Any) -> None:
    node.workers = len(world.speeds)
    open_crossings.add(node)


def leave(node: Any) -> None:
    if node.workers != len(world.speeds):
        raise AbreastError(
            "this backward needs rows of workers that `-n auto` has shed since the forward\n"
            "hint: keep the workers, with `-n COUNT`"
        )
    if not keeps_graph():
        open_crossings.discard(node)


def _on_each(crossing: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    return for_each(crossing, tensor) if is_batched(tensor) else crossing(tensor)


def _is_recorded(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def cut(whole: Tensor, layout: Layout) -> Tensor:
    """This worker's rows."""
    return _Cut.apply(whole, layout) if _is_recorded(whole) else layout.as_in_a_share(whole)


def cut_gradient(grad: Tensor, layout: Layout) -> Tensor:
    """The same for a gradient, which each worker has computed for itself."""
    if is_batched(grad):
        return for_each(partial(cut_gradient, layout=layout), grad)
    witness.see(grad)
    return _Cut.apply(grad, layout) if _is_recorded(grad) else layout.rows_of(grad)


class _Cut(OwnFunction):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, layout: Layout) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.layout = layout
        enter(ctx)
        return layout.as_in_a_share(whole.detach()).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        leave(ctx)
        record.runs_whole()  # What came before the cut.
        repeats.follow_from(ctx)
        return None if grad is None else gather(grad, ctx.layout), None


def contiguous_spec(rows: Tensor, layout: Layout) -> Spec:
    size = list(rows.shape)
    size[layout.dim] = layout.whole_size
    return cut_spec(size, contiguous_strides(size), rows.dtype, rows.device, layout)


def gather(rows: Tensor, layout: Layout) -> Tensor:
    """The contiguous whole of every worker's rows."""
    return _on_each(lambda rows: _Gather.apply(rows, layout), rows)


def gathered(rows: Tensor, spec: Spec) -> Tensor:
    """The whole tensor with a gapless spec, outside autograd."""
    whole = rows.new_empty_strided(spec.size, spec.stride)
    if spec.nbytes:
        assert spec.grain and spec.layout
        rows = rows.clone() if is_zero_tensor(rows) else rows  # Autograd's zeros have no memory.
        mine = flat(laid_out(rows.resolve_conj(), *spec.local[:2]))
        mine = mine.new_empty(0) if spec.layout.is_spare else mine
        periods = whole.numel() // sum(spec.grain)
        peers.gather(mine, flat(whole), periods, spec.grain, f"joining {spec.name}")
    return whole


class _Gather(OwnFunction):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, layout: Layout) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.layout, ctx.leads_to_rows = layout, True
        return gathered(rows, contiguous_spec(rows, layout))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else cut_gradient(grad, ctx.layout), None


def total(term: Tensor, tag: str, is_spare: bool = False) -> Tensor:
    """The sum of every worker's term."""
    if is_batched(term):
        return for_each(partial(total, tag=tag, is_spare=is_spare), term)
    return _Total.apply(zeroed(term) if is_spare else term, tag)


class _Total(OwnFunction):
    @staticmethod
    def forward(ctx: Any, term: Tensor, tag: str) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.leads_to_rows = True
        if term.is_sparse:
            return _sparse_total(term, tag)
        result = term.resolve_conj().clone(memory_format=torch.contiguous_format)
        if result.numel():
            peers.sum(result, tag)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        if not (is_batched(grad) or grad.is_sparse):
            witness.see(grad)
        record.runs_split()
        return _on_each(dispatcher.used, grad), None


def _sparse_total(term: Tensor, tag: str) -> Tensor:
    """The entries of all terms, as autograd itself leaves them uncoalesced."""
    places, values = sparse_indices(term).contiguous(), sparse_values(term).contiguous()
    counts = [int(count) for count in peers.exchange(b"%d" % len(values), f"counting for {tag}")]
    all_places = places.new_empty((len(places), sum(counts)))
    all_values = values.new_empty((sum(counts), *values.shape[1:]))
    if all_values.numel():
        width = all_values[0].numel()
        peers.gather(places, all_places, len(places), counts, tag)
        peers.gather(values, all_values, 1, [count * width for count in counts], tag)
    return torch.sparse_coo_tensor(all_places, all_values, term.shape, check_invariants=False)


def used(whole: Tensor, is_spare: bool) -> Tensor:
    """A whole tensor for use with rows. Its gradient is the sum of what each worker's rows give."""
    stand_in = dispatcher.used(whole)
    return muted(stand_in) if is_spare else stand_in


def muted(tensor: Tensor) -> Tensor:
    """The same tensor, whose gradient is zero but stays in the graph."""
    return _Muted.apply(tensor) if _is_recorded(tensor) else tensor


def zeroed(tensor: Tensor) -> Tensor:
    """Zeros, whose gradient goes on to `tensor`."""
    return _on_each(_Zeroed.apply, tensor)


class _Muted(OwnFunction):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return None if grad is None else zeroed(grad)


class _Zeroed(OwnFunction):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return torch.zeros_like(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return None if grad is None else _on_each(muted, grad)


def led(whole: Tensor) -> Tensor:
    """For a result that each worker has computed whole, in a graph that adds up their gradients."""
    return _Led.apply(whole) if _is_recorded(whole) else whole


class _Led(OwnFunction):
    @staticmethod
    def forward(ctx: Any, whole: Tensor) -> Tensor:
        ctx.leads_to_rows = True
        return whole.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        if not is_batched(grad):
            witness.see(grad)
        record.runs_split()
        return zeroed(grad) if world.rank else grad


class WithValue(OwnFunction):
    """Has the value of its second tensor, and gives its gradient to the first."""

    @staticmethod
    def forward(ctx: Any, history: Tensor, value: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
