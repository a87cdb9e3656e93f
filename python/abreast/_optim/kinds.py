"""Which optimizers can be divided, and how one is made to step other tensors than its own."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_BY_ELEMENT = frozenset(
    [
        "Adadelta",
        "Adagrad",
        "Adam",
        "Adamax",
        "AdamW",
        "ASGD",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Rprop",
        "SGD",
    ]
)
_BY_TENSOR = frozenset(["Adafactor", "Muon", "SparseAdam"])


def why_whole(optimizer: Optimizer) -> str | None:
    """It denies by default: even a subclass of one of torch's may couple its tensors."""
    name = type(optimizer).__name__
    if type(optimizer) is not getattr(torch.optim, name, None):
        return "only torch's own optimizers are known to treat each weight apart"
    if name not in _BY_ELEMENT and name not in _BY_TENSOR:
        return "its update of one weight depends on the others"
    for group in optimizer.param_groups:
        if group.get("differentiable") or group.get("capturable"):
            return "it is `differentiable` or `capturable`"
    return None


def works_by_element(optimizer: Optimizer) -> bool:
    return type(optimizer).__name__ in _BY_ELEMENT


def twin_of(
    optimizer: Optimizer, groups: Iterable[list[Tensor]], state: dict[Tensor, Any]
) -> Optimizer:
    """An optimizer with the same options, also a `GradScaler`'s, and these groups of tensors."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer))
    pairs = zip(optimizer.param_groups, groups, strict=True)
    twin.param_groups = [{**group, "params": tensors} for group, tensors in pairs]
    twin.state = defaultdict(dict, state)
    return twin
