"""A graph compiled for this worker's rows, with the crossings to and from shares around it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, fx

from abreast import _record
from abreast._compat.dispatch import OpOverload, is_autocasting, no_autocast
from abreast._engine import meter, peers
from abreast._engine.compiled.aten import operations_of
from abreast._engine.compiled.following import RESHAPES, Course, arguments
from abreast._engine.grads import crossings
from abreast._engine.ops.operation import operation, state_size
from abreast._engine.tensor.joining import contiguous_share, rows_as
from abreast._engine.tensor.layout import Layout
from abreast._engine.tensor.share import Share
from abreast._engine.tensor.trees import substitute, tensors_among
from abreast._engine.world import dispatcher, world
from abreast._native import tracker

_USER = "compiled code"

Backend = Callable[[fx.GraphModule, list[Tensor]], Callable[..., Sequence[Any]]]


class OnRows:
    def __init__(self, traced: fx.GraphModule, course: Course) -> None:
        self.traced, self.course = traced, course
        self.given = [course.layouts.get(n) for n in traced.graph.find_nodes(op="placeholder")]
        self.results = [
            (course.layouts[node], node.meta["val"].dim_order())
            if isinstance(node, fx.Node) and node in course.layouts
            else None
            for node in traced.graph.find_nodes(op="output")[0].args[0]
        ]
        """For each result that has rows, its layout and its dimensions in the order of memory."""
        self.compiled: Callable[..., Sequence[Any]] = self._replay

    def compile(self, backend: Backend, tensors: Sequence[Tensor]) -> None:
        """No collective, so that a failure on one worker can be put to the vote."""
        examples = [
            (_in_order(t._rows) if isinstance(t, Share) else t)
            .detach()
            .requires_grad_(t.requires_grad and torch.is_grad_enabled())
            for t in tensors
        ]
        with _as_traced():
            self.compiled = backend(operations_of(self._replay, examples), examples)
        del self.traced, self.course

    def __call__(self, tensors: Sequence[Tensor]) -> list[Any]:
        dispatcher.mark(len(tensors))
        _record.runs_split()
        local = [
            _in_order(rows_as(tensor, cut)) if cut else dispatcher.used(tensor)
            for tensor, cut in zip(tensors, self.given, strict=True)
        ]
        if meter.current:
            meter.current.saw_split = meter.current.saw_compiled = True
        try:
            with _as_traced():
                outputs = self.compiled(*local)
        except (RuntimeError, IndexError) as error:
            peers.report_failure(error, _USER)
            raise
        return [_handed_over(out, how) for out, how in zip(outputs, self.results, strict=True)]

    def _replay(self, *tensors: Tensor) -> tuple[Any, ...]:
        values: dict[fx.Node, Any] = {}
        inputs = iter(tensors)
        *nodes, output = self.traced.graph.nodes
        for node in nodes:
            if node.op == "placeholder":
                values[node] = next(inputs)
            elif node.op == "get_attr":
                values[node] = getattr(self.traced, node.target)
            else:
                values[node] = self._run(node, *arguments(node, values))
            if node in self.course.layouts and list(values[node].shape) != self._size(node):
                raise RuntimeError(f"`{node.name}` doesn't keep to this worker's rows")
        return tuple(arguments(output, values)[0][0])

    def _size(self, node: fx.Node) -> list[int]:
        layout, size = self.course.layouts[node], list(node.meta["val"].shape)
        size[layout.dim] = layout.local_size
        return size

    def _run(self, node: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if not isinstance(node.target, OpOverload):
            return node.target(*args, **kwargs)
        if "entry" in node.meta:
            return args[0]
        op = operation(node.target)
        if op.name in RESHAPES and node in self.course.layouts:
            # `squeeze` would take away the dimension of a worker's only row.
            reshape = torch.ops.aten.view.default if op.name == "squeeze" else op.func
            return reshape(args[0], self._size(node))
        if plan := self.course.plans.get(node):
            given, kwargs = substitute(args, kwargs, self._operands(node, args, kwargs))
            args = state_size(op, plan, given) if plan.size_arg else list(given)
        return op.func(*args, **kwargs)

    def _operands(self, node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        """The node's tensors, with the rows taken from those that are whole and needed cut."""
        tensors, sources = tensors_among(args, kwargs), list[fx.Node]()
        fx.map_arg((node.args, node.kwargs), sources.append)
        return [
            Layout.of(cut).rows_of(tensor) if cut and source not in self.course.layouts else tensor
            for tensor, source, cut in zip(
                tensors, sources, self.course.plans[node].cuts, strict=True
            )
        ]


def _as_traced() -> Any:
    """Autocast's conversions are in the graph already."""
    return no_autocast() if is_autocasting() else nullcontext()


def _in_order(rows: Tensor) -> Tensor:
    return rows if tracker.is_dense(rows.shape, rows.stride()) else rows.contiguous()


def _handed_over(output: Any, how: tuple[Layout, Sequence[int]] | None) -> Any:
    if how is None:
        # Every worker has computed it whole, and its gradient is about to be summed over them.
        return crossings.muted(output) if world.rank and isinstance(output, Tensor) else output
    layout, order = how
    if list(order) == sorted(order):
        return contiguous_share(output, layout)
    # The script may rely on the strides, as `view` and `randn_like` do.
    share = contiguous_share(output.permute(order), layout.along(order.index(layout.dim)))
    return share.permute([order.index(dim) for dim in range(len(order))])
