"""Makes a model parallel, for `abreast.parallel` and for the stand-in for `nn.DataParallel`."""

import os
import threading
from collections.abc import Callable, Collection, Mapping
from functools import cache
from importlib import import_module
from weakref import ref

from torch import nn

from abreast import _record
from abreast._imports import after_import
from abreast._place import is_alone, place, workers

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

    # A run of one worker is spared importing these.
    from abreast._split import boundary, call, gradients
    from abreast._split.state import state

    _follow_dynamo()
    state.thread = threading.get_ident()
    if model in call.models and not (split or whole or max_rows or accumulate > 1):
        return  # With the options that it was given before.
    state.has_chunks |= max_rows is not None
    boundary.install(call.Model(ref(model), split or {}, whole, max_rows), "", model)
    if accumulate > 1:
        gradients.backwards_per_sum.update(dict.fromkeys(model.parameters(), (accumulate, 0)))


@cache
def _follow_dynamo() -> None:
    after_import("torch._dynamo", lambda _: import_module("abreast._split.compiled").install())
