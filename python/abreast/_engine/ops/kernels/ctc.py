"""The CTC loss, whose targets and lengths are lists or a run of labels, and so not cut as rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast._engine.guards import witness
from abreast._engine.ops.kernels.losses import MEAN, NONE, Reduction
from abreast._engine.ops.recipes import Recipe, planned
from abreast._engine.ops.request import Request, Way
from abreast._engine.ops.whole import run_whole
from abreast._engine.tensor.layout import Layout
from abreast._engine.world import world

Lengths = Sequence[int] | Tensor


class _Ctc(Reduction):
    def __init__(self, func: Any, reduction: int, layout: Layout) -> None:
        super().__init__(func, reduction)
        self.batch = layout.whole_size
        self.rows = layout.along(0).rows_of(torch.arange(self.batch, device="cpu")).tolist()

    def each(  # type: ignore[override]
        self,
        scores: Tensor,
        targets: Tensor,
        inputs: Lengths,
        labels: Lengths,
        blank: int = 0,
        _: int = MEAN,
        zero_infinity: bool = False,
    ) -> tuple[Tensor, Tensor]:
        if not world.is_inside:
            witness.see(targets)
        inputs, labels = (n.tolist() if isinstance(n, Tensor) else n for n in (inputs, labels))
        each = targets if targets.ndim == 2 else targets.split(list(labels))
        if {len(each), len(inputs), len(labels)} != {self.batch}:
            raise ValueError("not one for each sequence")  # Torch then raises its own error.
        own = targets[self.rows] if targets.ndim == 2 else torch.cat([each[n] for n in self.rows])
        inputs, labels = ([lengths[n] for n in self.rows] for lengths in (inputs, labels))
        losses = torch.ctc_loss(scores, own, inputs, labels, blank, NONE, zero_infinity)
        if self.reduction == MEAN:
            losses = losses / losses.new_tensor(labels).clamp_min(1)
        return losses, torch.ones_like(losses)


def _ctc_loss(request: Request) -> Way:
    scores = request.tensors[0]
    cuts = request.cuts_along((scores, 1)) if scores.ndim == 3 and not request.kwargs else None
    if not cuts or not (layout := cuts[0]):
        return partial(run_whole, reason="mixes rows")
    ctc = _Ctc(request.func, request.args[5] if len(request.args) > 5 else MEAN, layout)
    if ctc.reduction != NONE:
        return planned(request, ctc.recipe(cuts, layout))
    recipe = Recipe(cuts, [layout.along(0)], lambda *args: ctc.each(*args)[0], orders=[[0]])
    recipe.can_raise = True
    return planned(request, recipe)


KERNELS: dict[str, Callable[[Request], Way | None]] = {"ctc_loss": _ctc_loss}
