"""The operations by which a compiled graph meets the other workers.

Inside a graph, the gradient of a whole tensor is this worker's term of it, as a stand-in's is.
So `total` is its own derivative, and taking rows needs no collective either way.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast._compat import compiler
from abreast._compat.autograd import OwnFunction
from abreast._engine import peers
from abreast._engine.grads import stand_ins
from abreast._engine.world import world

_library = torch.library.Library("abreast", "FRAGMENT")
Function = Callable[..., Any]


def _operation(schema: str, blank: Function, meets: bool = True) -> Callable[[Function], Any]:
    """One that compilers call as it is. `blank` gives a result of the right shape."""

    def define(body: Function) -> Any:
        # The workers compare what they are about to do on the host, which no CUDA graph records.
        tags = (torch.Tag.cudagraph_unsafe,) if meets else ()
        name = _library.define(schema, tags=tags)
        _library.impl(name, body, "CompositeExplicitAutograd")
        torch.library.register_fake(f"abreast::{name}", blank, lib=_library)
        if meets:
            compiler.keep_in_order(_library, name)
        return getattr(torch.ops.abreast, name).default

    return define


def _composite(schema: str, body: Function) -> Any:
    """One that compilers look into. Their caches take a graph that has it, but not a Function."""
    name = _library.define(schema)
    _library.impl(name, body, "CompositeImplicitAutograd")
    return getattr(torch.ops.abreast, name).default


def _resized(tensor: Tensor, dim: int, size: Any) -> Tensor:
    return tensor.new_empty([*tensor.shape[:dim], size, *tensor.shape[dim + 1 :]])


@_operation("summed(Tensor term, str tag) -> Tensor", lambda term, _: term.new_empty(term.shape))
def _summed(term: Tensor, tag: str) -> Tensor:
    result = term.clone(memory_format=torch.contiguous_format)
    if result.numel():
        peers.sum(result, tag)
    return result


class _Total(OwnFunction):
    @staticmethod
    def forward(ctx: Any, term: Tensor, tag: str) -> Tensor:
        ctx.tag = tag
        return _summed(term, tag)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return total(grad, f"the gradient of {ctx.tag}"), None


total = _composite("total(Tensor term, str tag) -> Tensor", _Total.apply)


@_operation(
    "gathered(Tensor rows, int dim, SymInt size, SymInt blocks, Tensor counts, str tag) -> Tensor",
    lambda rows, dim, size, *_: _resized(rows, dim, size),
)
def _gathered(rows: Tensor, dim: int, size: int, blocks: int, counts: Tensor, tag: str) -> Tensor:
    whole, periods = _resized(rows, dim, size), math.prod(rows.shape[:dim]) * blocks
    if whole.numel():
        a_row = whole.numel() // periods // sum(each := counts.tolist())
        peers.gather(rows.contiguous(), whole, periods, [count * a_row for count in each], tag)
    return whole


class _Join(OwnFunction):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, positions: Tensor, dim: int, *more: Any) -> Tensor:
        ctx.save_for_backward(positions)
        ctx.dim, ctx.tag = dim, more[-1]
        return _gathered(rows, dim, *more)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        whole = total(grad, f"the gradient of {ctx.tag}")
        return whole.index_select(ctx.dim, *ctx.saved_tensors), *[None] * 6


join = _composite(
    "join(Tensor rows, Tensor positions, int dim, SymInt size, SymInt blocks, Tensor counts, "
    "str tag) -> Tensor",
    _Join.apply,
)


@_operation(
    "stacked(Tensor own, int workers, str tag) -> Tensor",
    lambda own, workers, _: own.new_empty((workers, *own.shape)),
)
def stacked(own: Tensor, workers: int, tag: str) -> Tensor:
    return peers.stack(own, tag)


class _Moments(OwnFunction):
    """The mean and the variance over dimensions that have the batch, in one exchange each way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dims: list[int], workers: int) -> tuple[Tensor, Tensor]:
        var, mean = torch.var_mean(x, dims, correction=0, keepdim=True)
        count = torch.ones_like(mean) * math.prod(x.size(dim) for dim in dims)
        own = torch.stack([count, mean, var])
        counts, means, variances = stacked(own, workers, "a mean and a variance").unbind(1)
        count = counts.sum(0)
        mean = (counts * means).sum(0) / count
        ctx.save_for_backward(x, mean, count)
        return mean, (counts * (variances + (means - mean).square())).sum(0) / count

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        x, mean, count = ctx.saved_tensors
        of_mean, of_var = (
            total(torch.stack(grads), "the gradients of a mean and a variance") / count
        )
        return of_mean + 2 * of_var * (x - mean), None, None


moments = _composite(
    "moments(Tensor x, int[] dims, int workers) -> (Tensor, Tensor)", _Moments.apply
)


@_operation("offer(Tensor?[] terms, Tensor call, int group) -> ()", lambda *_: None)
def _offer(terms: Sequence[Tensor | None], call: Tensor, group: int) -> None:
    if world.backward:
        stand_ins.offer(int(call), group, terms)


class _Early(OwnFunction):
    """A compiled backward returns all its gradients at its end. These leave once they are made."""

    @staticmethod
    def forward(ctx: Any, call: Tensor, group: int, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(call)
        ctx.group = group
        return tuple(weight.view_as(weight) for weight in weights)

    @staticmethod
    def backward(ctx: Any, *terms: Tensor | None) -> tuple[None, ...]:
        _offer(terms, *ctx.saved_tensors, ctx.group)
        return (None,) * (2 + len(terms))


early = _composite(
    "early(Tensor[] weights, Tensor call, int group) -> Tensor[]",
    lambda weights, call, group: list(_Early.apply(call, group, *weights)),
)


@_operation(
    "drawn_rows(Tensor draw, int dim, Tensor positions) -> Tensor",
    lambda draw, dim, positions: _resized(draw, dim, positions.size(0)),
    meets=False,
)
def drawn_rows(draw: Tensor, dim: int, positions: Tensor) -> Tensor:
    return draw.index_select(dim, positions)


MEETINGS = {total, join, stacked, moments, early}
"""None may be repeated for a checkpoint, since the workers' compilers might choose differently."""
