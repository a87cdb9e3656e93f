"""Max pooling on the host, by way of channels-last memory.

There torch's kernel is vectorised, and picks the same elements. With the copies it takes a half
to a sixth of the time, unless there are too few channels to fill a vector.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from abreast._compat.autograd import OwnFunction
from abreast._engine.ops.operation import operation
from abreast._engine.ops.recipes import Recipe, planned
from abreast._engine.ops.request import Request, Way

_FEWEST_CHANNELS = 16
_pool = torch.ops.aten.max_pool2d_with_indices.default
_unpool = torch.ops.aten.max_pool2d_with_indices_backward.default


def _max_pool(request: Request) -> Way | None:
    x, layout = request.tensors[0], request.layouts[0]
    is_worth_it = x.is_cpu and x.ndim == 4 and x.size(1) >= _FEWEST_CHANNELS and x.is_contiguous()
    if not (is_worth_it and x.is_floating_point()) or x.size(2) * x.size(3) == 1:
        return None
    if layout is None or layout.dim != 0 or x is not request.args[0]:
        return None
    named = operation(_pool).named(request.args, request.kwargs)
    settings = [named[name] for name in operation(_pool).names[1:]]
    return planned(
        request, Recipe([layout], [layout], _MaxPool.apply, (settings,), orders=[range(4)])
    )


class _MaxPool(OwnFunction):
    """Backward is faster in the usual format, and would convert all that it reads."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, settings: list[Any]) -> Tensor:
        results = _pool(x.contiguous(memory_format=torch.channels_last), *settings)
        # `contiguous` would leave a result of one pixel with the strides of channels-last.
        values, places = (t.clone(memory_format=torch.contiguous_format) for t in results)
        ctx.save_for_backward(x, places)
        ctx.settings = settings
        return values

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        x, places = ctx.saved_tensors
        return _unpool(grad, x, *ctx.settings, places), None


KERNELS: dict[str, Callable[[Request], Way | None]] = {"max_pool2d": _max_pool}
