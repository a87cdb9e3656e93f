"""Writes down what happens in each round, which `abreast check` shows as a step."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn

from abreast._commands.check.digest import digest
from abreast._engine import copy_of, has_split
from abreast._native.check import Recording
from abreast._native.steps import Rounds
from abreast._runtime.place import rank
from abreast._transport import finish
from abreast._values.nested import find

_EVENTS_PER_ROUND = 32
_WRITTEN_EVENTS_PER_ROUND = 12
_TENSORS_PER_CALL = 32
_DEEPEST_NESTING = 6


class Transcript:
    def __init__(self, folder: str, steps: int) -> None:
        self.file = Recording(folder, rank())
        self.steps = steps
        self.models: list[nn.Module] = []
        self.names: dict[int, str] = {}
        self.kinds_of_model: Counter[str] = Counter()
        self.initial: set[str] = set()
        self.events: Counter[str] = Counter()
        self.rounds = Rounds(_EVENTS_PER_ROUND)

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
        name = self._count(self.meet(model), is_call=True)
        for key, tensor in chain(self._weights(), self._buffers()):
            if key not in self.initial:
                self.initial.add(key)
                self._add("initial", key, tensor)
        if name is None:
            return None
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                self.file.computes_in(_dtype_name(torch.get_autocast_dtype(device)))
        for path, tensor in _tensors({**dict(enumerate(args)), **kwargs}):
            self._add("batch", f"{name}.input{path}", tensor)
        self.file.write()
        return name

    def after_call(self, name: str | None, result: Any) -> None:
        if has_split():
            self.file.mark_split()
        if name:
            for path, tensor in _tensors(result):
                self._add("output", f"{name}.output{path}", tensor)
            self.file.write()

    def before_backward(self, losses: Any) -> None:
        if name := self._count("loss", is_call=False):
            for path, tensor in _tensors(losses):
                self._add("output", name + path, tensor)
            self.file.write()

    def after_backward(self) -> None:
        self.rounds.backward()
        # In the order in which they were computed, so that the first to differ is near the cause.
        for name, weight in reversed(list(self._weights())):
            if weight.grad is not None:
                self._add("gradient", name, weight.grad)
        self.file.write()

    def end_round(self) -> None:
        if self.events:
            for name, weight in self._weights():
                self._add("weight", name, weight)
            for name, buffer in self._buffers():
                self._add("buffer", name, buffer)
            self.file.write()
            self.file.next_step()
        self.events.clear()

    def _count(self, name: str, is_call: bool) -> str | None:
        """Names the next call or backward pass. None if enough of its round has been written."""
        if self.rounds.begins_with(is_call):
            self.end_round()
            if self.file.number > self.steps:
                _stop()
        name = _numbered(name, self.events)
        return name if self.events.total() <= _WRITTEN_EVENTS_PER_ROUND else None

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
            self.file.add(kind, name, _dtype_name(tensor.dtype), shape, sample, fold)


def _numbered(name: str, counts: Counter[str]) -> str:
    counts[name] += 1
    return name if counts[name] == 1 else f"{name}#{counts[name]}"


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _tensors(value: Any) -> Iterator[tuple[str, Tensor]]:
    """The first tensors in nested containers, each with its place, as in `[0][logits]`."""
    for path, tensor in islice(find(Tensor, value, _DEEPEST_NESTING), _TENSORS_PER_CALL):
        yield "".join(f"[{key}]" for key in path), tensor


def _stop() -> None:
    """Ends the script without unwinding, or its `finally` might save a barely trained model."""
    finish()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(0)
