"""Follows the batch through a graph of ATen operations, to see whether rows ever meet.

The tracker plans each operation as it would in a run, but on tensors that have no memory.
"""

import operator
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from abreast._compat.dispatch import OpOverload
from abreast._engine.module.sites import Entry
from abreast._engine.ops.operation import (
    FACTORIES,
    Args,
    Kwargs,
    Operation,
    operation,
    output_layout,
)
from abreast._engine.tensor.layout import Layout, Spec, cut_spec, ghost, spec_of
from abreast._engine.tensor.share import Origin
from abreast._engine.tensor.trees import tensors_among
from abreast._native import tracker

RESHAPES = {"view", "_unsafe_view", "expand", "squeeze"}
_OTHER_VIEWS = {"t", "transpose", "permute", "unsqueeze", "alias", "detach", "slice", "select"}
_OTHER_VIEWS |= {"split", "split_with_sizes", "unsafe_split", "unbind"}


class NotRowWise(Exception):
    """The graph can't run on each worker's rows alone. The message says why."""


class _CutAgain(Exception):
    """A cut turned out to be along the wrong axis, and its site will choose another."""


@dataclass
class _Divided:
    """How the work on a tensor is divided. It hangs on the tensor."""

    layout: Layout
    spec: Spec | None
    """None if its views can't be followed."""
    start: int
    """The offset of the tensor that `spec` was first made for."""
    origin: Origin | None
    is_cut: bool
    """If not, it is whole, and the layout is a hint."""


@dataclass
class Course:
    """What each node becomes on one worker's rows."""

    plans: dict[fx.Node, tracker.Plan] = field(default_factory=dict)
    layouts: dict[fx.Node, Layout] = field(default_factory=dict)
    """For the nodes whose value is this worker's rows."""


def follow(traced: fx.GraphModule, given: list[Layout | None]) -> Course:
    """`given` has the layout of each input that arrives cut."""
    sites: dict[fx.Node, tracker.Site] = {}
    while True:
        try:
            course = _Follower(sites, given).run(traced.graph)
            _check_aliases(traced.graph)
            return course
        except _CutAgain:
            continue


def _check_aliases(graph: fx.Graph) -> None:
    """A graph's inputs and results are handed over as values, which share no memory."""

    def memory(node: fx.Node) -> StorageWeakRef | None:
        value = node.meta.get("val")
        return StorageWeakRef(value.untyped_storage()) if isinstance(value, Tensor) else None

    taken = {memory(node) for node in graph.find_nodes(op="placeholder")}
    for node in graph.nodes:
        if isinstance(node.target, OpOverload):
            op, written = operation(node.target), list[fx.Node]()
            given = op.named(node.args, node.kwargs)
            fx.map_arg([given.get(name) for name in op.written], written.append)
            if any(memory(target) in taken for target in written):
                raise NotRowWise(f"`{op.name}` changes an input or a buffer in place")
    for node in graph.find_nodes(op="output")[0].args[0]:
        if isinstance(node, fx.Node):
            if memory(node) in taken:
                raise NotRowWise("it returns a view of an input or of another result")
            taken.add(memory(node))


class _Follower:
    def __init__(self, sites: dict[fx.Node, tracker.Site], given: list[Layout | None]) -> None:
        self.sites, self.given = sites, iter(given)
        self.course = Course()

    def run(self, graph: fx.Graph) -> Course:
        values: dict[fx.Node, Any] = {}
        for node in graph.nodes:
            if node.op == "output":
                break
            args, kwargs = arguments(node, values)
            value = values[node] = self._value(node, args, kwargs)
            if _has_rows(value):
                if min(value.divided.layout.counts) == 0:
                    raise NotRowWise("the batch has fewer rows than there are workers")
                self.course.layouts[node] = value.divided.layout
        return self.course

    def _value(self, node: fx.Node, args: Args, kwargs: Kwargs) -> Any:
        whole: Any = node.meta.get("val")
        if node.op in ("placeholder", "get_attr"):
            layout = next(self.given) if node.op == "placeholder" else None
            return _rows(whole, layout, None) if layout else _blank(whole)
        if node.target is operator.getitem:
            if args[0][args[1]] is None:
                raise NotRowWise("it uses a result that differs between workers")
            return args[0][args[1]]
        if not isinstance(node.target, OpOverload):
            raise NotRowWise(f"it computes with a number read from a tensor (`{node.name}`)")
        if entry := node.meta.get("entry"):
            return self._cut(node, entry, args[0])

        op, tensors = operation(node.target), tensors_among(args, kwargs)
        if not any(map(_layout_of, tensors)):
            return _blank(whole)
        if op.name in RESHAPES or op.name in _OTHER_VIEWS:
            return _view(op, args[0], whole)
        plan = op.plan(args, kwargs, _layout_of)
        if not plan.reason:
            return self._split(node, op, plan, tensors, op.named(args, kwargs))
        if any(map(_has_rows, tensors)) and op.name not in FACTORIES:
            raise NotRowWise(f"`{op.name}` needs all rows")
        return _blank(whole)

    def _cut(self, node: fx.Node, entry: Entry, tensor: Any) -> Tensor:
        if _layout_of(tensor):
            if tensor.divided.origin:
                tensor.divided.origin.was_used = True
            return tensor
        site = self.sites.setdefault(node, tracker.Site(entry.dims(tensor.ndim), entry.is_light))
        if (dim := site.choose(tensor.shape)) is None:
            return tensor
        origin = Origin((site, tensor.shape, dim))
        return _divide(tensor, Layout.even(tensor.shape, dim), origin, is_cut=False)

    def _split(
        self, node: fx.Node, op: Operation, plan: tracker.Plan, tensors: list[Any], named: Kwargs
    ) -> Any:
        for tensor in (tensors[position] for position in plan.joins):
            if origin := tensor.divided.origin:
                site, shape, dim = origin.site
                if site.learn(shape, dim, tensor.nbytes, origin.was_used):
                    raise _CutAgain
        if plan.joins:
            raise NotRowWise(f"`{op.name}` needs all rows of an operand")
        whole = node.meta["val"]
        is_one = isinstance(whole, Tensor)
        if any(
            fate not in ("rows", "kept") for fate, _ in plan.fates[: 1 if is_one else len(whole)]
        ):
            raise NotRowWise(f"`{op.name}` spans the batch")
        if named.get("sparse") is True:
            raise NotRowWise(f"`{op.name}` has a sparse gradient")
        self.course.plans[node] = plan
        if op.written:
            if not _has_rows(tensors[0]):
                raise NotRowWise(f"`{op.name}` writes the batch into a whole tensor")
            return tensors[0]

        cut = (
            t.divided for t, cut in zip(tensors, plan.cuts, strict=True) if cut and _layout_of(t)
        )
        origin = next((divided.origin for divided in cut if divided.origin), None)

        def result(index: int, whole: Tensor | None) -> Tensor | None:
            layout = output_layout(plan, index)
            if layout is None or whole is None or whole.numel() == 0:
                return None
            return _rows(whole, layout, origin)

        return result(0, whole) if is_one else [result(*each) for each in enumerate(whole)]


def arguments(node: fx.Node, values: dict[fx.Node, Any]) -> tuple[list[Any], Kwargs]:
    """A node's arguments, in lists that are no subclass."""

    def value_of(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [value_of(each) for each in item]
        return values[item] if isinstance(item, fx.Node) else item

    return value_of(node.args), {name: value_of(item) for name, item in node.kwargs.items()}


def _layout_of(value: Any) -> Layout | None:
    return value.divided.layout if hasattr(value, "divided") else None


def _has_rows(value: Any) -> bool:
    return hasattr(value, "divided") and value.divided.is_cut


def _blank(whole: Any) -> Any:
    if isinstance(whole, list | tuple):
        return [_blank(each) for each in whole]
    if whole is None:
        return None
    if not isinstance(whole, Tensor) or not all(type(size) is int for size in whole.shape):
        raise NotRowWise("a size or a number in it depends on the values of a tensor")
    return ghost(whole.shape, whole.stride(), int(whole.storage_offset()), whole.dtype)


def _divide(whole: Tensor, layout: Layout, origin: Origin | None, is_cut: bool) -> Any:
    blank = _blank(whole)
    spec = cut_spec(blank.shape, blank.stride(), blank.dtype, blank.device, layout)
    found = spec if spec.layout == layout else None
    blank.divided = _Divided(layout, found, blank.storage_offset(), origin, is_cut)
    return blank


def _rows(whole: Tensor, layout: Layout, origin: Origin | None) -> Tensor:
    rows = _divide(whole, layout, origin, is_cut=True)
    if rows.divided.spec is None or rows.storage_offset():
        raise NotRowWise("a result's rows don't lie evenly in memory")
    return rows


def _view(op: Operation, source: Any, whole: Any) -> Any:
    if isinstance(whole, list | tuple):
        return [_view(op, source, each) for each in whole]
    blank, before = _blank(whole), source.divided
    if before.spec and blank.dtype == source.dtype:
        geometry = blank.shape, blank.stride(), blank.storage_offset() - before.start
        spec = spec_of(*geometry, blank.dtype, blank.device, before.spec.grain)
        # Only a reshape is told its new sizes, so any other view must keep all the rows.
        if spec.layout and (op.name in RESHAPES or spec.layout[1:] == before.layout[1:]):
            blank.divided = replace(before, layout=spec.layout, spec=spec)
            return blank
    if before.is_cut:
        raise NotRowWise(f"`{op.name}` picks or regroups rows")
    return blank
