"""What belongs to the parameters and is in no `state_dict`: gradients, and a few switches."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from abreast._compat.autograd import nodes_made
from abreast._compat.tensors import norms_of, version
from abreast._resume.history import snapshot
from abreast._resume.parts import ModulePart, OptimizerPart, Part, laid_out_like


class Weights:
    def __init__(self, parts: Mapping[str, Part]) -> None:
        self.modules: dict[str, nn.Module] = {
            name: part.value for name, part in parts.items() if isinstance(part, ModulePart)
        }
        self._optimizers: dict[str, torch.optim.Optimizer] = {
            name: part.value for name, part in parts.items() if isinstance(part, OptimizerPart)
        }
        self.updates = 0
        self._spent: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._script_keeps_gradients: bool | None = None
        self._first_switches = self._switches()
        self._hooks = [
            handle
            for optimizer in self._optimizers.values()
            for handle in (
                optimizer.register_step_pre_hook(self._before_update),
                optimizer.register_step_post_hook(self._after_update),
            )
        ]

    def named(self) -> dict[str, Tensor]:
        """Every parameter once, whether a model holds it or only an optimizer."""
        found: dict[int, tuple[str, Tensor]] = {}
        for prefix, module in self.modules.items():
            for name, parameter in module.named_parameters(prefix):
                found.setdefault(id(parameter), (name, parameter))
        for prefix, optimizer in self._optimizers.items():
            for index, weight in enumerate(_weights_of(optimizer)):
                if id(weight) not in found:
                    found[id(weight)] = f"{prefix}.{index}", weight
        return dict(found.values())

    def note_switches(self) -> None:
        """The script's set-up is over. What it flips from now on is part of its progress."""
        self._first_switches = self._switches()

    def rates(self) -> dict[str, float]:
        return {
            f"of `{name}`" + (f" in group {index}" if index else ""): float(group["lr"])
            for name, optimizer in self._optimizers.items()
            for index, group in enumerate(optimizer.param_groups)
            if isinstance(group.get("lr"), int | float | Tensor)
        }

    def settings(self) -> list[dict[str, Any]]:
        """The options of every optimizer's groups."""
        return [
            {key: snapshot(group[key]) for key in group if key != "params"}
            for group in self.groups()
        ]

    def groups(self) -> list[dict[str, Any]]:
        return [group for each in self._optimizers.values() for group in each.param_groups]

    def activity(self) -> object:
        """Changes with any update, and any operation that autograd records. None if no optimizer
        is saved, as the script may then train in a way that shows in neither."""
        return (self.updates, nodes_made()) if self._optimizers else None

    def untrained(self) -> bool:
        """Whether there is an optimizer, and training has plainly not begun."""
        if self.updates or not self._optimizers:
            return False
        return all(weight.grad is None for weight in self.named().values())

    def _before_update(self, *_: Any) -> None:
        self.updates += 1

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for weight in _weights_of(optimizer):
            if (gradient := weight.grad) is None:
                continue
            if last := self._spent.get(id(weight)):
                self._script_keeps_gradients = self._script_keeps_gradients or last[0]() is gradient
            self._spent[id(weight)] = weakref.ref(gradient), version(gradient)

    def _is_needed(self, weight: Tensor) -> bool:
        """A gradient that an optimizer has used is as large as the model and of no more use,
        once the script has been seen to drop such gradients."""
        if (gradient := weight.grad) is None:
            return False
        if self._script_keeps_gradients is not False:
            return True
        last = self._spent.get(id(weight))
        return last is None or last[0]() is not gradient or last[1] != version(gradient)

    def _switches(self, weights: Mapping[str, Tensor] | None = None) -> dict[str, dict[str, bool]]:
        return {
            "requires_grad": {
                name: w.requires_grad for name, w in (weights or self.named()).items()
            },
            "training": {name: layer.training for name, layer in self._layers().items()},
        }

    def _layers(self) -> dict[str, nn.Module]:
        return {
            name: layer
            for prefix, module in self.modules.items()
            for name, layer in module.named_modules(prefix=prefix)
        }

    def state(self, weights: Mapping[str, Tensor]) -> dict[str, Any]:
        """Gradients still to be used, and the switches that the script has flipped since it began:
        a layer thawed in an earlier epoch would otherwise be frozen again."""
        flipped = {
            kind: {n: on for n, on in now.items() if self._first_switches[kind].get(n, on) != on}
            for kind, now in self._switches(weights).items()
        }
        return {
            "gradients": {name: w.grad for name, w in weights.items() if self._is_needed(w)},
            "keeps_gradients": self._script_keeps_gradients,
            **flipped,
        }

    def load_switches(self, state: Mapping[str, Any]) -> None:
        for kind, holders in (("requires_grad", self.named()), ("training", self._layers())):
            for name, on in state[kind].items():
                if name in holders:
                    setattr(holders[name], kind, on)

    def load_gradients(self, state: Mapping[str, Any]) -> None:
        self._script_keeps_gradients = state["keeps_gradients"]
        self._spent.clear()
        for name, weight in self.named().items():
            saved = state["gradients"].get(name)
            weight.grad = None if saved is None else laid_out_like(weight, saved.to(weight.device))

    def watch(self, weights: Mapping[str, Tensor]) -> Callable[[], bool]:
        """Returns a test of whether `weights` are still as they are now."""
        tensors = [weight for weight in weights.values() if not is_lazy(weight)]
        updates, stamps, norms = self.updates, _stamps(tensors), _norms(tensors)

        def unchanged() -> bool:
            if updates != self.updates or stamps != _stamps(tensors):
                return False
            return all(map(torch.equal, norms, _norms(tensors)))

        return unchanged

    def release(self) -> None:
        for hook in self._hooks:
            hook.remove()


def _weights_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _stamps(tensors: list[Tensor]) -> list[tuple[int, int]]:
    return [(version(tensor), tensor.data_ptr()) for tensor in tensors]


@torch.no_grad()
def _norms(tensors: list[Tensor]) -> list[Tensor]:
    """A write through `.data` leaves no stamp, so the values are summed up too, with no wait for
    the device."""
    groups = defaultdict(list)
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.itemsize > 1:
            groups[tensor.device, tensor.dtype].append(tensor)
    return [norm for group in groups.values() for norm in norms_of(group)]
