"""The objects that a script names: how the state of each kind is read, checked and put back."""

from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from abreast._compat.modules import buffers_of, copy_versions, original_of
from abreast._compat.tensors import version
from abreast._resume.history import Snapshots, read, snapshot
from abreast._resume.position import has_state
from abreast._resume.values import UNSET
from abreast._values import generators

_LARGE_BUFFER = 1 << 16


class Part:
    """Any object with `state_dict` and `load_state_dict`."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._snapshots = Snapshots()

    def state(self) -> Any:
        return self.value.state_dict()

    def load(self, saved: Any) -> None:
        self.value.load_state_dict(_placed_like(self.state(), saved))

    def kind(self) -> str | None:
        """A class that must not change, where loading another's state would seem to work."""
        is_schedule = isinstance(self.value, torch.optim.lr_scheduler.LRScheduler)
        return type(self.value).__name__ if is_schedule else None

    def differences(self, saved: Any, *, imported: bool) -> list[str]:
        """Why `saved` does not fit, found before anything is changed."""
        return []

    def hold(self) -> Callable[[], Any]:
        """Notes the state cheaply, to be returned later provided that no weight has changed."""
        held = self._snapshots.take(self.state())
        return lambda: read(held)


class ModulePart(Part):
    def __init__(self, value: nn.Module) -> None:
        # What is saved is the module itself, whether or not the script has wrapped it.
        while True:
            if isinstance(value, nn.DataParallel | nn.parallel.DistributedDataParallel):
                value = value.module
            elif (original := original_of(value)) is not value:
                value = original
            else:
                break
        super().__init__(value)
        self._large: dict[int, tuple[Tensor, int, Tensor]] = {}

    def load(self, saved: Any) -> None:
        current = self.state()
        merged: Any = OrderedDict(current)
        merged.update((key, value) for key, value in saved.items() if value is not UNSET)
        copy_versions(current, merged)
        self.value.load_state_dict(merged)

    def differences(self, saved: Any, *, imported: bool) -> list[str]:
        if not isinstance(saved, dict):
            return ["the checkpoint holds no model under this name"]
        current = self.value.state_dict(keep_vars=True)
        # Files from before batch norm counted its batches lack that count, and torch allows it.
        optional = ("num_batches_tracked",) if imported else ()
        missing = [key for key in current if key not in saved and not key.endswith(optional)]
        if imported:  # Hugging Face stores tied weights once.
            stored = {id(current[key]) for key in saved if key in current}
            missing = [key for key in missing if id(current[key]) not in stored]
        found = [f"`{key}` is not in the checkpoint" for key in missing]
        for key, old in saved.items():
            new = current.get(key, UNSET)
            if new is UNSET:
                found.append(f"`{key}` is only in the checkpoint")
            # A buffer's shape is left to the layer, as some resize theirs while loading.
            elif isinstance(new, nn.Parameter) and isinstance(old, Tensor) and not is_lazy(new):
                if old.shape != new.shape:
                    found.append(f"`{key}` was {list(old.shape)} and is now {list(new.shape)}")
                elif old.dtype != new.dtype and not imported:
                    found.append(f"`{key}` was {old.dtype} and is now {new.dtype}")
        return found

    def hold(self) -> Callable[[], Any]:
        layers = list(self.value.modules())
        if any(type(layer).get_extra_state is not nn.Module.get_extra_state for layer in layers):
            return super().hold()
        before, self._large = self._large, {}
        copies = [
            (layer, name, self._copy(buffer, before))
            for layer in layers
            for name, buffer in buffers_of(layer).items()
        ]

        def state() -> Any:
            for layer, name, buffer in copies:
                buffers_of(layer)[name] = buffer
            return self.state()

        return state

    def _copy(self, buffer: Any, before: dict[int, tuple[Tensor, int, Tensor]]) -> Any:
        """A large buffer, such as an attention mask, is copied again only once it has changed."""
        if buffer is None or is_lazy(buffer) or buffer.numel() < _LARGE_BUFFER:
            return snapshot(buffer)
        held = before.get(id(buffer))
        if held is None or held[1] != version(buffer):
            held = buffer, version(buffer), snapshot(buffer)
        self._large[id(buffer)] = held
        return held[2]


class OptimizerPart(Part):
    def load(self, saved: Any) -> None:
        self.value.load_state_dict(saved)
        # Fused kernels want the moments laid out like their parameter, as with channels-last.
        for weight, state in self.value.state.items():
            for key, moment in state.items() if isinstance(state, dict) else ():
                if isinstance(moment, Tensor) and moment.shape == weight.shape:
                    state[key] = laid_out_like(weight, moment)

    def kind(self) -> str:
        return type(self.value).__name__

    def differences(self, saved: Any, *, imported: bool) -> list[str]:
        if not (isinstance(saved, dict) and "param_groups" in saved):
            return ["the checkpoint holds no optimizer under this name"]
        old, new = (
            [len(group["params"]) for group in groups]
            for groups in (saved["param_groups"], self.value.param_groups)
        )
        return [] if old == new else [f"its groups had {old} parameters and now have {new}"]

    def hold(self) -> Callable[[], Any]:
        groups = [
            {key: list(item) if key == "params" else snapshot(item) for key, item in group.items()}
            for group in self.value.param_groups
        ]

        def state() -> Any:
            self.value.param_groups = groups
            return self.state()

        return state


class PlainPart(Part):
    """A dict, a list or a tensor, which is changed in place so that the script sees it."""

    def state(self) -> Any:
        return self.value

    def load(self, saved: Any) -> None:
        if isinstance(self.value, MutableMapping):  # Counters that the script has gained stay.
            saved = {**saved, **{key: item for key, item in self.value.items() if key not in saved}}
        if isinstance(self.value, Tensor):
            self.value.detach().copy_(saved)
        else:
            _merge(self.value, saved)

    def differences(self, saved: Any, *, imported: bool) -> list[str]:
        if isinstance(self.value, Tensor):
            fits = isinstance(saved, Tensor) and saved.shape == self.value.shape
        else:
            fits = isinstance(saved, Mapping if isinstance(self.value, Mapping) else list | deque)
        return [] if fits else ["the checkpoint holds another type or shape under this name"]


class GeneratorPart(Part):
    def state(self) -> Any:
        return generators.state_of(self.value)

    def load(self, saved: Any) -> None:
        generators.set_state(self.value, saved)


def part_for(value: Any) -> Part | None:
    if isinstance(value, nn.Module):
        return ModulePart(value)
    if isinstance(value, torch.optim.Optimizer):
        return OptimizerPart(value)
    if has_state(value):
        return Part(value)
    if isinstance(value, MutableMapping | list | deque | Tensor):
        return PlainPart(value)
    if isinstance(value, generators.KINDS):
        return GeneratorPart(value)
    return None


def laid_out_like(weight: Tensor, tensor: Tensor) -> Tensor:
    if tensor.is_sparse or tensor.stride() == weight.stride():
        return tensor
    return torch.empty_like(weight, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _placed_like(current: Any, saved: Any) -> Any:
    """`saved`, with each tensor on the device of the one that it replaces."""
    if isinstance(current, Tensor) and isinstance(saved, Tensor):
        return saved.to(current.device)
    if isinstance(current, Mapping) and isinstance(saved, dict):
        for key in saved.keys() & current.keys():
            saved[key] = _placed_like(current[key], saved[key])
    elif type(current) is type(saved) and type(saved) in (list, tuple):
        return type(saved)([*map(_placed_like, current, saved), *saved[len(current) :]])
    return saved


def _merge(current: Any, saved: Any) -> Any:
    """Makes `current` equal `saved` in place where it can, as the script may have other names for
    it. Returns what is to stand in its place."""
    if current is saved:
        return current
    if isinstance(current, MutableMapping) and isinstance(saved, Mapping):
        entries = {key: _merge(current.get(key), item) for key, item in saved.items()}
        current.clear()
        for key, item in entries.items():
            current[key] = item
        return current
    if isinstance(current, list | deque) and isinstance(saved, list | deque):
        items = _placed_like(list(current), list(saved))
        for index, item in enumerate(current):
            if index < len(items) and _learns(item):
                items[index] = _merge(item, items[index])
        current.clear()
        current.extend(items)
        return current
    if _learns(current) and isinstance(saved, Tensor) and current.shape == saved.shape:
        current.detach().copy_(saved)
        return current
    return _placed_like(current, saved)


def _learns(value: Any) -> bool:
    """Such a tensor is an optimizer's too. Any other is replaced, as it may be a view of one."""
    return isinstance(value, Tensor) and value.requires_grad and value.is_leaf
