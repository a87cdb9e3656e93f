"""Which of an optimizer's weights can have owners, and who those are."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from abreast._engine import Owners, crossed
from abreast._native import owners
from abreast._runtime.place import workers


class Layout:
    def __init__(self, cuts: bool) -> None:
        """It `cuts` tensors for an optimizer that works element by element."""
        self._cuts, self._loads = cuts, [0] * workers()
        self._known: dict[int, tuple[Tensor, Any, Owners]] = {}
        """By address: each weight, its shape and strides when it got its owners, and those."""
        self._places: list[int] = []
        self._entangled: set[int] = set()

    def owners_of(self, weights: list[Tensor], grads: list[Any]) -> list[Owners | None]:
        """None for a weight that every worker steps. It gets owners with its first gradient."""
        if len(self._loads) != workers():
            self._loads, self._known = [0] * workers(), {}
        plain = [weight for weight in weights if _is_plain(weight)]
        if (places := [weight.data_ptr() for weight in plain]) != self._places:
            self._places, self._entangled = places, _overlapping(plain)
        able = {id(weight): weight for weight in plain if id(weight) not in self._entangled}
        for weight, grad in zip(weights, grads, strict=True):
            if grad is None:
                if id(weight) not in self._known:
                    able.pop(id(weight), None)
            elif grad.is_sparse or grad.dtype is not weight.dtype:
                able.pop(id(weight), None)
        self._keep_only(able)
        if len(self._known) < len(able):
            self._assign([w for at, w in able.items() if at not in self._known and at in crossed])
        return [known[2] if (known := self._known.get(id(weight))) else None for weight in weights]

    def _keep_only(self, able: dict[int, Tensor]) -> None:
        for address, (weight, form, its_owners) in [*self._known.items()]:
            if address not in able or form[0] != weight.shape or form[1] != weight.stride():
                del self._known[address]
                self._count(form[2], its_owners, -1)

    def _assign(self, weights: list[Tensor]) -> None:
        sizes = [(weight.nbytes, self._rows_of(weight)) for weight in weights]
        for weight, counts in zip(weights, owners.assign(self._loads, sizes), strict=True):
            ends = zip(counts, accumulate(counts), strict=True)
            found: Owners = {rank: slice(end - n, end) for rank, (n, end) in enumerate(ends) if n}
            found = found if len(found) > 1 else dict.fromkeys(found)
            self._known[id(weight)] = weight, (weight.shape, weight.stride(), weight.nbytes), found
            self._count(weight.nbytes, found, 1)

    def _count(self, nbytes: int, its_owners: Owners, sign: int) -> None:
        total = max(rows.stop if rows else 1 for rows in its_owners.values())
        for rank, rows in its_owners.items():
            self._loads[rank] += sign * (nbytes // total) * (rows.stop - rows.start if rows else 1)

    def _rows_of(self, weight: Tensor) -> int:
        """Rows that lie one after another can be stepped as a tensor of their own."""
        is_in_rows = weight.ndim and weight.stride(0) * len(weight) == weight.numel()
        return len(weight) if self._cuts and is_in_rows else 1


def _is_plain(weight: Tensor) -> bool:
    is_dense = type(weight) in (nn.Parameter, Tensor) and weight.layout is torch.strided
    return is_dense and weight.numel() > 0


def _overlapping(weights: list[Tensor]) -> set[int]:
    """The addresses of those that share memory, or are listed twice: their updates add up."""
    found, end, last = set(), 0, 0
    for weight in sorted(weights, key=Tensor.data_ptr):
        if weight.data_ptr() < end:
            found |= {last, id(weight)}
        span = 1 + sum(
            (n - 1) * step for n, step in zip(weight.shape, weight.stride(), strict=True)
        )
        if span != weight.numel():  # It has gaps, or repeats its elements.
            found.add(id(weight))
        if (own_end := weight.data_ptr() + span * weight.itemsize) > end:
            end, last = own_end, id(weight)
    return found
