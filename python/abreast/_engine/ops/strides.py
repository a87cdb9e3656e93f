"""Finds the strides that a result would have in one process.

All workers must lay a result out alike, since its memory is joined as it lies. And they must lay it
out as one process would, since random draws follow the order of memory. A share's own strides tell
that order, except when some share has only one row.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abreast._compat.dispatch import on_the_side
from abreast._engine.ops.request import Request
from abreast._engine.tensor.layout import Layout, order_of, strides_in_order
from abreast._engine.tensor.share import Share
from abreast._native import tracker
from abreast._values.arguments import substitute, tensors_among

Order = Sequence[int]
"""A tensor's dimensions, from the outermost in memory to the innermost."""


def leads_with_rows(tensor: Tensor, cut: Layout) -> bool:
    """Whether the rows are the first dimension, in memory too."""
    stride = tensor._spec.stride if isinstance(tensor, Share) else tensor.stride()
    return cut.dim == 0 and stride[0] == max(stride)


def rehearse(request: Request, cuts: Sequence[Layout | None], call: Any) -> list[Order] | None:
    """The order of each result on two blank rows, which every worker finds alike."""
    fewest = min(cut.whole_size for cut in cuts if cut)
    geometries = [(t.shape, t.stride(), t.dtype, t.device) for t in request.tensors]
    device = geometries[0][3]
    others: Any = (
        {"devices": []}
        if device.type == "cpu"
        else {"devices": [device], "device_type": device.type}
    )
    with on_the_side(), torch.random.fork_rng(**others):
        operands = [
            _blank(*geometry, cut, 2 * cut.whole_size // fewest if cut else 0)
            if cut or isinstance(tensor, Share)
            else tensor
            for tensor, geometry, cut in zip(request.tensors, geometries, cuts, strict=True)
        ]
        args, kwargs = substitute(request.args, request.kwargs, operands)
        try:
            results = tensors_among([call(*args, **kwargs)], {})
        except (RuntimeError, IndexError, ValueError):
            return None  # Zeros are not valid for it, or it has been told the number of rows.
    return [order_of(result.shape, result.stride()) for result in results]


def _blank(
    size: Sequence[int],
    stride: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    cut: Layout | None,
    rows: int,
) -> Tensor:
    order, size = order_of(size, stride), list(size)
    if cut:
        size[cut.dim] = rows
    stored = [1 if step == 0 else n for n, step in zip(size, stride, strict=True)]
    return torch.empty_permuted(stored, order, dtype=dtype, device=device).zero_().expand(size)


def of_whole(rows: Tensor, cut: Layout, order: Order | None) -> Sequence[int]:
    """The whole tensor's strides, from those of its rows or else from `order`."""
    size, stride = list(rows.shape), list(rows.stride())
    if order is None:
        if size[cut.dim] == 1:  # Only where the rows are known to lead.
            size[cut.dim], stride[cut.dim] = 2, rows.numel()
        if widened := tracker.widen((size, stride, 0), cut.dim, cut.whole_size):
            return widened[1]
    order = order_of(size, stride) if order is None else order
    size[cut.dim] = cut.whole_size
    return strides_in_order(size, order if len(order) == len(size) else range(len(size)))
