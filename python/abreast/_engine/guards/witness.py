"""Notices when workers differ in values that meet the shares after a call: targets, loss weights.

Each worker would take its own rows of its own version, and the summed gradients would still agree,
so no later check could tell. One number is kept for each such value, and the numbers travel with
the next vote.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from abreast._compat.dispatch import unobserved
from abreast._engine.world import world
from abreast._native import fingerprint
from abreast._values.tensors import is_readable, span

_READ_IN_RUST = {torch.float32: "float32", torch.float64: "float64"}
_MOST_KEPT = 64
_ROUNDING = {torch.bfloat16: 3e-2, torch.float16: 4e-3}

Seen = tuple[float, float]
"""A number made from a tensor's values, and by what fraction rounding may move it: for
integers, a digest and 0."""
_seen: list[Seen] = []


def sample_of(tensor: Tensor, most: int) -> Tensor:
    """A view of at most `most` elements, spread over the tensor."""
    while tensor.numel() > most:
        step = fingerprint.sampling_step(tensor.numel(), most)
        if tensor.is_contiguous():
            tensor = tensor.view(-1)[::step]
        else:
            dim = max(range(tensor.ndim), key=tensor.size)
            tensor = tensor[(slice(None),) * dim + (slice(None, None, step),)]
    return tensor


def see(tensor: Tensor) -> None:
    # Reading a tensor on a GPU waits for the device, so that is left to the steps that check.
    if not (tensor.is_cpu or world.is_checking) or len(_seen) >= _MOST_KEPT:
        return
    if tensor.is_complex():
        see(tensor.detach().real)
    elif tensor.is_floating_point():
        _seen.append((_magnitude(tensor), _ROUNDING.get(tensor.dtype, 1e-3)))
    else:
        _seen.append((_digest(tensor), 0))


def _digest(tensor: Tensor) -> int:
    """Of every element: labels are few beside the scores that they meet, and each counts."""
    if not is_readable(tensor):
        with unobserved():
            tensor = tensor.cpu().contiguous()
    return fingerprint.digest_of_all(span(tensor))


def _magnitude(tensor: Tensor) -> float:
    if not (tensor.dtype in _READ_IN_RUST and is_readable(tensor) and tensor.data_ptr()):
        with unobserved():
            sample = sample_of(tensor.detach(), fingerprint.MAGNITUDE_SAMPLES).cpu()
            tensor = sample.new_empty(sample.shape, dtype=torch.float64).copy_(sample)
    return fingerprint.magnitude(span(tensor), _READ_IN_RUST[tensor.dtype])


def take() -> list[Seen]:
    """What has been seen since the last vote."""
    seen = _seen[:]
    _seen.clear()
    return seen


def _is_close(a: float, b: float, rounding: float) -> bool:
    return math.isclose(a, b, rel_tol=rounding) or not (math.isfinite(a) or math.isfinite(b))


def agree(ours: Sequence[Seen], theirs: Sequence[Seen]) -> bool:
    return len(ours) == len(theirs) and all(
        a == b or (rounding > 0 and _is_close(a, b, rounding))
        for (a, rounding), (b, _) in zip(ours, theirs, strict=True)
    )
