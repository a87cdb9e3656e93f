"""Shrinks batches, data and weights to a few numbers, in a time that their size does not change."""

import math
import os
import zlib
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from abreast._native import fingerprint
from abreast._values.nested import find
from abreast._values.tensors import is_dense, span

Digest = list[tuple[str, float, float]]
"""For each part: its shape or text, a magnitude, and how far rounding may move that."""

_MOST_PARTS = 16
_MOST_TENSORS = 16
_SAMPLES_OF_A_WEIGHT = 8


def digest(value: Any) -> Digest:
    """Tells other samples or another order, and forgives the rounding of another thread count."""
    found = find(np.ndarray | Tensor | str | os.PathLike | int, value, 4, _MOST_PARTS)
    return list(islice((part for _, leaf in found for part in _shrunk(leaf)), _MOST_PARTS))


def _shrunk(value: Any) -> Iterator[tuple[str, float, float]]:
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        numbers = torch.from_numpy(value.flat[_places(value.size, 256).numpy()].astype(float))
        yield str(list(value.shape)), _magnitude(numbers), 1e-5
    elif is_plain(value) and not value.is_complex():
        is_coarse = value.is_floating_point() and value.itemsize < 4
        yield str(list(value.shape)), _magnitude(_take(value, 256)), 1e-2 if is_coarse else 1e-5
    elif type(value) is str or isinstance(value, os.PathLike):
        name = os.fsdecode(value)[-256:].rpartition("/")[2]  # Data may move between jobs.
        yield str(zlib.crc32(name.encode(errors="replace"))), 0.0, 0.0
    elif type(value) is int:
        yield hex(value), 0.0, 0.0


def is_alike(first: Digest, second: Digest) -> bool:
    return len(first) == len(second) and all(
        a[0] == b[0] and math.isclose(a[1], b[1], rel_tol=a[2])
        for a, b in zip(first, second, strict=True)
    )


def is_plain(value: Any) -> bool:
    """Whether one worker may read it alone."""
    return type(value) in (Tensor, nn.Parameter) and is_dense(value)


def of_weights(weights: Mapping[str, Tensor]) -> dict[str, list[float]]:
    """Some elements of each object's weights, under such names as `model float32`."""
    groups: dict[str, list[Tensor]] = {}
    for name, weight in weights.items():
        if is_plain(weight) and weight.is_floating_point() and weight.itemsize > 1:
            dtype = str(weight.dtype).removeprefix("torch.")
            groups.setdefault(f"{name.partition('.')[0]} {dtype}", []).append(weight)
    found = {}
    for name, group in groups.items():
        group = [weight for weight in group if weight.requires_grad] or group
        chosen = group[:: fingerprint.sampling_step(len(group), _MOST_TENSORS)]
        found[name] = [n for each in chosen for n in _take(each, _SAMPLES_OF_A_WEIGHT).tolist()]
    return found


def _take(tensor: Tensor, most: int) -> Tensor:
    places, tensor = _places(tensor.numel(), most).to(tensor.device), tensor.detach()
    if tensor.is_contiguous():
        return tensor.view(-1).index_select(0, places)
    return tensor[torch.unravel_index(places, tensor.shape)]


@lru_cache(256)
def _places(length: int, most: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.arange(0, length, fingerprint.sampling_step(length, most), device="cpu")


def _magnitude(numbers: Tensor) -> float:
    numbers = numbers.to("cpu", torch.float64).nan_to_num(0, 0, 0)
    return fingerprint.magnitude(span(numbers), "float64")
