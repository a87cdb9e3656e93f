"""Hooks and `.grad` for a tensor whose gradient each worker has only its rows of.

That is a share, or a result that was joined from rows on which other results depend too. A hook
fires once, and is given the gradient of the whole tensor.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet, ref

import torch
from torch import Tensor

from abreast._engine.grads import stand_ins
from abreast._engine.tensor.joining import (
    behind,
    contiguous_share,
    joined,
    rows_as,
    rows_of,
    share_of,
)
from abreast._engine.tensor.layout import Layout
from abreast._engine.tensor.share import Share, become
from abreast._errors import AbreastError


def rows_behind(tensor: Any) -> tuple[Tensor, Layout] | None:
    """The rows at which all of a tensor's gradient arrives; None if that is at the tensor."""
    if isinstance(tensor, Share):
        if tensor._rows is None:
            return rows_behind(joined(tensor))
        assert tensor._spec.layout
        if tensor._plain is None and tensor._cell.history:
            _check_is_reached(tensor._cell.history)
            _stand_alone(tensor)
            return rows_of(tensor), tensor._spec.layout
        return tensor._rows, tensor._spec.layout.by_worker
    if not isinstance(tensor, Tensor) or (found := behind(tensor)) is None:
        return None
    _check_is_reached(found.history)
    return found.rows, found.layout


def _check_is_reached(history: Any) -> None:
    if history and history.was_passed:
        raise AbreastError(
            "with `max_rows`, the gradient of a tensor inside the model must be asked for before "
            "anything is reduced from it\nhint: call `retain_grad()` on it as soon as it is made"
        )


def _stand_alone(share: Share) -> None:
    """Chunks are computed from a cell's base, so a view of them needs a cell of its own."""
    if share._rows is not share._cell.rows:
        become(share, share_of(rows_of(share), share._spec.gapless, share._cell.origin))


def on_whole(hook: Callable[[Tensor], Any], layout: Layout, joins: bool) -> Callable[[Any], Any]:
    """A hook for rows, from one for the whole tensor."""
    layout = layout.by_worker

    def on_rows(grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        given: Tensor = contiguous_share(grad, layout)
        given = joined(given) if joins else given
        result = hook(given)
        return rows_as(given if result is None else result, layout)

    return on_rows


def register_hook(plainly: Any, tensor: Tensor, hook: Callable[[Tensor], Any]) -> Any:
    if tensor.requires_grad and (found := rows_behind(tensor)):
        stand_ins.watch()
        return plainly(found[0], on_whole(hook, found[1], not isinstance(tensor, Share)))
    return plainly(joined(tensor), hook)


@dataclass(eq=False)
class Kept:
    """Keeps a tensor's `.grad` in line with that of its rows, between backwards."""

    owner: "ref[Tensor]"
    rows: Tensor
    layout: Layout
    number: int
    grad: Tensor | None = None
    """A share's. A plain tensor has its own."""

    def read(self) -> Tensor | None:
        owner = self.owner()
        if (rows := self.rows.grad) is not None:
            self.rows.grad = None
            new: Tensor = contiguous_share(rows, self.layout)
            self.grad = new if self.grad is None else self.grad + new
            if owner is not None and not isinstance(owner, Share):
                owner.grad, self.grad = self.grad if owner.grad is None else owner.grad + new, None
        return self.grad


_kept: WeakSet[Kept] = WeakSet()
_made = 0


def keep_gradient(tensor: Tensor, rows: Tensor, layout: Layout) -> None:
    global _made
    _made += 1
    kept = Kept(ref(tensor), rows, layout.by_worker, _made)
    _kept.add(kept)
    if isinstance(tensor, Share):
        tensor._kept = kept
    else:
        node: Any = tensor.grad_fn
        node.metadata["abreast: kept"] = kept


def retain_grad(plainly: Any, tensor: Tensor) -> None:
    if not (tensor.requires_grad and (found := rows_behind(tensor))):
        return plainly(joined(tensor))
    if not any(kept.owner() is tensor for kept in _kept):
        plainly(found[0])
        keep_gradient(tensor, *found)


def collect() -> None:
    """After a backward, hands the gradients of rows to the tensors that they belong to."""
    if _kept:
        with torch.set_grad_enabled(True):
            for kept in sorted(_kept, key=lambda kept: kept.number):
                kept.read()


def node_of(share: Share) -> Any:
    """A share's `grad_fn`: that of its rows, under the same name."""
    if (node := share._rows.grad_fn) is None:
        return None
    return type(type(node).__name__, (_Node,), {})(node, share)


class _Node:
    def __init__(self, node: Any, share: Share) -> None:
        self._node, self._layout, self._output = node, share._spec.layout, share._rows.output_nr

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)

    def __eq__(self, other: object) -> bool:
        return self._node is getattr(other, "_node", other)

    def __hash__(self) -> int:
        return id(self._node)

    def __repr__(self) -> str:
        return repr(self._node)

    def register_hook(self, hook: Any) -> Any:
        raise AbreastError(
            "a hook on the `grad_fn` of a tensor inside a parallel model would see one worker's "
            "part of each gradient\nhint: register it on the tensor or on the module, or run the "
            "module whole: `parallel(model, whole=[name])`"
        )

    register_prehook = register_hook
