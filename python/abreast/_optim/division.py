"""Decides whether an optimizer is divided, and whether all workers have come to a step of it."""

from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from abreast._compat.optimizers import Update, around_update
from abreast._effects.actor import ledger
from abreast._engine import before_shedding, crossed, kept_apart_by, owned, world
from abreast._optim import kinds, moments, rehearsal, shelf
from abreast._optim.layout import Layout
from abreast._optim.moments import Moment
from abreast._optim.step import Step, make_whole
from abreast._optim.wishes import HAS_MOMENTS, wishes
from abreast._runtime.place import before_paths_part, machine, place, workers
from abreast._runtime.report import note, script_line

_LEAST_BYTES = 32 << 20
"""An update of less takes too little time and memory to be worth a rehearsal."""
_MOST_STEPS_WITH_READS = 3
_PROMISE = (
    "a lost worker takes its part of the optimizer's state with it, and so costs the steps since "
    "the last save; with `--optimizer-state whole` it costs none"
)


class Why(Enum):
    ASKED = "`--optimizer-state divided` asks for it"
    MEMORY = "all of it would not fit on each"
    TIME = "that is faster"


class Division:
    """What is known of one optimizer."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.is_settled = False
        self.why: Why | None = None
        self._layout = Layout(kinds.works_by_element(optimizer))
        self._summed = self._lone = self._bytes = self._steps_with_reads = 0
        self._bytes_used = moments.shared.bytes_used

    def step(self, update: Update, optimizer: Optimizer) -> None:
        was_summed = world.summed_backwards > self._summed
        was_lone = world.lone_backwards > self._lone
        self._summed, self._lone = world.summed_backwards, world.lone_backwards
        are_alike = ledger.is_in_step() and not place().is_known
        # Those who have summed gradients together step together. Else one may be here alone.
        all_come = workers() > 1 and not (kept_apart_by() or world.is_inside)
        all_come &= was_summed or (are_alike and self.why is not None)
        if all_come and not self.is_settled:
            self._decide(update, optimizer)
        if not (all_come and self.why):
            if any(weight.grad is not None for weight in _weights_of(optimizer)):
                _make_whole(optimizer)
            update(optimizer)
            return

        vars(optimizer)[HAS_MOMENTS] = True
        step = Step(optimizer, self._layout)
        used, self._bytes_used = self._bytes_used, moments.shared.bytes_used
        votes = step.agree(not are_alike, was_lone, 16 * (self._bytes_used - used) > self._bytes)
        reads_much = any(vote.reads_much for vote in votes)
        self._steps_with_reads = self._steps_with_reads + 1 if reads_much else 0
        if why_not := self._why_no_longer(optimizer):
            self.keep_whole(optimizer, why_not)
        with torch.no_grad():
            step.take(update, votes, stays_whole=not self.why)
        self._bytes_used = moments.shared.bytes_used
        world.bytes_elsewhere = sum([rows.nbytes for rows in shelf.rows.values()]) * (workers() - 1)
        # Reading a gradient that only its owner has is a collective.
        if wishes.is_resumable or any(vote.may_stray for vote in votes):
            _stop_summing_to_owners()
        else:
            owned.claim(step.claims())
            before_paths_part.add(_stop_summing_to_owners)

    def _decide(self, update: Update, optimizer: Optimizer) -> None:
        weights = [w for w in _weights_of(optimizer) if id(w) in crossed and w.grad is not None]
        if not weights:
            return
        weights = [weight for weight in weights if not weight.grad.is_sparse]  # type: ignore[union-attr]
        self.is_settled, self._bytes = True, sum(weight.nbytes for weight in weights)
        if why_not := _why_never(optimizer):
            return self.keep_whole(optimizer, why_not)
        if not weights:
            return self.keep_whole(optimizer, "its gradients are sparse")
        if wishes.setting == "divided":
            self.why = Why.ASKED
        elif self._bytes < _LEAST_BYTES:
            return self.keep_whole(optimizer, "it is small")
        else:
            is_needed, pays = rehearsal.judge(update, optimizer, weights)
            if not (is_needed or pays):
                return self.keep_whole(optimizer, "it fits, and dividing it would save no time")
            self.why = Why.MEMORY if is_needed else Why.TIME
        if why_not := self._why_no_longer(optimizer):
            return self.keep_whole(optimizer, why_not)
        shelf.open_to_the_others()
        before_shedding.add(moments.take_over)
        if world.explains or self.why is Why.MEMORY:
            note(f"{_name(optimizer)} is divided among the workers, as {self.why.value}")
        return None

    def _why_no_longer(self, optimizer: Optimizer) -> str | None:
        if self.why is not Why.TIME:
            if wishes.is_resumable:
                note(_PROMISE)
        elif wishes.is_resumable:
            return "it fits, and so a lost worker costs `abreast.resume` no finished step"
        elif self._steps_with_reads >= _MOST_STEPS_WITH_READS:
            return "the script reads it at every step"
        return kinds.why_whole(optimizer)

    def keep_whole(self, optimizer: Optimizer, why: str) -> None:
        self.is_settled, self.why = True, None
        if world.explains or wishes.setting == "divided":
            note(f"{_name(optimizer)} stays whole on every worker, as {why}")


_divisions: Any = WeakIdKeyDictionary()


def follow(optimizer: Optimizer) -> None:
    """Before each step."""
    if (division := _divisions.get(optimizer)) is None:
        division = _divisions[optimizer] = Division(optimizer)
        why_not = kinds.why_whole(optimizer)
        if not (why_not or around_update(type(optimizer), _step)):
            why_not = "another library has replaced its `step`"
        if why_not:
            division.keep_whole(optimizer, why_not)
    if division.is_settled and not division.why:
        _make_whole(optimizer)


def release(optimizer: Optimizer) -> None:
    """Before a step that `torch.compile` traces, which needs plain tensors."""
    _divisions.setdefault(optimizer, Division(optimizer)).keep_whole(optimizer, "it is compiled")
    _make_whole(optimizer)
    _stop_summing_to_owners()


def _make_whole(optimizer: Optimizer) -> None:
    if vars(optimizer).pop(HAS_MOMENTS, False):
        for state in optimizer.state.values():
            if isinstance(state, dict):
                make_whole(state)


def _stop_summing_to_owners() -> None:
    if _stop_summing_to_owners in before_paths_part and not kept_apart_by():
        before_paths_part.remove(_stop_summing_to_owners)
        owned.give_up()


def _step(update: Update, optimizer: Optimizer, closure: Any) -> Any:
    division = _divisions.get(optimizer)
    if division is None or (division.is_settled and not division.why):
        return update(optimizer, closure)
    loss = None
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    with moments.shared.turn:
        division.step(update, optimizer)
    return loss


def kept_on_the_host(optimizer: Optimizer, saved: Any) -> Any:
    """A `state_dict` to load. A device is spared the state that its worker may not come to own."""
    if not (isinstance(saved, dict) and {"state", "param_groups"} <= saved.keys()):
        return saved
    weights = _weights_of(optimizer)
    is_large = wishes.setting == "divided" or sum(w.nbytes for w in weights) >= _LEAST_BYTES
    spares = is_large and not _why_never(optimizer)
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    by_key, state = dict(zip(keys, weights, strict=False)), dict(saved["state"])
    for key, entry in state.items():
        if key in by_key and isinstance(entry, dict):
            state[key] = entry = {k: _to_load(v, by_key[key], spares) for k, v in entry.items()}
            if any(type(value) is Moment for value in entry.values()):
                vars(optimizer)[HAS_MOMENTS] = True
    return {**saved, "state": state}


def _to_load(value: Any, weight: Tensor, spares: bool) -> Any:
    if not spares or weight.is_cpu or type(value) is not Tensor or not value.is_cpu:
        return value
    is_alike = value.ndim and value.layout is torch.strided and value.dtype is weight.dtype
    return Moment.holding(value.clone(), weight.device) if is_alike else value


def _why_never(optimizer: Optimizer) -> str | None:
    if len(machine().ranks) < workers():
        return "the workers are on several machines"
    return kinds.why_whole(optimizer)


def _weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _name(optimizer: Optimizer) -> str:
    return f"the state of {type(optimizer).__name__} at {script_line()}"
