"""Stock layers whose `forward` is one torch function of their input and their attributes.

While nothing hooks into such a layer or has patched it, Rust makes that call itself.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from abreast._compat.modules import FORWARDS


@dataclass(frozen=True)
class Shortcut:
    kind: type
    func: Callable[..., Any]
    arguments: Sequence[str]
    settings: Sequence[tuple[str, object]]
    stock: Sequence[tuple[Mapping[str, object], str, object]]


def _is_stock(function: Any) -> bool:
    home = getattr(function, "__module__", None) or ""
    return home.startswith("torch") and not hasattr(function, "__wrapped__")


def _shortcut(
    kind: type, functional: str, func: Any, arguments: str = "", **settings: object
) -> Shortcut | None:
    """The layer calls `functional` of `torch.nn.functional`, which comes to `func`.

    The two must have one name: workers compare those, and only some may have taken the shortcut.
    """
    own = [(vars(kind), name) for name in FORWARDS if name in vars(kind)]
    places = [*own, (vars(F), functional)]
    stock = [(names, sys.intern(name), names[name]) for names, name in places]
    if not all(_is_stock(function) for _, _, function in stock):
        return None
    return Shortcut(kind, func, [*map(sys.intern, arguments.split())], [*settings.items()], stock)


_CONVOLUTION = "weight bias stride padding dilation groups"
_SHORTCUTS = [
    _shortcut(nn.Linear, "linear", F.linear, "weight bias"),
    _shortcut(nn.Conv1d, "conv1d", F.conv1d, _CONVOLUTION, padding_mode="zeros"),
    _shortcut(nn.Conv2d, "conv2d", F.conv2d, _CONVOLUTION, padding_mode="zeros"),
    _shortcut(nn.LayerNorm, "layer_norm", torch.layer_norm, "normalized_shape weight bias eps"),
    _shortcut(nn.Dropout, "dropout", torch.dropout, "p training", inplace=False),
    _shortcut(nn.ReLU, "relu", F.relu, "inplace"),
    _shortcut(nn.GELU, "gelu", F.gelu, approximate="none"),
    _shortcut(nn.SiLU, "silu", F.silu, "inplace"),
]


def shortcut_of(module: nn.Module) -> Shortcut | None:
    fitting = (s for s in _SHORTCUTS if s and type(module) is s.kind)
    return next((s for s in fitting if all(getattr(module, k) == v for k, v in s.settings)), None)
