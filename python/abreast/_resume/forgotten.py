"""Warns of training state that the script holds, and has not given to `abreast.resume`.

A resumed run would make it anew and go on without an error, to another result.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from abreast._report import note
from abreast._tensors import is_dense

_KINDS = (nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler)
_SEARCH_DEPTH = 3
_WEIGHTS_SAMPLED = 4


class Forgotten:
    def __init__(self, saved: Iterable[object]) -> None:
        self._saved = list(saved)
        self._samples: dict[str, str] = {}
        """For each unsaved model, some of its weights at the last look."""

    def look_among(self, variables: Mapping[str, Any]) -> None:
        candidates = {name: v for name, v in variables.items() if issubclass(type(v), _KINDS)}
        saved = {id(thing): thing for root in self._saved for thing in _within(root, _SEARCH_DEPTH)}
        weights = {id(weight) for thing in saved.values() for weight in _weights_of(thing)}
        for name, value in candidates.items():
            if id(value) not in saved and self._matters(name, value, saved, weights):
                note(
                    f"warning: `{name}` ({type(value).__name__}) is not saved, so a resumed run "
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
