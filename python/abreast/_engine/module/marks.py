"""Has a layer work by rows on a whole tensor, while the layer gets that very tensor.

A share in its place would be another object, whose `.data` and `requires_grad` the caller would not
see changed. So the tensor is only marked, and becomes a share within each torch function.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

from torch import Size, Tensor

from abreast._compat.dispatch import FunctionMode
from abreast._engine.ops import dispatch
from abreast._engine.tensor.layout import Layout
from abreast._engine.tensor.share import Origin, can_cut, hold
from abreast._engine.world import kept_apart_by, world
from abreast._values.arguments import Args, Kwargs, each_tensor, substitute, tensors_among


class Mark(NamedTuple):
    tensor: Tensor
    shape: Size
    """When it was marked."""
    layout: Layout
    origin: Origin


class Marks:
    def __init__(self, marked: dict[int, Mark]) -> None:
        self.marked = marked
        """By the tensor's address."""

    def share_for(self, value: Any) -> Any:
        mark = self.marked.get(id(value))
        if mark is None or kept_apart_by() or value.shape != mark.shape or not can_cut(value):
            return value
        return hold(value, mark.layout, mark.origin)

    def are_among(self, args: Args, kwargs: Kwargs) -> bool:
        return any(id(tensor) in self.marked for tensor in tensors_among(args, kwargs))

    @contextmanager
    def in_force(self) -> Iterator[None]:
        with unmarked(), world.within(marks=self), _mode:
            yield


def _call(func: Any, args: Args, kwargs: Kwargs) -> Any:
    marks: Marks | None = world.marks
    if marks is None or not marks.are_among(args, kwargs) or dispatch.is_about_a_tensor(func):
        return func(*args, **kwargs)
    tensors = tensors_among(args, kwargs)
    shares = {id(tensor): marks.share_for(tensor) for tensor in tensors}
    args, kwargs = substitute(args, kwargs, [shares[id(tensor)] for tensor in tensors])
    given = {id(shares[id(tensor)]): tensor for tensor in tensors}
    return each_tensor(func(*args, **kwargs), lambda result: given.get(id(result), result))


_mode = FunctionMode(_call)


def unmarked() -> AbstractContextManager[Any]:
    """For code that is to take no rows of what is marked, or is not given any of it."""
    return nullcontext() if world.marks is None else _unmarked()


@contextmanager
def _unmarked() -> Iterator[None]:
    with _mode.suspended(), world.within(marks=None):
        yield
