"""Counts a model's samples for the run's record on one worker, where no boundary does."""

from typing import Any
from weakref import ref

import torch
from torch import nn

from abreast._compat import modules
from abreast._runtime import record


def count_rows_of(model: nn.Module) -> None:
    if record.is_on() and modules.interceptor_of(model) is None:
        kind = type(model)
        # Another way to copy the model might copy the counter, which would call the original.
        if kind.__getstate__ is nn.Module.__getstate__ and not hasattr(kind, "__copy__"):
            modules.intercept(model, _Counter(model))


class _Counter:
    def __init__(self, model: nn.Module) -> None:
        self.model = ref(model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():
            batch = record.first_batch((*args, *kwargs.values()) if kwargs else args)
            if batch is not None and type(rows := batch.shape[0]) is int:
                record.called(rows, rows)
        return modules.call_plainly(self.model())(*args, **kwargs)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()
