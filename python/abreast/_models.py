"""Makes a model parallel, for `abreast.parallel` and for the stand-in for `nn.DataParallel`."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from abreast._runtime.counting import count_rows_of
from abreast._runtime.place import is_alone, place, workers
from abreast._transport import connect
from abreast._values.tensors import is_dense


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
        count_rows_of(model)
        return
    if place().job and os.getpid() == place().process and not is_alone():
        _take_weights(model)

    from abreast._engine import install  # A run of one worker is spared importing it.

    install(model, split or {}, whole, max_rows, accumulate)


def _take_weights(model: nn.Module) -> None:
    """Another launcher's ranks may each have drawn theirs without a seed."""
    link = connect()
    for name, tensor in _tensors_of(model):
        link.broadcast(tensor.detach(), f"taking the lead's `{name}`")


def _tensors_of(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, buffers and plain attributes, such as a random projection."""
    attributes = (
        (f"{path}.{name}".lstrip("."), value)
        for path, module in model.named_modules()
        for name, value in sorted(vars(module).items())
        if type(value) is Tensor
    )
    for name, tensor in (*model.named_parameters(), *model.named_buffers(), *attributes):
        if nn.parameter.is_lazy(tensor) or type(tensor) not in (Tensor, nn.Parameter):
            continue
        if is_dense(tensor):
            # An expanded tensor can be written only where it has elements of its own.
            yield name, tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
