"""Tells the run's record about calls: each one's rows and time, and for a few, every module's."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
from torch import nn

from abreast._engine import meter
from abreast._engine.tensor.layout import Layout
from abreast._engine.tensor.share import Share, is_cut
from abreast._engine.world import dispatcher, world
from abreast._runtime import record
from abreast._values.arguments import Args, Kwargs

Forward = Callable[[nn.Module, Args, Kwargs], Any]

# The first call may be the only one. By the later ones the cuts have settled, and caches are warm.
_SURVEYED_CALLS = {1, 4, 32, 1024}
_MOST_SURVEYS = 200


@dataclass
class _Visit:
    seconds: float = 0.0
    did_split: bool = False
    why: str = ""


class Survey:
    """What each module does in one call."""

    def __init__(self) -> None:
        self.visits: dict[int, _Visit] = defaultdict(_Visit)
        self.running: list[_Visit] = []

    def visit(self, forward: Forward, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        visit, trail, began = self.visits[id(module)], dispatcher.trail, perf_counter()
        self.running.append(visit)
        try:
            result = forward(module, args, kwargs)
        finally:
            self.running.pop()
        visit.seconds += perf_counter() - began
        visit.did_split |= dispatcher.trail != trail or is_cut(result)
        return result

    def describe(self, module: nn.Module, name: str, depth: int) -> list[dict[str, Any]]:
        """The module and all beneath it. One that was not called, such as a list, is its parts."""
        below = [
            self.describe(child, f"{name}.{own}".lstrip("."), depth + 1)
            for own, child in module.named_children()
        ]
        children = [tree[0] for tree in below]
        visit = self.visits.get(id(module))
        # A light module ahead of the first cut, such as a `Flatten`, is whole at no cost.
        notable = (c for c in children if c["parameters"] or c["why"] or c["treatment"] != "whole")
        ways = {child["treatment"] for child in notable} - {"unused"}
        if visit:
            ways |= {"split" if visit.did_split else "whole", *(["whole"] if visit.why else [])}
        weights = (p for p in module.parameters() if not nn.parameter.is_lazy(p))
        own = {
            "name": name,
            "class": type(module).__name__,
            "depth": depth,
            "parameters": sum(weight.numel() for weight in weights),
            "treatment": "mixed" if len(ways) > 1 else next(iter(ways), "unused"),
            "seconds": round(visit.seconds if visit else sum(c["seconds"] for c in children), 6),
            "why": visit.why if visit else "",
        }
        return [own, *(row for tree in below for row in tree)]


_calls: Counter[tuple[str, bool]] = Counter()
_reasons: set[str] = set()
_due: set[str] = set()
"""Models in which something new has run whole since their last survey."""
_model = ""
_surveys = 0


def watch(name: str, forward: Forward, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    """Calls `forward` for the outermost module of a call."""
    global _model, _surveys
    if not record.is_on():
        return forward(module, args, kwargs)
    trains, trail = torch.is_grad_enabled(), dispatcher.trail
    _model = name if trains else f"{name}, without gradients"
    _calls[name, trains] += 1
    is_due = _calls[name, trains] in _SURVEYED_CALLS or _model in _due
    survey = Survey() if is_due and world.rank == 0 and _surveys < _MOST_SURVEYS else None
    with record.Spending(record.Phase.MODEL) as spending:
        try:
            if survey:
                with world.within(survey=survey):
                    result = survey.visit(forward, module, args, kwargs)
            else:
                result = forward(module, args, kwargs)
        finally:
            meter.account_for_dispatch()
            record.end_call(is_whole=dispatcher.trail == trail)
        if dispatcher.trail == trail:
            spending.phase = record.Phase.WHOLE
    if survey:
        _due.discard(_model)
        _surveys += 1
        record.event("model", name=_model, modules=survey.describe(module, "", 0))
    return result


def count_rows(args: Args, kwargs: Kwargs, first_cut: Layout | None) -> None:
    """Counts a call's rows and this worker's. The first cut tells which dimension has them."""
    if not (record.is_on() and torch.is_grad_enabled()):
        return
    if (batch := record.first_batch((*args, *kwargs.values()))) is None:
        return
    layout, shape = (isinstance(batch, Share) and batch._spec.layout) or first_cut, batch.shape
    if layout is None or (whole := layout.whole_size) == 0:
        record.called(shape[0], shape[0])
    else:
        rows = whole if whole in shape else shape[0]
        record.called(rows, rows * layout.own_size // whole)


def runs_whole(why: str) -> None:
    """Notes that the running module stops splitting here."""
    if world.is_inside:
        record.runs_whole()
    if world.call is None:
        return
    if (current := world.survey) and current.running:
        current.running[-1].why = current.running[-1].why or why
    elif why not in _reasons:
        _due.add(_model)
    _reasons.add(why)
