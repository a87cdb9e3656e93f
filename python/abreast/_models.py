"""Makes a model parallel, for `abreast.parallel` and for the stand-in for `nn.DataParallel`."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from torch import nn

from abreast import _record
from abreast._place import is_alone, place, workers


@dataclass
class _Finding:
    """A script that names its models or its loaders has said which it wants."""

    is_on: bool = True
    is_on_for_loaders: bool = True


finding = _Finding()
observers: list[Callable[[nn.Module], None]] = []
"""Each is shown every model that is made parallel."""


def make_parallel(
    model: nn.Module,
    split: Mapping[str, int] | None = None,
    whole: Collection[str] = (),
    max_rows: int | None = None,
    accumulate: int = 1,
) -> None:
    """The options have been checked, and a rank of another launcher has joined its job."""
    for observer in observers:
        observer(model)
    if workers() == 1 and max_rows is None:
        _record.count_rows_of(model)
        return
    if place().job and os.getpid() == place().process and not is_alone():
        from abreast._agreeing import take_weights

        take_weights(model)

    from abreast._engine import install  # A run of one worker is spared importing it.

    install(model, split or {}, whole, max_rows, accumulate)
