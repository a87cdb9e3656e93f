"""Changes of dtype and device, which can't be tried out on tensors without memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from abreast._compat.dispatch import OpOverload
from abreast._compat.tensors import parse_to
from abreast._engine.ops.operation import operation
from abreast._engine.ops.recipes import Recipe, planned
from abreast._engine.ops.request import Request, Way
from abreast._engine.ops.whole import run_whole, with_hints
from abreast._engine.tensor.joining import joined
from abreast._engine.tensor.layout import order_of
from abreast._engine.tensor.share import Share, is_cut
from abreast._engine.world import dispatcher
from abreast._values.arguments import Args, Kwargs


def _convert(request: Request) -> Way | None:
    source, layout = request.tensors[0], request.layouts[0]
    if source is not request.args[0] or request.kwargs.get("memory_format") is not None:
        return None
    if any(isinstance(tensor, Share) for tensor in request.tensors[1:]):
        return _to_the_like_of
    if layout is None:
        return run_whole
    if not is_cut(source):
        return partial(with_hints, [layout])
    if request.name == "type" and len(request.args) + len(request.kwargs) == 1:
        return lambda func, args, kwargs: func(args[0]._rows)
    recipe = Recipe([layout, *[None] * (len(request.tensors) - 1)], [layout])
    recipe.orders, recipe.untouched = [order_of(source.shape, source._spec.stride)], [1]
    if not source.is_cpu:
        recipe.call = _at_once(request)
    return planned(request, recipe)


def _to_the_like_of(func: Any, args: Args, kwargs: Kwargs) -> Any:
    def like(value: Any) -> Any:
        if not isinstance(value, Share):
            return value
        return (value._rows if is_cut(value) else joined(value)).new_empty(0)

    args = args[0], *map(like, args[1:])
    kwargs = {name: like(value) for name, value in kwargs.items()}
    return (
        dispatcher.call(func, (), args, kwargs)
        if isinstance(args[0], Share)
        else func(*args, **kwargs)
    )


def _at_once(request: Request) -> Callable[..., Tensor] | None:
    """Rows that are copied to the host must have landed, since a join may read them at any time."""
    func, args, kwargs = request.func, request.args, request.kwargs
    if isinstance(func, OpOverload):
        op = operation(func)
        if not op.named(args, kwargs).get("non_blocking"):
            return None
        return lambda *args, **kwargs: func(**op.named(args, kwargs) | {"non_blocking": False})
    if request.name != "to":
        return None
    settings = {name: value for name, value in kwargs.items() if name != "copy"}
    device, dtype, is_late, _ = parse_to(*args[1:], **settings)
    if not (is_late and device is not None and device.type == "cpu"):
        return None
    return lambda rows, *_, **__: rows.to(device, dtype)


_NAMES = "to type type_as cpu cuda float double half bfloat16 long int short char byte bool"
KERNELS: dict[str, Callable[[Request], Way | None]] = dict.fromkeys(_NAMES.split(), _convert)
