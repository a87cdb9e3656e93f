"""Plans an ATen operation that is made of no others, as the tracker says."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast._engine import peers
from abreast._engine.grads.crossings import WithValue
from abreast._engine.ops.kernels import draws
from abreast._engine.ops.operation import (
    FACTORIES,
    Operation,
    fates_of,
    operation,
    output_layout,
    state_size,
)
from abreast._engine.ops.recipes import Fold, Recipe, planned, summed
from abreast._engine.ops.request import Request, Way, layout_of
from abreast._engine.ops.whole import run_whole
from abreast._engine.tensor import chunks
from abreast._engine.tensor.joining import joined
from abreast._engine.tensor.layout import Layout
from abreast._engine.tensor.share import is_cut
from abreast._engine.world import dispatcher
from abreast._native.steady import Plan
from abreast._values.arguments import Args, Kwargs


def plan(request: Request) -> Way:
    op = operation(request.func)
    if op.has_dynamic_shape:
        return _by_values
    return _plan(op, request)


def _plan(op: Operation, request: Request) -> Way:
    found = op.plan(request.args, request.kwargs, layout_of)
    if op.name in FACTORIES and found.reason:
        return _on_any_rows
    reason = found.reason
    if any(fate == "of the batch" for fate, _ in found.fates):
        reason = "unknown"
    if "out" in op.written or (op.written and not reason and not is_cut(request.tensors[0])):
        reason = "writes whole"
    if reason or not op.is_aten:
        only_reads = op.is_aten and not op.written  # Any other operation may do anything.
        return partial(run_whole, reason=reason, only_reads=only_reads)

    layout = Layout.of(found.layout)
    recipe = Recipe(
        [cut and Layout.of(cut) for cut in found.cuts],
        [output_layout(found, index) for index in range(len(found.fates))],
        written=[0] if op.written else [],
        can_raise=found.can_raise,
        rows_lead=not op.name.startswith("convolution"),
    )
    if found.size_arg:
        recipe.call = lambda *args, **kwargs: op.func(*state_size(op, found, args), **kwargs)
    if op.draws(request.args, request.kwargs):
        draws.make_exact(op, request, recipe)
    fates = fates_of(op, found) or ["kept"]
    for index, fate in enumerate(fates):
        tag = f"the {fate} of `{op.name}` over the batch"
        if fate in ("sum", "mean"):
            recipe.folds[index] = summed(tag, layout)
        elif fate in ("max", "min"):
            recipe.folds[index] = _extreme(fate, tag)
    if fates[0] == "mean":
        recipe.call = partial(_part_of_mean, op, layout.local_size / layout.whole_size)
    way = planned(request, recipe)
    return partial(_with_gradient_of_extreme, way) if fates[0] in ("max", "min") else way


def _by_values(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """The signature doesn't settle the result's shape: a mask's values decide what it selects."""
    request = Request(func, args, kwargs)
    masks = [t for t in request.tensors[1:] if t.dtype in (torch.bool, torch.uint8)]
    if any(not (is_cut(mask) or joined(mask).any()) for mask in masks):
        return run_whole(func, args, kwargs)  # A result without elements has no rows to tell apart.
    way = _plan(operation(func), request)
    return dispatcher.run(way, func, args, kwargs) if type(way) is Plan else way(func, args, kwargs)


def _on_any_rows(func: Any, args: Args, kwargs: Kwargs) -> Any:
    like = args[0]
    return func(like._rows if is_cut(like) else joined(like), *args[1:], **kwargs)


def _part_of_mean(op: Operation, fraction: float, /, *args: Any, **kwargs: Any) -> Any:
    result = op.func(*args, **kwargs)
    return result * fraction if isinstance(result, Tensor) else (result[0] * fraction, *result[1:])


def _extreme(kind: str, tag: str) -> Fold:
    def fold(terms: Sequence[Tensor]) -> Tensor:
        pick = getattr(torch, f"a{kind}")
        return pick(peers.stack(pick(torch.stack(list(terms)), 0), tag), 0)

    return fold


def _with_gradient_of_extreme(way: Any, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """The elements that tie for an extreme share its gradient evenly, on whichever workers."""
    with torch.no_grad():
        extreme = way(func, args, kwargs)
    x = args[0]
    if not (x.requires_grad and torch.is_grad_enabled() and extreme.is_floating_point()):
        return extreme
    dims = operation(func).named(args, kwargs).get("dim") or range(x.ndim)
    dims = [dim % x.ndim for dim in ([dims] if isinstance(dims, int) else dims)]
    wide = extreme.view([1 if dim in dims else n for dim, n in enumerate(x.shape)])
    ties = (x == wide) | (x.isnan() & wide.isnan())
    if is_cut(ties) and ties._cell.history:
        chunks.merged(
            ties._cell
        )  # With gradients, a replay may take a kernel with other last bits.
    average = torch.where(ties, x, 0).sum(dims) / ties.sum(dims)
    return WithValue.apply(average.view_as(extreme), extreme)
