"""A graph as one worker runs it, and all that must be known to call it."""

import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from abreast._compat import compiler
from abreast._compat.compiler import Example, Numbers
from abreast._compat.dispatch import OpOverload
from abreast._engine.compiled import collectives
from abreast._engine.compiled.axes import ONE, Axis, Cut, Size, sizes_of
from abreast._engine.compiled.building import CALL, CONSTANT, COUNTS, Builder, Feed, Value
from abreast._engine.compiled.draws import Draws
from abreast._engine.compiled.rewriting import Again, Lessons, Rewriter
from abreast._engine.compiled.tracing import Traced, draws, memory_of, written_by
from abreast._engine.grads import buckets, deferred
from abreast._engine.ops.operation import operation
from abreast._engine.tensor.layout import Layout
from abreast._engine.world import world


class Unfit(Exception):
    """The graph can't be rewritten for rows. The message says why."""


@dataclass
class Input:
    index: int
    """Among dynamo's."""
    cut: Cut | None
    order: list[int]
    is_written: bool
    is_narrowed: bool
    """Whether its gradient is computed in float16."""


@dataclass
class Output:
    node: fx.Node
    cut: Cut | None
    order: list[int]


@dataclass
class Program:
    """It takes the numbers of `symbols`, the `inputs` and the `feeds`, and gives the `outputs`."""

    graph: fx.Graph
    modules: dict[str, fx.GraphModule]
    symbols: list[sympy.Symbol]
    own_rows: dict[sympy.Symbol, Axis]
    inputs: list[Input]
    feeds: list[Feed]
    examples: list[Example]
    outputs: list[Output]
    views: list[fx.Node]
    """The nodes of the whole graph that make its results out of its inputs and these outputs."""
    groups: list[list[int]]
    """The weights whose gradients leave before the backward's end."""
    diverging: list[int]
    """The running statistics of local batch norm. These two count among `inputs`."""
    axes: set[Axis]
    too_few: set[Size]
    given: list[int]
    """The inputs that arrived cut, whether or not they are taken so."""
    compiled: list[compiler.Compiled] = field(default_factory=list)

    @property
    def joins(self) -> list[str]:
        """The operations that get all rows."""
        nodes = self.graph.find_nodes(op="call_function", target=collectives.join)
        return list(dict.fromkeys(node.args[-1].rpartition(" for ")[2] for node in nodes))

    def fits(self, numbers: Numbers, layouts: Sequence[Layout | None]) -> bool:
        return (
            self.given == [index for index, layout in enumerate(layouts) if layout]
            and all(
                i.cut.layout(numbers, layouts) == layouts[i.index] for i in self.inputs if i.cut
            )
            and all(min(axis.counts(numbers, layouts)) for axis in self.axes)
            and not any(min(world.divide(compiler.computed(n, numbers))) for n in self.too_few)
        )


@dataclass(frozen=True)
class Manner:
    is_split: bool
    draws_as_inductor: bool
    has_own_stream: bool = False


def write(
    traced: Traced,
    manner: Manner,
    inputs: Sequence[Any],
    numbers: Numbers,
    layouts: Sequence[Layout | None],
) -> Program:
    lessons = Lessons()
    while True:
        build = Builder(numbers, torch.is_grad_enabled())
        drawing = Draws(build, manner.draws_as_inductor, manner.has_own_stream)
        rewriter = Rewriter(traced, build, drawing, lessons, layouts, manner.is_split)
        groups = _groups(traced, inputs) if manner.is_split else []
        try:
            _rewrite(rewriter, groups)
        except Again:
            continue
        return _finish(rewriter, groups)


def _rewrite(rewriter: Rewriter, groups: list[list[fx.Node]]) -> None:
    build, values = rewriter.build, rewriter.values
    for index, node in enumerate(rewriter.traced.inputs):
        rewriter.take_input(index, node)
    waiting = {weight: number for number, group in enumerate(groups) for weight in group}
    for node in rewriter.traced.gm.graph.nodes:
        for number in dict.fromkeys(waiting[n] for n in node.all_input_nodes if n in waiting):
            build.set_gradients(True)
            weights = [values[weight].proxy for weight in groups[number]]
            found = build.call(collectives.early, weights, build.fed(Feed(CALL)), number)
            for index, weight in enumerate(groups[number]):
                values[weight] = Value(values[weight].like, found[index])
                del waiting[weight]
        if node.op not in ("placeholder", "output"):
            rewriter.take(node)
    build.set_gradients(rewriter.traced.leaves_gradients_on)


def _groups(traced: Traced, inputs: Sequence[Any]) -> list[list[fx.Node]]:
    """Buckets of weights, filled in the order of backward. What is left over leaves at its end."""
    weights = {
        node: weight
        for node, weight, is_weight in zip(traced.inputs, inputs, traced.are_weights, strict=True)
        if is_weight and weight.requires_grad and weight not in deferred.backwards_per_sum
        if memory_of(node.meta["val"]) not in traced.last_writes
        if any(user.meta.get("has gradient") or _is_tied(user) for user in node.users)
    }
    groups: list[list[fx.Node]] = []
    filling: dict[object, list[fx.Node]] = {}
    for node in sorted(weights, key=lambda node: min(node.users), reverse=True):
        weight = weights[node]
        (group := filling.setdefault((weight.dtype, weight.device), [])).append(node)
        if sum(weights[n].nbytes for n in group) >= buckets.BUCKET_BYTES[weight.is_cpu]:
            groups.append(filling.pop((weight.dtype, weight.device)))
    return groups if filling else groups[:-1]


def _is_tied(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == "abreast"


def _viewed(node: Any) -> fx.Node | None:
    """The node whose memory this one has."""
    if node.target is operator.getitem:
        return node.args[0] if _viewed(node.args[0]) else None
    if not isinstance(node.target, OpOverload):
        return None
    op = operation(node.target)
    return node.args[0] if op.is_view or op.changes_geometry or _is_in_place(node) else None


def _is_in_place(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor) and node.args[0] in written_by(node)


def _leaving(traced: Traced) -> tuple[list[fx.Node], list[fx.Node]]:
    """The nodes that the worker's graph returns, and the views that are made of them afterwards.

    Results that share memory with an input or with each other must also do so as shares.
    """
    results: list[fx.Node] = []
    fx.map_arg(traced.gm.graph.find_nodes(op="output")[0].args, results.append)
    tensors = [n for n in {*results, *traced.inputs} if isinstance(n.meta["val"], Tensor)]
    uses = Counter(memory_of(node.meta["val"]) for node in tensors)
    views = [n for n in tensors if uses[memory_of(n.meta["val"])] > 1 and _viewed(n)]
    for view in views:
        if (source := _viewed(view)) and source not in views and _viewed(source):
            views.append(source)
    needed = (n for v in views for n in ([v.args[0]] if _is_in_place(v) else v.all_input_nodes))
    returned: set[Any] = {*results, *needed} - {*views, *traced.inputs}
    return sorted(returned), sorted(views)


def _finish(rewriter: Rewriter, groups: list[list[fx.Node]]) -> Program:
    build, traced, values = rewriter.build, rewriter.traced, rewriter.values
    returned, views = _leaving(traced)
    outputs = [
        Output(node, value.cut, build.order(value.like))
        if isinstance(value := values[node], Value) and value.is_cut
        else Output(node, None, [])
        for node in returned
    ]
    has_own_stream = rewriter.draws.have_own_stream
    build.finish(
        [value.proxy if isinstance(value := values[n], Value) else value for n in returned],
        lambda node: _has_effect(node) or (draws(node) and not has_own_stream),
    )
    if has_own_stream and not rewriter.draws.can_be_kept_apart():
        raise Unfit("it also draws numbers that all workers must share")

    inputs, examples = [], []
    for index, node in enumerate(traced.inputs):
        if isinstance(value := values[node], Value):
            like, write = value.like, traced.last_writes.get(memory_of(value.like))
            needs_grad = traced.require_grad[index]
            is_changed = write and needs_grad and write.meta["has gradient"]
            if is_changed and rewriter.may_cut and not value.is_cut:
                raise Unfit("it changes an input that is whole, and has a gradient")
            is_narrowed = any(n.kwargs.get("dtype") is torch.float16 for n in node.users)
            order, cut = build.order(like), value.cut if value.is_cut else None
            inputs.append(Input(index, cut, order, write is not None, is_narrowed))
            size = build.local_sizes(like, cut) if cut else sizes_of(like.shape)
            stride = _strides_in_order(size, order) if cut else sizes_of(like.stride())
            kind = like.dtype, like.device, needs_grad, traced.are_static[index], write is None
            examples.append(Example(size, stride, *kind))
    examples += [_example_of(feed, build, traced) for feed in build.feeds]

    place = {node: n for n, node in enumerate(traced.inputs[each.index] for each in inputs)}
    local = {proxy.node: n for n, proxy in enumerate(build.inputs)}
    diverging = [n for node in build.graph.nodes for n in node.meta.pop("diverges", ())]
    if not all(node in local for node in diverging):
        raise Unfit("local batch norm has running statistics that are no buffers")
    return Program(
        build.with_inputs_in_order(),
        build.modules,
        list(build.symbols),
        {symbol: axis for axis, symbol in build.own_rows.items()},
        inputs,
        list(build.feeds),
        examples,
        outputs,
        views,
        [[place[weight] for weight in group] for group in groups],
        [local[node] for node in diverging],
        rewriter.axes,
        rewriter.too_few,
        [index for index, layout in enumerate(rewriter.layouts) if layout],
    )


def _has_effect(node: fx.Node) -> bool:
    if node.op == "call_method":
        return str(node.target).endswith("_")
    if node.target in collectives.MEETINGS or (draws(node) and not written_by(node)):
        return False
    return node.is_impure() or bool(node.meta.get("diverges"))


def _strides_in_order(size: Sequence[Size], order: Sequence[int]) -> list[Size]:
    strides, step = [ONE] * len(size), ONE
    for dim in reversed(order):
        strides[dim], step = step, step * size[dim]
    return strides


def _example_of(feed: Feed, build: Builder, traced: Traced) -> Example:
    if feed.kind == CONSTANT:
        tensor = getattr(traced.gm, feed.about)
        size, stride = sizes_of(tensor.shape), sizes_of(tensor.stride())
        return Example(size, stride, tensor.dtype, tensor.device)
    lengths = {CALL: ONE, COUNTS: sympy.Integer(len(world.speeds))}
    length = lengths.get(feed.kind) or build.rows_here(feed.about)
    return Example([length], [ONE], torch.int64, feed.device)
