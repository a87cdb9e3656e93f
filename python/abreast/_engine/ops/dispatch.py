"""Decides how each torch function that meets a share is run. Rust remembers the decisions."""

import sys
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from abreast._compat import dispatch as private
from abreast._compat import tensors as private_tensors
from abreast._compat.modules import FOR_THE_GATE
from abreast._engine.grads import deferred, stand_ins
from abreast._engine.ops import opening, primitives, surface
from abreast._engine.ops.judging import judge
from abreast._engine.ops.kernels import BODIES, KERNELS
from abreast._engine.ops.operation import operation
from abreast._engine.ops.recipes import Recipe, planned
from abreast._engine.ops.request import Request, Way
from abreast._engine.ops.whole import run_whole, with_hints
from abreast._engine.tensor.joining import joined
from abreast._engine.tensor.share import Share, hold, is_cut, is_ordinary, type_for, untyped
from abreast._engine.world import dispatcher, kept_apart_by
from abreast._native.steady import Method, Table
from abreast._runtime.place import alone_now
from abreast._values.arguments import Args, Kwargs, substitute, tensors_among

# Shapes that never repeat must not fill the memory. A transformer needs 50 for each length.
_MOST_PLANS = 1 << 15
_PLAIN = (Tensor, torch.nn.Parameter)
_ARITHMETIC = "add sub mul div truediv floordiv mod pow eq ne lt le gt ge and or xor"
# Besides pointwise operations, those whose plan is the same for any number that they are given.
_ANY_NUMBER = {f"__{side}{name}__" for name in _ARITHMETIC.split() for side in ("", "r", "i")}
_ANY_NUMBER |= {"masked_fill", "masked_fill_", "where", "fill_", "full_like"}

_OFTEN_CALLED = """view reshape transpose permute contiguous expand unsqueeze squeeze flatten chunk
    unbind to float type_as add add_ mul mul_ div pow mean sum softmax masked_fill __getitem__"""
_METHODS = {name: name for name in _OFTEN_CALLED.split()} | {
    **{f"__{side}{name}__": name for name in ("add", "mul") for side in ("", "r")},
    **{f"__{name}__": name for name in ("sub", "neg", "matmul")},
    **{"__iadd__": "add_", "__imul__": "mul_", "__truediv__": "div"},
}
"""Those that a share has itself, for speed, each with the one that torch says it is."""


def _is_torchs(func: Any) -> bool:
    """Whether it can be called just to see what it does."""
    if isinstance(func, private.OpOverload | private.OpOverloadPacket):
        return str(func).startswith("aten.")
    owner = getattr(func, "__objclass__", None) or getattr(func, "__self__", None)
    home = getattr(func, "__module__", None) or getattr(owner, "__module__", None) or ""
    is_property = getattr(func, "__name__", "") in ("__get__", "__set__", "__delete__")
    return is_property or home.partition(".")[0] == "torch"


def table_for(func: Any) -> Table:
    if not _is_torchs(func):
        return Table(None, False)
    name = private_tensors.name_of(func)
    if name in BODIES and opening.has_open_body(func):
        return Table(opening.run_body, False)
    handler = surface.handler_for(func, name)
    overloads = getattr(torch.ops.aten, name, None) if not name.startswith("__") else None
    is_pointwise = isinstance(overloads, private.OpOverloadPacket) and any(
        torch.Tag.pointwise in getattr(overloads, each).tags for each in overloads.overloads()
    )
    # Some of these names also reduce, along the dimension that a number gives.
    return Table(handler, name in _ANY_NUMBER or (is_pointwise and name not in ("max", "min")))


def is_about_a_tensor(func: Any) -> bool:
    """Whether it asks or changes what a tensor is, and computes nothing from its values."""
    return dispatcher.table(func).handler not in (None, opening.run_body)


def plan(func: Any, args: Args, kwargs: Kwargs) -> Way:
    if kept_apart_by():
        return run_whole
    request = Request(func, args, kwargs)
    others = [t for t in request.tensors if not isinstance(t, Share)]
    if not all(map(is_ordinary, others)) or isinstance(func, private.HigherOrderOperator):
        return partial(run_whole, reason="unknown")
    if any(type(tensor) not in _PLAIN for tensor in others):
        return _with_other_types
    if any(map(deferred.is_unsummed, request.tensors)):
        return _sum_first
    if not any(request.layouts):
        return run_whole

    is_torchs = _is_torchs(func)
    is_primitive = isinstance(func, private.OpOverload) and not private.is_composite(func)
    is_body = opening.has_open_body(func)
    kernel = KERNELS.get(request.name) if is_torchs and not is_body else None
    if kernel and "out" not in kwargs and (way := kernel(request)):
        return way
    if is_primitive and not operation(func).is_view:
        return primitives.plan(request)
    if is_torchs and (recipe := judge(request)) and (way := _as_judged(request, recipe)):
        return way
    if is_primitive:
        return partial(run_whole, reason="picks rows")
    return opening.run_body if is_body else opening.run_parts


def _as_judged(request: Request, recipe: Recipe) -> Way | None:
    """A view of a whole tensor, or a change to one, must reach all of its memory."""
    if not all(is_cut(request.tensors[position]) for position in recipe.written):
        return partial(run_whole, reason="writes whole")
    if recipe.views and not all(is_cut(request.tensors[position]) for position, _ in recipe.views):
        return None if any(map(is_cut, request.tensors)) else partial(with_hints, recipe.outputs)
    return planned(request, recipe)


def _with_other_types(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A tensor of one of the script's types declines to be mixed with a share, unless it is one."""

    def accepted(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Share) or type(tensor) in _PLAIN:
            return tensor
        return untyped(tensor) if type_for(type(tensor)) is Share else hold(tensor)

    args, kwargs = substitute(args, kwargs, map(accepted, tensors_among(args, kwargs)))
    return func(*args, **kwargs)


def _sum_first(func: Any, args: Args, kwargs: Kwargs) -> Any:
    for tensor in filter(deferred.is_unsummed, tensors_among(args, kwargs)):
        joined(tensor)
    return dispatcher.call(func, (), tuple(args), kwargs)


def connect() -> None:
    Share.__torch_dispatch__ = classmethod(opening.catch)  # type: ignore[assignment]
    front = SimpleNamespace(
        share=Share,
        tensor=Tensor,
        parameter=torch.nn.Parameter,
        device=torch.device,
        generator=torch.Generator,
        constants=(torch.dtype, torch.layout, torch.memory_format, type(...)),
        strided=torch.strided,
        make_wrapper=private_tensors.make_wrapper,
        guard_memory=private_tensors.guard_memory,
        is_grad_enabled=torch.is_grad_enabled,
        is_transforming=private.is_transforming,
        is_autocasting=private.is_autocasting,
        has_modes=private.has_modes,
        bind=MethodType,
        **{name: vars(Share)[f"_{name}"] for name in ("cell", "spec", "rows", "plain")},
        **private_tensors.FIELDS,
        **FOR_THE_GATE,
        alone=alone_now,
        table_for=table_for,
        plan=plan,
        stand_in=stand_ins.stand_in,
        most_plans=_MOST_PLANS,
    )
    dispatcher.connect(front)
    for name, func in _METHODS.items():
        name = sys.intern(name)
        setattr(Share, name, Method(dispatcher, name, getattr(Tensor, name), getattr(Tensor, func)))
