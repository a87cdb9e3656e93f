"""Decides what a step is, and what is kept of it.

A step is a series of model calls, a backward pass, and all that follows up to the next call. That
needs no optimizer and no loader, and covers any number of either.
"""

import dataclasses
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn

from abreast._check.digest import digest
from abreast._engine import copy_of, has_split
from abreast._native.check import Recording
from abreast._place import rank
from abreast._transport import finish

# A script that only predicts has no backward pass to end its steps.
_EVENTS_PER_STEP = 32
_RECORDED_EVENTS_PER_STEP = 12
_TENSORS_PER_CALL = 32
_DEEPEST_NESTING = 6


class Recorder:
    def __init__(self, folder: str, steps: int) -> None:
        self.recording = Recording(folder, rank())
        self.steps = steps
        self.models: list[nn.Module] = []
        self.names: dict[int, str] = {}
        self.kinds_of_model: Counter[str] = Counter()
        self.initial: set[str] = set()
        self.events: Counter[str] = Counter()
        self.backward_done = False

    def meet(self, model: nn.Module) -> str:
        """The name of a module. One that is new is watched from now on, with all that is in it."""
        if id(model) not in self.names:
            name = _numbered(type(model).__name__, self.kinds_of_model)
            self.models.append(model)
            for path, module in model.named_modules(prefix=name):
                self.names.setdefault(id(module), path)
        return self.names[id(model)]

    def before_call(self, model: nn.Module, args: Any, kwargs: Any) -> str | None:
        """Returns the name under which the outputs are to be recorded, if they are."""
        name = self._count(self.meet(model), starts_step=self.backward_done)
        for key, tensor in chain(self._weights(), self._buffers()):
            if key not in self.initial:
                self.initial.add(key)
                self._add("initial", key, tensor)
        if name is None:
            return None
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                self.recording.computes_in(_dtype_name(torch.get_autocast_dtype(device)))
        for path, tensor in islice(
            _tensors({**dict(enumerate(args)), **kwargs}), _TENSORS_PER_CALL
        ):
            self._add("batch", f"{name}.input{path}", tensor)
        self.recording.write()
        return name

    def after_call(self, name: str | None, result: Any) -> None:
        if has_split():
            self.recording.mark_split()
        if name:
            for path, tensor in islice(_tensors(result), _TENSORS_PER_CALL):
                self._add("output", f"{name}.output{path}", tensor)
            self.recording.write()

    def before_backward(self, losses: Any) -> None:
        if name := self._count("loss", starts_step=False):
            for path, tensor in islice(_tensors(losses), _TENSORS_PER_CALL):
                self._add("output", name + path, tensor)
            self.recording.write()

    def after_backward(self) -> None:
        self.backward_done = True
        # In the order in which they were computed, so that the first to differ is near the cause.
        for name, weight in reversed(list(self._weights())):
            if weight.grad is not None:
                self._add("gradient", name, weight.grad)
        self.recording.write()

    def end_step(self) -> None:
        if self.events:
            for name, weight in self._weights():
                self._add("weight", name, weight)
            for name, buffer in self._buffers():
                self._add("buffer", name, buffer)
            self.recording.write()
            self.recording.next_step()
        self.events.clear()
        self.backward_done = False

    def _count(self, name: str, starts_step: bool) -> str | None:
        """Names the next call or backward pass. None if the step has had enough recorded."""
        if starts_step or self.events.total() >= _EVENTS_PER_STEP:
            self.end_step()
            if self.recording.number > self.steps:
                _stop()
        name = _numbered(name, self.events)
        return name if self.events.total() <= _RECORDED_EVENTS_PER_STEP else None

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        return self._distinct(nn.Module.named_parameters)

    def _buffers(self) -> Iterator[tuple[str, Tensor]]:
        return self._distinct(nn.Module.named_buffers)

    def _distinct(self, members: Any) -> Iterator[tuple[str, Tensor]]:
        seen = set()
        for model in self.models:
            for name, tensor in members(model, prefix=self.names[id(model)]):
                if id(tensor) not in seen and not nn.parameter.is_lazy(tensor):
                    seen.add(id(tensor))
                    yield name, tensor

    def _add(self, kind: str, name: str, tensor: Tensor) -> None:
        if not tensor.is_meta:
            with torch.no_grad():
                # From a copy, so that a share goes on as a share, as it would in a real run.
                sample, fold = digest(copy_of(tensor))
            shape = [len(sample)] if tensor.is_nested else tensor.shape
            self.recording.add(kind, name, _dtype_name(tensor.dtype), shape, sample, fold)


def _numbered(name: str, counts: Counter[str]) -> str:
    counts[name] += 1
    return name if counts[name] == 1 else f"{name}#{counts[name]}"


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _tensors(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """The tensors in nested containers, each with its place, as in `[0][logits]`."""
    items: Any = ()
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, list | tuple):
        items = enumerate(value)
    elif dataclasses.is_dataclass(value):
        items = ((f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value))
    if depth < _DEEPEST_NESTING:
        for number, (key, item) in enumerate(items):
            # Any other key might print an address, which differs from run to run.
            key = key if isinstance(key, str | int) else number
            yield from _tensors(item, f"{path}[{key}]", depth + 1)


def _stop() -> None:
    """Ends the script without unwinding, or its `finally` might save a barely trained model."""
    finish()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(0)
