"""Shrinks a tensor of any size to a sample and a fold, in bounded memory.

The sample lets elements be followed from step to step. The fold has every element in it, so no
difference hides between the sampled positions. Neither draws from the script's generators.
"""

from functools import cache, lru_cache

import torch
from torch import Tensor

_SAMPLED = 1024
_FOLDED = 127  # A prime, so that it lines up with no dimension.
_CHUNK = _FOLDED * 4096


def digest(tensor: Tensor) -> tuple[list[float], list[float]]:
    """The sample and the fold of a plain tensor. A small one is its own sample, with no fold."""
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.is_nested:
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    tensor = tensor.to_dense()
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).flatten()
    if len(flat) <= _SAMPLED:
        return _float64(flat).tolist(), []
    fold = torch.zeros(_FOLDED, dtype=torch.float64, device="cpu")
    for number, chunk in enumerate(flat.split(_CHUNK)):
        signed = _float64(chunk).nan_to_num(0, 0, 0) * _signs()[: len(chunk)]
        signed = torch.cat([signed, signed.new_zeros(-len(chunk) % _FOLDED)])
        fold += signed.view(-1, _FOLDED).sum(0).roll(number)
    fold *= (_FOLDED / len(flat)) ** 0.5
    return _float64(flat[_positions(len(flat))]).tolist(), fold.tolist()


def _float64(tensor: Tensor) -> Tensor:
    return tensor.cpu().to(torch.float64)


@cache
def _signs() -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2, (_CHUNK,), generator=generator, dtype=torch.int8, device="cpu") * 2 - 1


@lru_cache(256)
def _positions(length: int) -> Tensor:
    """One random place in each of equal stretches, since a stride might hit a single column."""
    stretch = length // _SAMPLED
    generator = torch.Generator().manual_seed(0)
    offsets = torch.randint(stretch, (_SAMPLED,), generator=generator, device="cpu")
    return torch.arange(_SAMPLED, device="cpu") * length // _SAMPLED + offsets
