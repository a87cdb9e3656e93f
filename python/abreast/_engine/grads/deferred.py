"""`accumulate=k`: a weight's terms are added up on each worker, and summed once in k backwards.

Meanwhile its `.grad` is a share that has neither rows nor a value. Any use of it finishes the sums.
"""

from dataclasses import dataclass
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from abreast._engine.grads import buckets
from abreast._engine.tensor.layout import whole_spec
from abreast._engine.tensor.share import Share
from abreast._engine.world import Backward, dispatcher

backwards_per_sum: Any = WeakTensorKeyDictionary()
"""For the parameters of `parallel(model, accumulate=k)`, k."""

_waiting: "dict[int, ref[Share]]" = {}
"""By the weight's address, in the order in which the sums were begun."""


@dataclass
class Unsummed:
    """The history of such a share."""

    weight: "ref[Tensor]"
    earlier: Tensor | None
    """The plain `.grad` that the sum is to be added to."""
    term: Tensor
    backwards: int = 1


def add(weight: Tensor | None, term: Tensor) -> Tensor | None:
    """Takes in a backward's term. Returns what is to be summed now, if anything."""
    if weight is None or weight not in backwards_per_sum:
        return term
    grad = weight.grad
    if isinstance(grad, Share) and isinstance(unsummed := grad._cell.history, Unsummed):
        unsummed.term.add_(term)
        unsummed.backwards += 1
        if unsummed.backwards < backwards_per_sum[weight]:
            return None
        weight.grad = unsummed.earlier
        return _give_up(weight, grad)
    spec = whole_spec(weight, None)
    share = dispatcher.share(Share, dispatcher.cell(None, spec, None), spec, None)
    share._cell.history = Unsummed(ref(weight), grad, torch.empty_like(weight).copy_(term))
    weight.grad = share
    _waiting.pop(id(weight), None)
    _waiting[id(weight)] = ref(share)
    return None


def _give_up(weight: Tensor, share: Share) -> Tensor:
    """The term goes to autograd, and the share stands for whatever `.grad` then becomes."""
    del _waiting[id(weight)]
    unsummed = share._cell.history
    share._cell.history = ref(weight)
    return unsummed.term


def is_unsummed(value: Any) -> bool:
    return isinstance(value, Share) and value._plain is None and value._rows is None


def has_sums() -> bool:
    return any(pointer() is not None for pointer in _waiting.values())


def finish(share: Share | None = None) -> None:
    """Finishes every sum that waits, `share`'s among them. A collective."""
    if share is not None and not isinstance(share._cell.history, Unsummed):
        grad = share._cell.history().grad
        if is_unsummed(grad):
            finish(grad)
        share._plain = grad._plain if isinstance(grad, Share) else grad
        return
    shares = [share for pointer in _waiting.values() if (share := pointer()) is not None]
    _waiting.clear()
    backward = Backward(stores=True)
    with torch.no_grad():
        places = [buckets.add(backward, [share._cell.history.term]) for share in shares]
        buckets.start_all(backward)
        for share, (bucket, place) in zip(shares, places, strict=True):
            unsummed, (grad,) = share._cell.history, bucket.take(place, 1)
            if unsummed.earlier is not None:
                grad = unsummed.earlier.add_(grad)
            elif grad.stride() != unsummed.term.stride():
                grad = unsummed.term.copy_(grad)
            share._plain, share._cell.history = grad, None
            if (weight := unsummed.weight()) is not None and weight.grad is share:
                weight.grad = grad
