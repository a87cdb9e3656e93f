"""Compares a step's gradients on all workers with those of one process, on the same device.

How far rounding can move a gradient depends on the model, so that is measured too: by a plain step
whose weights are off by one rounding.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor, nn

import abreast
from abreast._commands.doctor.models import WORKLOADS, Batch, Size, Workload

PRECISIONS = {
    "float64": torch.float64,
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "autocast": torch.bfloat16,
}
# Fused attention pads the first of these, and not the second.
_LENGTHS = (13, 16)
_TIMES_ROUNDING = 4
# Rounding may explain a gap of this size, but a fault could hide behind it.
_LARGE_GAP = 0.05


@dataclass
class Comparison:
    model: str
    precision: str
    rows: int
    length: int
    gap: float
    """Between the gradients, relative to their norm."""
    rounding: float
    draws_agree: bool
    """Whether the device's generator is left as one process leaves it."""

    @property
    def verdict(self) -> str:
        if not (self.draws_agree and self.gap <= _TIMES_ROUNDING * self.rounding):
            return "differs"
        return "same" if self.gap < _LARGE_GAP else "within rounding, which is large"


def compare(device: torch.device, size: Size, precisions: Sequence[str]) -> Iterator[Comparison]:
    count = abreast.workers()
    for (name, workload), precision in product(WORKLOADS.items(), precisions):
        dtype = torch.float32 if precision == "autocast" else PRECISIONS[precision]
        plain = workload.model(size).to(dtype)
        models = plain, _nudged(plain, PRECISIONS[precision]), copy.deepcopy(plain)
        plain, nudged, parallel = (model.to(device) for model in models)
        abreast.parallel(parallel)
        lengths = _LENGTHS[:1] if workload.side else _LENGTHS
        for length, rows in product(lengths, (count - 1, count, count + 1, 3 * count)):
            batch = {
                key: value.to(dtype if value.is_floating_point() else value.dtype).to(device)
                for key, value in workload.batch(size, rows, length).items()
            }
            step = workload, batch, precision == "autocast"
            (want, drawn), (near, _) = (abreast.once(_step, m, *step) for m in (plain, nudged))
            got, ours = _step(parallel, *step)
            gaps = (float((grads - want).norm() / want.norm()) for grads in (got, near))
            yield Comparison(name, precision, rows, length, *gaps, torch.equal(drawn, ours))  # type: ignore[call-arg,arg-type]


def _nudged(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    # The loss is taken in float32 at most.
    twin, step = copy.deepcopy(model), max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)
    with torch.no_grad():
        for weight in twin.parameters():
            weight.mul_(1 + step * torch.randn_like(weight).sign())
    return twin


def _step(model: nn.Module, workload: Workload, batch: Batch, casts: bool) -> tuple[Tensor, Tensor]:
    """All the gradients, and the draws that follow."""
    device = next(model.parameters()).device
    torch.manual_seed(1)
    model.zero_grad()
    with torch.autocast(device.type if casts else "cpu", torch.bfloat16, enabled=casts):
        loss = workload.loss(model, batch)
    loss.backward()
    grads = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
    return torch.cat(grads).cpu().double(), torch.rand(4, device=device).cpu()
