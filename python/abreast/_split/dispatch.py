"""Sends each operation on a share to the code that runs it."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload

from abreast._native import tracker
from abreast._split import chunks, gradients, meter, views
from abreast._split.joining import run_whole, undo_cuts
from abreast._split.layout import cut_spec
from abreast._split.operation import (
    FOREIGN,
    Args,
    Kwargs,
    Operation,
    Step,
    each_tensor,
    signature,
    substitute,
)
from abreast._split.share import Cell, Share, from_rows, from_term, whole
from abreast._split.splitting import SplitStep
from abreast._split.state import graph_task, in_backward, state

aten = torch.ops.aten
Handler = Callable[[Args, Kwargs], Any]

_handlers: dict[object, Handler] = {}
"""By the function within an `OpOverload`, whose own hash is computed in Python."""
# These alias their argument, though their schemas don't say so.
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_IN_PLACE_VIEWS = {"squeeze_", "unsqueeze_", "t_", "transpose_", "as_strided_"}
# These read only the dtype and the device of their argument.
_FACTORIES = {"new_empty", "new_zeros", "new_ones", "new_full"}
_ABOUT_MEMORY = {"is_pinned", "record_stream"}
# What autograd calls to store a leaf's gradient.
_ACCUMULATING = {"detach", "clone", "copy_", "add", "add_"}


def _dispatch(
    cls: type, func: OpOverload, types: Any, args: Args = (), kwargs: Kwargs | None = None
) -> Any:
    handler = _handlers.get(func._op)
    if handler is None:
        handler = _handlers[func._op] = _handler_for(Operation(func))
    return handler(args, kwargs or {})


Share.__torch_dispatch__ = classmethod(_dispatch)  # type: ignore[assignment]


def _handler_for(op: Operation) -> Handler:
    handler: Callable[[Operation, Args, Kwargs], Any] = _compute
    if _is_composite(op.func):
        # Autograd takes these apart before we see them, except in inference mode.
        return lambda args, kwargs: op.func._op_dk(
            DispatchKey.CompositeImplicitAutograd, *args, **kwargs
        )
    if op.name in _IN_PLACE_VIEWS:
        overload = "int" if op.name == "transpose_" else op.func._overloadname
        twin = getattr(getattr(aten, op.name.removesuffix("_")), overload)
        op, handler = Operation(twin), views.take_in_place
    elif op.name == "_conj":
        handler = _conjugate
    elif op.func.namespace == "aten" and (op.func.is_view or op.name in _UNDECLARED_VIEWS):
        handler = views.take
    elif op.name in _ABOUT_MEMORY:
        handler = _on_memory
    elif op.name == "_use_cudnn_ctc_loss":
        handler = _about_scores
    elif op.name == "is_same_size":
        return lambda args, kwargs: args[0].shape == args[1].shape
    elif op.name == "new_empty_strided":
        handler = _new_strided
    bound = partial(handler, op)
    return partial(gradients.watch, op.name, bound) if op.name in _ACCUMULATING else bound


def _is_composite(func: OpOverload) -> bool:
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return has(DispatchKey.CompositeImplicitAutograd) and not has(DispatchKey.CPU)


def _compute(op: Operation, args: Args, kwargs: Kwargs) -> Any:
    # Outside a call, a joined tensor is as good as a plain one: reading it must be no collective.
    is_inside = state.in_call or graph_task() != -1
    tensors: list[Tensor] = []
    key: list[Hashable] = [is_inside, state.weights, state.chunk]
    signature(args, tensors, key)
    if kwargs:
        key.extend(kwargs)
        signature(kwargs.values(), tensors, key)
    call = tuple(key)
    step = op.steps.get(call)
    if step is None:
        if FOREIGN in key:
            step = partial(run_whole, op, "unknown")
        else:
            step = _plan(op, tensors, args, kwargs, is_inside)
        op.remember(call, step)
    if meter.current and type(step) is SplitStep:
        step = partial(meter.current.operation, step)
    result = step(tensors, args, kwargs)
    return result if is_inside or op.written else each_tensor(result, _joined_if_small)


def _joined_if_small(tensor: Tensor) -> Tensor:
    return tensor.joined() if type(tensor) is Share and not tensor.stays_lazy else tensor


def _plan(
    op: Operation, tensors: list[Tensor], args: Args, kwargs: Kwargs, is_inside: bool
) -> Step:
    plan = op.plan(args, kwargs, uses_hints=is_inside)
    if op.name in _FACTORIES and plan.kind != "split":
        return lambda tensors, args, kwargs: _on_memory(op, args, kwargs)
    if plan.kind == "whole" or "out" in op.written:
        return partial(run_whole, op, plan.reason or "writes whole")
    if plan.kind == "linear":
        return partial(_linear, op, plan.whole_terms)
    if plan.kind == "sum first":
        return partial(_sum_first, op)
    if plan.joins:
        return partial(_join_first, op, plan.joins)
    step = SplitStep(op, plan, tensors, args, is_inside)
    if step.layout.chunks == 1:
        return step
    return partial(_in_chunks, step.layout.chunks, partial(_compute, op), step)


def _in_chunks(
    count: int, again: Handler, step: Step, tensors: list[Tensor], args: Args, kwargs: Kwargs
) -> Any:
    if count == 1 or state.chunk:
        return step(tensors, args, kwargs)
    node = chunks.Node(count, again, tensors, args, kwargs)
    return chunks.record(node, partial(step, tensors, args, kwargs))


def _chunks_of(cells: list[Cell]) -> int:
    """How many chunks these summands have, once those that differ in it have been completed."""
    counts = {cell.history.chunks if cell.history else 1 for cell in cells}
    if len(counts) == 1:
        return counts.pop()
    chunks.store(cells)
    return 1


def _join_first(
    op: Operation, positions: list[int], tensors: list[Tensor], args: Args, kwargs: Kwargs
) -> Any:
    # A join reaches the operand's aliases too, so the plan is made again afterwards.
    undo_cuts(op.name, [tensors[position] for position in positions])
    return _compute(op, args, kwargs)


def _sum_first(op: Operation, tensors: list[Tensor], args: Args, kwargs: Kwargs) -> Any:
    for tensor in tensors:
        if type(tensor) is Share and tensor.cell.is_summand:
            tensor.cell.join()
    return _compute(op, args, kwargs)


def _linear(
    op: Operation, whole_terms: list[bool], tensors: list[Any], args: Args, kwargs: Kwargs
) -> Any:
    count = _chunks_of(
        [t.cell for t, is_whole in zip(tensors, whole_terms, strict=True) if not is_whole]
    )
    step = partial(_on_terms, op, whole_terms)
    return _in_chunks(count, partial(_compute, op), step, tensors, args, kwargs)


def _on_terms(
    op: Operation, whole_terms: list[bool], tensors: list[Tensor], args: Args, kwargs: Kwargs
) -> Any:
    def term(tensor: Any, is_whole: bool) -> Tensor:
        if not is_whole:
            return tensor.local()
        plain = tensor.joined() if type(tensor) is Share else tensor
        return plain if state.rank == state.chunk == 0 else torch.zeros_like(plain)

    local_args, local_kwargs = substitute(args, kwargs, map(term, tensors, whole_terms))
    result = op.func(*local_args, **local_kwargs)
    if op.written:
        return args[0]
    # The lead's operands and the others' zeros may differ in strides; the terms must not.
    return from_term(result.contiguous() if any(whole_terms) else result)


def _on_memory(op: Operation, args: Args, kwargs: Kwargs) -> Any:
    share = args[0]
    return op.func(share.local() if share.cell.is_local else share.joined(), *args[1:], **kwargs)


def _about_scores(op: Operation, args: Args, kwargs: Kwargs) -> Any:
    """A question whose answer doesn't depend on the number of rows in the first operand."""
    scores, *rest = args
    is_local = type(scores) is Share and scores.cell.is_local
    return op.func(scores.local() if is_local else whole(scores), *map(whole, rest), **kwargs)


def _new_strided(op: Operation, args: Args, kwargs: Kwargs) -> Tensor:
    """Autograd makes room for a gradient this way, and then copies the gradient in."""
    like, size, stride = args
    if not (
        like.cell.is_local and like.spec.size == tuple(size) and tracker.is_dense(size, stride)
    ):
        return _on_memory(op, args, kwargs)

    def make(tensors: list[Tensor], args: Args, kwargs: Kwargs) -> Share:
        if like.spec.layout is None:
            return from_term(_on_memory(op, args, kwargs))
        spec = cut_spec(size, stride, kwargs.get("dtype") or like.dtype, like.spec.layout)
        return from_rows(op.func(like.local(), *spec.local[:2], **kwargs), spec, like.cell.origin)

    return _in_chunks(
        _chunks_of([like.cell]), partial(_new_strided, op), make, [like], args, kwargs
    )


def _conjugate(op: Operation, args: Args, kwargs: Kwargs) -> Any:
    # Derivatives only read their conjugates, so there a copy does as well as a view.
    return torch.conj_physical(args[0]) if in_backward() else views.take(op, args, kwargs)
