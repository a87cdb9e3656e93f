"""Follows the batch through a graph of ATen operations, to see whether rows ever meet.

The tracker plans each operation as it would in a run, but on shares that have no memory.
"""

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef

from abreast._native import tracker
from abreast._split.kernels import KERNELS, ROW_WISE
from abreast._split.layout import Layout, cut_spec, spec_of
from abreast._split.operation import Args, Kwargs, Operation, signature
from abreast._split.share import Origin, Share, from_rows, hold, over, unjoined
from abreast._split.sites import Entry

RESHAPES = {"view", "_unsafe_view", "expand", "squeeze"}
_OTHER_VIEWS = {"t", "transpose", "permute", "unsqueeze", "alias", "detach", "slice", "select"}
_OTHER_VIEWS |= {"split", "split_with_sizes", "unsafe_split", "unbind"}
_FACTORIES = {"new_empty", "new_zeros", "new_ones", "new_full"}


class NotRowWise(Exception):
    """The graph can't run on each worker's rows alone. The message says why."""


class _CutAgain(Exception):
    """A cut turned out to be along the wrong axis, and its site will choose another."""


@dataclass
class Course:
    """What each node becomes on one worker's rows."""

    plans: dict[fx.Node, tracker.Plan] = field(default_factory=dict)
    layouts: dict[fx.Node, Layout] = field(default_factory=dict)
    """For the nodes whose value is this worker's rows."""


def follow(traced: fx.GraphModule, given: list[Layout | None]) -> Course:
    """`given` has the layout of each input that arrives cut."""
    sites: dict[fx.Node, tracker.Site] = {}
    real_shares = len(unjoined)
    while True:
        try:
            course = _Follower(sites, given).run(traced.graph)
            _check_aliases(traced.graph)
            return course
        except _CutAgain:
            continue
        finally:
            del unjoined[real_shares:]  # Nothing must try to join those made here.


def _check_aliases(graph: fx.Graph) -> None:
    """A graph's inputs and results are handed over as values, which share no memory."""

    def memory(node: fx.Node) -> StorageWeakRef | None:
        value = node.meta.get("val")
        return StorageWeakRef(value.untyped_storage()) if isinstance(value, Tensor) else None

    taken = {memory(node) for node in graph.find_nodes(op="placeholder")}
    for node in graph.nodes:
        if isinstance(node.target, OpOverload):
            op, written = Operation(node.target), list[fx.Node]()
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
                if min(value.spec.layout.counts) == 0:
                    raise NotRowWise("the batch has fewer rows than there are workers")
                self.course.layouts[node] = value.spec.layout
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

        op, tensors = Operation(node.target), list[Tensor]()
        signature((*args, *kwargs.values()), tensors, [])
        if not any(type(tensor) is Share for tensor in tensors):
            return _blank(whole)
        if op.name in RESHAPES or op.name in _OTHER_VIEWS:
            return _view(op, args[0], whole)
        plan = op.plan(args, kwargs, uses_hints=True)
        if plan.kind == "split":
            return self._split(node, op, plan, tensors, op.named(args, kwargs))
        if any(map(_has_rows, tensors)) and op.name not in _FACTORIES:
            raise NotRowWise(f"`{op.name}` needs all rows")
        return _blank(whole)

    def _cut(self, node: fx.Node, entry: Entry, tensor: Any) -> Tensor:
        if type(tensor) is Share:
            if tensor.cell.origin:
                tensor.cell.origin.was_used = True
            return tensor
        site = self.sites.setdefault(node, tracker.Site(entry.dims(tensor.ndim), entry.is_light))
        if (dim := site.choose(tensor.shape)) is None:
            return tensor
        return hold(tensor, Layout.even(tensor.shape, dim), Origin((site, tensor.shape, dim)))

    def _split(
        self, node: fx.Node, op: Operation, plan: tracker.Plan, tensors: list[Any], named: Kwargs
    ) -> Any:
        for share in (tensors[position] for position in plan.joins):
            if origin := share.cell.origin:
                site, shape, dim = origin.site
                if site.learn(shape, dim, share.spec.nbytes, origin.was_used):
                    raise _CutAgain
        if plan.joins:
            raise NotRowWise(f"`{op.name}` needs all rows of an operand")
        # These kernels are torch's own where they neither draw nor take statistics.
        is_own = op.name.startswith("_scaled_dot_product") or named.get("training") is False
        whole = node.meta["val"]
        is_one = isinstance(whole, Tensor)
        fates = plan.fates[: 1 if is_one else len(whole)]
        spans_rows = any(fate not in ("rows", "kept") for fate, _ in fates)
        if spans_rows or (op.name in KERNELS and not (is_own or op.name in ROW_WISE)):
            raise NotRowWise(f"`{op.name}` spans the batch")
        if named.get("sparse") is True:
            raise NotRowWise(f"`{op.name}` has a sparse gradient")
        self.course.plans[node] = plan
        if op.written:
            return tensors[0]

        cut = (t for t, cut in zip(tensors, plan.cuts, strict=True) if cut and type(t) is Share)
        origin = next((share.cell.origin for share in cut if share.cell.origin), None)

        def result(index: int, whole: Tensor | None) -> Tensor | None:
            fate, dim = plan.fates[min(index, len(plan.fates) - 1)]
            if fate == "kept" or whole is None or whole.numel() == 0:
                return None
            return _rows(whole, Layout(dim, plan.output_blocks, tuple(plan.layout[2])), origin)

        return result(0, whole) if is_one else [result(*each) for each in enumerate(whole)]


def arguments(node: fx.Node, values: dict[fx.Node, Any]) -> tuple[list[Any], Kwargs]:
    """A node's arguments, in lists that are no subclass."""

    def value_of(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [value_of(each) for each in item]
        return values[item] if isinstance(item, fx.Node) else item

    return value_of(node.args), {name: value_of(item) for name, item in node.kwargs.items()}


def _has_rows(value: Any) -> bool:
    return type(value) is Share and value.cell.is_local


def _blank(whole: Any) -> Any:
    if isinstance(whole, list | tuple):
        return [_blank(each) for each in whole]
    if whole is None:
        return None
    if not isinstance(whole, Tensor) or not all(type(size) is int for size in whole.shape):
        raise NotRowWise("a size or a number in it depends on the values of a tensor")
    memory = torch.empty(1 << 48, dtype=whole.dtype, device="meta")
    return memory.as_strided(whole.shape, whole.stride(), whole.storage_offset())


def _rows(whole: Tensor, layout: Layout, origin: Origin | None) -> Share:
    blank = _blank(whole)
    spec = cut_spec(blank.shape, blank.stride(), blank.dtype, layout)
    if spec.layout != layout or blank.storage_offset():
        raise NotRowWise("a result's rows don't lie evenly in memory")
    return from_rows(blank, spec, origin)


def _view(op: Operation, share: Share, whole: Any) -> Any:
    if isinstance(whole, list | tuple):
        return [_view(op, share, each) for each in whole]
    blank, before = _blank(whole), share.spec.layout
    offset = blank.storage_offset() - share.cell.start
    spec = spec_of(tuple(blank.shape), blank.stride(), offset, blank.dtype, share.spec.grain)
    after = spec.layout if blank.dtype == share.dtype else None
    # Only a reshape is told its new sizes, so any other view must keep all the rows.
    if before and after and (op.name in RESHAPES or after[1:] == before[1:]):
        return over(share.cell, spec)
    if share.cell.is_local:
        raise NotRowWise(f"`{op.name}` picks or regroups rows")
    return blank
