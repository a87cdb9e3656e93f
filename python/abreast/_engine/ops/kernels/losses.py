"""Losses whose mean divides by the targets' total weight, which no share knows alone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast._engine.ops.recipes import Recipe, planned, summed
from abreast._engine.ops.request import Request, Way
from abreast._engine.tensor.layout import Layout

NONE, MEAN = 0, 1
"""ATen's codes for `reduction=`."""


def _classification(request: Request) -> Way | None:
    if len(request.args) < 2 or request.kwargs:
        return None
    scores, target = request.args[:2]
    reduction = request.args[3] if len(request.args) > 3 else MEAN
    cuts = None
    for dim in (dim for dim in range(scores.ndim) if dim != 1 and scores.ndim > 1):
        in_target = dim if target.ndim == scores.ndim else max(dim - 1, 0)
        if cuts := request.cuts_along((scores, dim), (target, in_target)):
            break
    if not cuts or not (layout := cuts[0]):
        return None
    if reduction == NONE:
        return planned(
            request, Recipe(cuts, [layout.along(max(layout.dim - 1, 0))], can_raise=True)
        )
    return planned(request, Reduction(request.func, reduction).recipe(cuts, layout))


class Reduction:
    """Sums the losses of all rows and their weights in one exchange, and only then divides."""

    def __init__(self, func: Any, reduction: int) -> None:
        self.func, self.reduction = func, reduction
        self.dtype = torch.float32
        """Of the latest losses."""

    def recipe(self, cuts: Sequence[Layout | None], layout: Layout) -> Recipe:
        total = summed("the loss and its weight over the batch", layout)
        folds = {0: lambda terms: self._finish(total(terms))}
        return Recipe(cuts, [None], self._sums, folds=folds, can_raise=True)

    def each(
        self,
        scores: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        _: int = MEAN,
        ignored: int = -100,
        *more: Any,
    ) -> tuple[Tensor, Tensor]:
        """The losses of some rows, and their weights."""
        losses = self.func(scores, target, weight, NONE, ignored, *more)
        if target.ndim == scores.ndim:
            return losses, torch.ones_like(losses)
        counted = target != ignored
        return losses, counted if weight is None else weight[(target * counted).long()] * counted

    def _sums(self, *args: Any) -> Tensor:
        losses, weights = self.each(*args)
        # A half-precision sum would overflow where the mean does not.
        self.dtype, wide = losses.dtype, torch.promote_types(losses.dtype, torch.float32)
        return torch.stack([losses.sum(dtype=wide), weights.sum(dtype=wide)])

    def _finish(self, sums: Tensor) -> Tensor:
        if self.reduction != MEAN:
            return sums[0].to(self.dtype, copy=True)
        return (sums[0] / sums.detach()[1]).to(self.dtype)


KERNELS: dict[str, Callable[[Request], Way | None]] = dict.fromkeys(
    ["cross_entropy_loss", "nll_loss_nd"], _classification
)
