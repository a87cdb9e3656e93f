"""Warns of training state that the script holds, and has not given to `abreast.resume`.

A resumed run would make it anew and go on without an error, to another result.
"""

import gc
import weakref
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ExponentialLR, LRScheduler, StepLR

from abreast._resume.checks import warn
from abreast._runtime.report import script_line
from abreast._values.tensors import is_dense

_KINDS = (nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler)
_SEARCH_DEPTH = 3
_WEIGHTS_SAMPLED = 4


class Forgotten:
    def __init__(self, saved: Iterable[object]) -> None:
        self._saved = list(saved)
        self._told: set[str] = set()
        self._samples: dict[str, str] = {}
        """For each unsaved model, some of its weights at the last look."""

    def look_among(self, variables: Mapping[str, Any]) -> None:
        candidates = {name: v for name, v in variables.items() if issubclass(type(v), _KINDS)}
        saved = saved_with(self._saved)
        weights = {id(weight) for thing in saved.values() for weight in _weights_of(thing)}
        for name, value in candidates.items():
            is_news = id(value) not in saved and name not in self._told
            if is_news and self._matters(name, value, saved, weights):
                self._told.add(name)
                warn(
                    f"`{name}` ({type(value).__name__}) is not saved, so a resumed run "
                    f"would start it afresh; add `{name}={name}` to `abreast.resume`"
                )

    def _matters(self, name: str, value: Any, saved: Mapping[int, Any], weights: set[int]) -> bool:
        if isinstance(value, LRScheduler):
            return id(value.optimizer) in saved
        if isinstance(value, Optimizer):
            return bool(value.state)
        if not isinstance(value, nn.Module):
            return value.is_enabled()
        # A teacher or a feature extractor needs no saving. An average of the weights changes.
        own = (w for w in _weights_of(value) if id(w) not in weights and _can_be_read(w))
        sample = repr([w.detach().flatten()[:16].tolist() for w in islice(own, _WEIGHTS_SAMPLED)])
        return self._samples.setdefault(name, sample) != sample


class Schedulers:
    """The schedulers that set a saved optimizer's rate and are not saved, wherever they are kept.

    One may change the rate only epochs later, so its count is saved, to be compared.
    """

    def __init__(self, saved: Iterable[object]) -> None:
        self._saved = list(saved)
        self._found: list[weakref.ref[Any]] | None = None
        self._behind: list[tuple[Any, float, float]] = []

    def _unsaved(self) -> list[Any]:
        if self._found is None:
            saved = saved_with(self._saved)
            optimizers = [each for each in saved.values() if isinstance(each, Optimizer)]
            holders = gc.get_referrers(*optimizers) if optimizers else []
            # An object holds its attributes itself, or in a dict.
            if dicts := [each for each in holders if type(each) is dict and "last_epoch" in each]:
                holders += gc.get_referrers(*dicts)
            schedulers = (each for each in holders if issubclass(type(each), LRScheduler))
            self._found = [
                weakref.ref(each)
                for each in schedulers
                if id(each) not in saved and hasattr(each, "last_epoch")
            ]
        return [each for reference in self._found if (each := reference()) is not None]

    def counts(self) -> dict[str, float]:
        ordered = sorted(self._unsaved(), key=lambda each: each.last_epoch)
        return {type(each).__name__: float(each.last_epoch) for each in ordered}

    def expect(self, counts: Mapping[str, float]) -> None:
        now = self.counts() if counts else {}
        self._behind = [
            (each, each.last_epoch, was)
            for each in (self._unsaved() if counts else ())
            if (was := counts.get(kind := type(each).__name__, 0)) > now[kind]
            if not has_no_memory(each, was - each.last_epoch)
        ]
        self._found = None  # The script may yet make others.

    def warn_if_stepped(self) -> None:
        """Until it steps it does no harm, and a step that is given the epoch catches up."""
        for entry in [entry for entry in self._behind if entry[0].last_epoch != entry[1]]:
            self._behind.remove(entry)
            scheduler, start, was = entry
            if scheduler.last_epoch < was or scheduler.last_epoch == was == start + 1:
                warn(
                    f"a {type(scheduler).__name__} is not saved, so it has started afresh and the "
                    f"rate will differ: it had made {was:g} steps\n  at {script_line()}\n"
                    "hint: add `scheduler=` to `abreast.resume`, with that scheduler"
                )


def has_no_memory(scheduler: Any, steps: float) -> bool:
    """Whether it gives the same rates, if it is `steps` behind."""
    kind = type(scheduler)
    return kind is ExponentialLR or (kind is StepLR and steps % scheduler.step_size == 0)


def saved_with(objects: Iterable[object]) -> dict[int, object]:
    return {id(thing): thing for root in objects for thing in (root, *_within(root, _SEARCH_DEPTH))}


def _weights_of(thing: object) -> Iterable[torch.Tensor]:
    return thing.parameters() if isinstance(thing, nn.Module) else ()


def _can_be_read(weight: torch.Tensor) -> bool:
    return type(weight) is nn.Parameter and is_dense(weight)


def _within(thing: object, depth: int) -> Iterator[object]:
    """The training state in `thing`, which its own `state_dict` is taken to cover."""
    if issubclass(type(thing), _KINDS):
        yield thing
    if not depth or issubclass(type(thing), (nn.Module, Optimizer, torch.Tensor)):
        return
    inner: Iterable[object] = ()
    if isinstance(thing, dict):
        inner = thing.values()
    elif isinstance(thing, list | tuple):
        inner = thing
    elif hasattr(type(thing), "state_dict"):
        inner = getattr(thing, "__dict__", {}).values()
    for each in islice(inner, 64):
        # A scheduler holds its optimizer, but doesn't save it.
        if not (isinstance(thing, LRScheduler) and isinstance(each, Optimizer)):
            yield from _within(each, depth - 1)
