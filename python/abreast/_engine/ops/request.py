"""A call of a torch function that has no plan yet."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from abreast._compat.tensors import name_of
from abreast._engine.tensor.layout import Layout
from abreast._engine.tensor.share import Share
from abreast._engine.world import world
from abreast._values.arguments import Args, Kwargs, tensors_among

Handler = Callable[[Any, Args, Kwargs], Any]
"""Makes a call, given the function and its arguments."""

Way = Any
"""How the calls of one signature are made: a `steady.Plan`, or a `Handler`."""


def layout_of(tensor: Any) -> Layout | None:
    """How the work on a tensor is to be divided now. Outside a model a joined tensor is as good as
    a plain one, since reading it must be no collective."""
    if not isinstance(tensor, Share) or (layout := tensor._spec.layout) is None:
        return None
    return layout if tensor._plain is None or (world.is_inside and layout.is_current) else None


class Request:
    def __init__(self, func: Any, args: Args, kwargs: Kwargs) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        self.name = name_of(func)
        self.tensors: list[Any] = tensors_among(args, kwargs)
        self.layouts = [layout_of(tensor) for tensor in self.tensors]

    def cuts_along(self, *axes: tuple[Tensor | None, int]) -> list[Layout | None] | None:
        """How to cut each operand so that the rows run through these dimensions of these tensors.

        None if no tensor is divided along its dimension, or their sizes differ.
        """
        dims = {id(tensor): dim for tensor, dim in axes if tensor is not None}
        pairs = [(t, dims.get(id(t))) for t in self.tensors]
        found = [
            layout
            for (_, dim), layout in zip(pairs, self.layouts, strict=True)
            if layout and layout.dim == dim
        ]
        return self.cuts_as(found[0], *axes) if found else None

    def cuts_as(
        self, layout: Layout, *axes: tuple[Tensor | None, int]
    ) -> list[Layout | None] | None:
        dims = {id(tensor): dim for tensor, dim in axes if tensor is not None}
        pairs = [(t, dims.get(id(t))) for t in self.tensors]
        if any(d is not None and t.shape[d : d + 1] != (layout.whole_size,) for t, d in pairs):
            return None
        return [None if dim is None else layout.along(dim) for _, dim in pairs]
