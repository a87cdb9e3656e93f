"""Views of shares. Taking one moves no data, unless it picks or regroups rows."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from abreast._split.joining import run_whole
from abreast._split.layout import Spec, spec_of
from abreast._split.operation import Args, Kwargs, Operation, signature, unobserved
from abreast._split.share import Share, over

_is_inferring = torch.is_inference_mode_enabled


def take(op: Operation, args: Args, kwargs: Kwargs) -> Any:
    share = args[0]
    if _is_inferring() and not share.is_inference():
        with torch.inference_mode(False):  # A view has its base's version counter.
            return take(op, args, kwargs)

    tensors: list[Tensor] = [share]
    key: list[Hashable] = [*kwargs]
    if kwargs or len(args) > 1:
        signature((*args[1:], *kwargs.values()), tensors, key)
    if type(share) is Share and not (cell := share.cell).is_pinned:
        call = (share.spec, cell.start, cell.is_local, *key)
        found = op.steps.get(call)
        if found is None:
            found = len(tensors) == 1 and _specs(op, share, args, kwargs)
            op.remember(call, found)
        if type(found) is Spec:
            return over(cell, found)
        if type(found) is list and found:
            return [over(cell, spec) for spec in found]
    return run_whole(op, "picks rows", tensors, args, kwargs, aliases=True)


def take_in_place(op: Operation, args: Args, kwargs: Kwargs) -> Tensor:
    args[0].become(take(op, args, kwargs))
    return args[0]


def _specs(op: Operation, share: Share, args: Args, kwargs: Kwargs) -> Spec | list[Spec] | None:
    """The spec of each view, or None if one of them needs the whole memory."""
    with unobserved():
        try:
            result = op.func(share.stand_in(), *args[1:], **kwargs)
        except (RuntimeError, IndexError, NotImplementedError):
            return None  # Running it whole raises the script's own error.
    views = [result] if isinstance(result, Tensor) else result
    specs = [spec for view in views if (spec := _spec(share, view))]
    if len(specs) < len(views):
        return None
    return specs[0] if isinstance(result, Tensor) else specs


def _spec(share: Share, view: Tensor) -> Spec | None:
    if view.is_conj() or view.is_neg():
        return None
    old, new = share.itemsize, view.itemsize
    start = (share.storage_offset() - share.spec.offset) * old // new
    geometry = (tuple(view.shape), view.stride(), int(view.storage_offset() - start), view.dtype)
    if share.cell.is_summand:
        return spec_of(*geometry, None) if view.dtype == share.dtype else None
    grain = share.spec.grain
    if grain is None or any(count * old % new for count in grain):
        return None
    spec = spec_of(*geometry, tuple(count * old // new for count in grain))
    return spec if spec.layout else None
