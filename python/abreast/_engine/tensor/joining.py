"""Turns shares into whole tensors or into plain rows, and rows into shares.

Joining a cell gathers its memory once. Each share on it becomes a true view of that memory, so
changes in place keep their meaning; and its gradient still goes to the rows that it had, so hooks
and `autograd.grad` find there all that depends on it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast._compat.autograd import OwnFunction
from abreast._compat.dispatch import untransformed
from abreast._compat.tensors import is_view
from abreast._engine.grads import crossings, deferred
from abreast._engine.tensor import chunks
from abreast._engine.tensor.layout import Layout, Spec, laid_out, view_on
from abreast._engine.tensor.share import Origin, Share, from_rows, stays_lazy, typed_like, untyped
from abreast._engine.world import (
    OTHER_PROCESS,
    OTHER_THREAD,
    SMALL_BYTES,
    TRANSFORMED,
    kept_apart_by,
)
from abreast._errors import AbreastError
from abreast._native.steady import Cell

_ROWS = "abreast: rows"


class Behind(NamedTuple):
    """The rows that a whole tensor was joined from, on which more than it depends."""

    rows: Tensor
    layout: Layout
    history: chunks.History | None


def behind(plain: Tensor) -> Behind | None:
    node: Any = plain.grad_fn
    return None if node is None else node.metadata.get(_ROWS)


def rows_of(share: Share) -> Tensor:
    """All this worker's rows of a share that is cut."""
    cell = share._cell
    if cell.history is None:
        return share._rows
    base = chunks.merged(cell)
    if share._rows is cell.rows:
        return base
    with torch.inference_mode(base.is_inference()):
        base = base.detach() if share._rows.grad_fn is None else base
        return view_on(base, share._spec.by_worker.local, share._spec.dtype)


def rows_as(tensor: Tensor, layout: Layout) -> Tensor:
    """This worker's rows of any tensor, as `layout` divides it."""
    layout = layout.by_worker
    if isinstance(tensor, Share) and tensor._plain is None:
        found = tensor._spec.layout
        if found and found.by_worker == layout:
            return rows_of(tensor)
    return crossings.cut(untyped(readable(tensor)), layout)


def share_of(rows: Tensor, spec: Spec, origin: Origin | None = None) -> Share:
    """The share with a gapless spec, of which these are all this worker's rows."""
    assert spec.layout
    with torch.set_grad_enabled(rows.requires_grad):
        if spec.layout.chunks == 1:
            return from_rows(laid_out(rows, *spec.local[:2]), spec, origin)
        return chunks.share_of(laid_out(rows, *spec.by_worker.local[:2]), spec, origin)


def contiguous_share(rows: Tensor, layout: Layout, origin: Origin | None = None) -> Share:
    return share_of(rows, crossings.contiguous_spec(rows, layout), origin)


class _Join(OwnFunction):
    @staticmethod
    def forward(ctx: Any, spec: Spec, views: list[list[Any]], rows: Tensor, *_: Tensor) -> Tensor:
        """`views` has a layout for each further tensor, and will have its gradient beside that."""
        ctx.set_materialize_grads(False)
        ctx.layout, ctx.views, ctx.leads_to_rows = spec.layout, views, True
        return crossings.gathered(rows, spec)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        grads = [(ctx.layout, grad), *map(tuple, ctx.views)]
        for view in ctx.views:
            view[1] = None
        return None, None, *(g if g is None else crossings.cut_gradient(g, cut) for cut, g in grads)


def _divert(view: Tensor, into: list[Any]) -> None:
    """Sends a view's gradient past its base, until a change in place gives it a new node."""

    def take(grads: Sequence[Tensor | None]) -> tuple[None]:
        into[1] = grads[0]
        return (None,)

    assert view.grad_fn
    view.grad_fn.register_prehook(take)


def _tie(plain: Tensor, cell: Cell, rows: Tensor, layout: Any) -> None:
    node: Any = plain.grad_fn
    if cell.was_read and node is not None:
        node.metadata[_ROWS] = Behind(rows, layout, cell.history)


def _check_may_meet(spec: Spec) -> None:
    where = {OTHER_THREAD: "another thread", OTHER_PROCESS: "a child process"}
    if (reason := kept_apart_by()) and reason != TRANSFORMED:
        raise AbreastError(
            f"{where.get(reason, 'code that one worker runs alone')} reads a result of shape "
            f"{list(spec.size)}, of which this worker holds only its own rows\n"
            "  cause: a result of over 1 MiB is joined when the script reads it or hands it over, "
            "and this one got there in another way, such as a shared list\n"
            "hint: pass it as an argument or through a queue, or call `.numpy()` on it first"
        )


def join(cell: Cell) -> None:
    """Makes a cell and all its shares whole. A collective, unless it is whole already."""
    if cell.rows is None:
        return
    _check_may_meet(cell.spec)
    if kept_apart_by():
        with untransformed():
            return _join(cell)
    return _join(cell)


def _join(cell: Cell) -> None:
    rows = chunks.merged(cell) if cell.history else cell.rows
    spec, shares = cell.spec.by_worker if cell.history else cell.spec, cell.shares()
    views = [s for s in shares if s._rows is not cell.rows]
    # Those of chunks have no history but their base's.
    own = [] if cell.history else [s for s in views if _has_history(s._rows)]
    diverted = {id(s): [s._spec.layout, None] for s in own}

    with torch.inference_mode(rows.is_inference()):  # Which turns gradients on, if it is not.
        whole = _Join.apply(spec, [*diverted.values()], rows, *(s._rows for s in own))
        _tie(whole, cell, rows, spec.layout)
        for share in shares:
            base = whole if _has_history(share._rows) or not whole.requires_grad else whole.detach()
            if share._rows is cell.rows:
                share._plain = base
            else:
                share._plain = view_on(base, share._spec.geometry, share._spec.dtype)
            if id(share) in diverted:
                _divert(share._plain, diverted[id(share)])
                _tie(share._plain, cell, share._rows, share._spec.layout)
            if not hasattr(share, "_kept"):
                share._rows = None
    cell.rows = cell.history = None


def _has_history(rows: Tensor) -> bool:
    return rows.grad_fn is not None or (rows.requires_grad and not is_view(rows))


def joined(tensor: Tensor) -> Tensor:
    """Any tensor as a plain one, with its memory and its history."""
    if not isinstance(tensor, Share):
        return tensor
    if deferred.is_unsummed(tensor):
        _check_may_meet(tensor._spec)
        deferred.finish(tensor)
    elif tensor._plain is None:
        join(tensor._cell)
    return tensor._plain  # type: ignore[return-value]


def readable(tensor: Tensor) -> Tensor:
    """The same, for reading. A small view of a large cell is gathered alone."""
    if isinstance(tensor, Share) and tensor._plain is None and tensor._rows is not None:
        in_cell = tensor._cell.spec.nbytes
        if in_cell > SMALL_BYTES and 2 * tensor._spec.nbytes <= in_cell and not kept_apart_by():
            return copy_of(tensor)
    return joined(tensor)


def copy_of(tensor: Tensor) -> Tensor:
    """The value and the history of any tensor in a plain one. A share stays as it is."""
    if not isinstance(tensor, Share) or tensor._plain is not None or tensor._rows is None:
        return joined(tensor)
    _check_may_meet(tensor._spec)
    rows, spec = rows_of(tensor), tensor._spec.gapless.by_worker
    with torch.inference_mode(rows.is_inference()):
        copy: Tensor = _Join.apply(spec, [], rows)
    _tie(copy, tensor._cell, rows, spec.layout)
    return copy


def whole(tensor: Tensor) -> Tensor:
    """Any tensor as the script would have it in one process. A collective if it is a share."""
    return typed_like(tensor, readable(tensor)) if isinstance(tensor, Share) else tensor


def whole_if_small(tensor: Tensor) -> Tensor:
    return whole(tensor) if isinstance(tensor, Share) and not stays_lazy(tensor) else tensor
