"""Max pooling on the host, by way of channels-last memory.

There torch's kernel is vectorised, and picks the same elements. With the copies it takes a half
to a sixth of the time, unless there are too few channels to fill a vector.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from abreast._split.kernels.part import Part

_FEWEST_CHANNELS = 16


def _max_pool(part: Part, x: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    is_worth_it = x.is_cpu and x.ndim == 4 and x.size(1) >= _FEWEST_CHANNELS and x.is_contiguous()
    if not (is_worth_it and x.is_floating_point()) or x.size(2) * x.size(3) == 1:
        return part.op.call(x, *settings)
    values, places = part.op.call(x.contiguous(memory_format=torch.channels_last), *settings)
    return _in_order(values), _in_order(places)


def _in_order(result: Tensor) -> Tensor:
    # `contiguous` would leave a result of one pixel with the strides of channels-last.
    return result.clone(memory_format=torch.contiguous_format)


KERNELS: dict[str, Callable[..., Any]] = {"max_pool2d_with_indices": _max_pool}
