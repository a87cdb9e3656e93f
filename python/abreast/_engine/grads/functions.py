"""Custom `autograd.Function`s, whose `apply` doesn't consult `__torch_function__`.

Autograd is given each share's rows, so that the Function's node joins the plain graph. The
Function's own forward and backward are given shares, and compute with whole shapes like any code.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from abreast._compat import autograd as private
from abreast._engine.tensor.joining import joined, readable, rows_as, rows_of, share_of
from abreast._engine.tensor.layout import Spec
from abreast._engine.tensor.share import Share, alias, become, hold, is_cut
from abreast._engine.world import dispatcher, kept_apart_by, world
from abreast._values.arguments import each_tensor

# These Functions run compiled code or a registered operation, and so never make a share.
_TORCHS_OWN = ("torch._", "torch.library", "torch.autograd", "torch.distributed")


def pack(value: Any) -> private.Packed:
    """The plain tensor that autograd can keep in a share's place, and the way back to a share."""
    if not isinstance(value, Share):
        return value, _as_it_is
    kind, spec, origin = type(value), value._spec, value._cell.origin
    if value._rows is None or value._plain is not None:
        hint = spec.layout if spec.layout and spec.layout.is_current else None
        return joined(value), lambda t: _typed(hold(t, hint, origin, pins=spec.is_pinned), kind)
    return rows_of(value), lambda rows: _typed(share_of(rows, spec.gapless, origin), kind)


def _as_it_is(value: Any) -> Any:
    return value


def _typed(share: Share, kind: type) -> Share:
    return share if type(share) is kind else alias(share, kind)


@dataclass
class _Application:
    args: Sequence[Any]
    """As the script gave them."""
    packed: dict[int, private.Packed] = field(default_factory=dict)
    """By address. Autograd tells a Function's inputs and outputs by their identity."""
    alive: list[Any] = field(default_factory=list)
    outputs: Sequence[Any] = ()

    def pack(self, value: Any) -> private.Packed:
        if id(value) not in self.packed:
            self.packed[id(value)] = pack(value)
            self.alive.append(value)
        return self.packed[id(value)]


_applications: list[_Application] = []


def apply(function: Any, plainly: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
    """Stands in for `function.apply`."""
    has_shares = any(isinstance(value, Share) for value in (*args, *kwargs.values()))
    if kept_apart_by() or (not has_shares and function.__module__.startswith(_TORCHS_OWN)):
        args, kwargs = (
            each_tensor(args, joined),
            {k: each_tensor(v, joined) for k, v in kwargs.items()},
        )
        return plainly(*args, **kwargs)
    if kwargs or private.has_setup(function):
        context = () if private.has_setup(function) else (None,)
        bound = inspect.signature(function.forward).bind(*context, *args, **kwargs)
        bound.apply_defaults()
        if bound.kwargs:
            return plainly(*each_tensor(args, joined), **kwargs)
        args = bound.args[len(context) :]
    if world.marks:
        args = [world.marks.share_for(value) for value in args]
    if function is private.BackwardHookFunction:
        return _for_hooks(plainly, args)

    application = _Application(args)
    _applications.append(application)
    try:
        result = _on_rows(function)(*(application.pack(value)[0] for value in args))
    finally:
        _applications.pop()
    results = result if isinstance(result, tuple) else (result,)
    shares = tuple(map(partial(_handed_back, application), application.outputs, results))
    return shares if isinstance(result, tuple) else shares[0]


def apply_late(function: Any, args: Sequence[Any]) -> Any:
    """For an `apply` that autograd has begun already. It hangs its node on the tensors that it
    gets back, so these must be shares, whose history lies elsewhere."""
    if not (world.is_inside or any(isinstance(value, Share) for value in args)):
        return NotImplemented
    result = function.apply(*args)
    return each_tensor(result, lambda t: alias(t, type(t)) if isinstance(t, Share) else hold(t))


def _for_hooks(plainly: Callable[..., Any], args: Sequence[Any]) -> Any:
    """A module's backward hooks go on this Function's node, and so it must see whole tensors."""
    results = plainly(*map(joined, args))
    return tuple(
        hold(result, given._spec.layout, given._cell.origin) if isinstance(given, Share) else result
        for given, result in zip(args, results, strict=True)
    )


def _handed_back(application: _Application, output: Any, result: Any) -> Any:
    if not isinstance(output, Share):
        return result
    packed, unpack = application.pack(output)
    if output._plain is not None:
        return output if result is output._plain else unpack(result)
    if output._cell.history:
        if any(output is value for value in application.args) and result is packed:
            become(output, unpack(result))
            return output
        return unpack(result)
    if result is output._rows:
        return output
    return dispatcher.share(type(output), output._cell, output._spec, result)


def _on_rows(function: Any) -> Callable[..., Any]:
    if "apply_on_rows" not in function.__dict__:
        forward, backward = partial(_forward, function), partial(_backward, function)
        function.apply_on_rows = staticmethod(private.derived(function, forward, backward))
    return function.apply_on_rows


def _rows_spec(value: Any) -> Spec | None:
    return value._spec.gapless if is_cut(value) else None


def _forward(function: Any, ctx: Any, *_: Any) -> Any:
    application = _applications[-1]
    ctx.input_specs = [_rows_spec(value) for value in application.args]
    with world.within(is_in_function=True):
        result = private.forward_of(function, ctx, application.args)
    application.outputs = result if isinstance(result, tuple) else (result,)

    dirty = {id(tensor) for tensor in ctx.dirty_tensors or ()}
    for value, spec in zip(application.args, ctx.input_specs, strict=True):
        if spec and id(value) in dirty:
            _take_back(value, spec, application.pack(value)[0])
        elif spec and not is_cut(value) and any(value is out for out in application.outputs):
            _take_back(value, spec, application.pack(value)[0], writes=False)
    ctx.output_specs = [_rows_spec(value) for value in application.outputs]
    saved = [application.pack(tensor) for tensor in ctx.to_save or ()]
    ctx.unpackers = [unpack for _, unpack in saved]
    if saved:
        ctx.to_save = tuple(tensor for tensor, _ in saved)
    for name in ("dirty_tensors", "non_differentiable"):
        if tensors := getattr(ctx, name):
            setattr(ctx, name, tuple(application.pack(tensor)[0] for tensor in tensors))
    outputs = tuple(application.pack(value)[0] for value in application.outputs)
    return outputs if isinstance(result, tuple) else outputs[0]


def _take_back(share: Share, spec: Spec, rows: Tensor, writes: bool = True) -> None:
    """An input that the Function has joined, or changed by chunks, is its rows again."""
    if share._rows is rows and share._plain is None:
        return
    assert spec.layout
    if writes:
        rows.copy_(rows_as(share, spec.layout))
    share_on_rows = share_of(rows, spec, share._cell.origin)
    if spec.layout.chunks == 1:
        share_on_rows._rows = rows
    become(share, share_on_rows)


def _backward(function: Any, ctx: Any, *grads: Any) -> Any:
    given = [
        share_of(grad, spec) if spec and grad is not None else grad
        for grad, spec in zip(grads, ctx.output_specs, strict=True)
    ]
    result = private.backward_of(function, ctx, given)
    results = result if isinstance(result, tuple) else (result,)
    specs = [*ctx.input_specs, *[None] * len(results)]
    return tuple(map(_as_input, results, specs))


def _as_input(grad: Any, spec: Spec | None) -> Any:
    if not isinstance(grad, Tensor):
        return grad
    if spec is None:
        return readable(grad)
    assert spec.layout
    return rows_as(grad if grad.shape == spec.size else grad.sum_to_size(spec.size), spec.layout)
