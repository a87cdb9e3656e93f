"""Custom Functions in a worker's graph: each becomes one whose backward is rewritten for rows too.

Unlike the rest of the graph's, such a backward gets true gradients and not terms of them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from abreast._compat.autograd import OwnFunction
from abreast._engine.compiled.axes import Axis
from abreast._engine.compiled.building import INDEX, Builder, Feed, Proxy, Value

_USER = "a Function's backward"


def tie(
    build: Builder,
    outputs: Sequence[Value],
    inputs: Sequence[Value],
    backward: Callable[[list[Value]], Sequence[Value | None]],
    is_split: bool,
) -> list[Proxy]:
    """Copies of `outputs`, whose gradients `backward` turns into those of the `inputs`."""
    known, copies, last = dict(build.kept), build.copies, next(iter(reversed(build.graph.nodes)))
    build.copies, had_gradients, build.has_gradients = {}, build.has_gradients, False
    given = [build.call(torch.empty, ()) for _ in outputs]
    seeds = [
        Value(out.like, grad, out.cut, True, out.origin)
        if out.is_cut
        else Value(out.like, build.total(grad, f"a gradient for {_USER}") if is_split else grad)
        for out, grad in zip(outputs, given, strict=True)
    ]
    pairs = zip(inputs, backward(seeds), strict=True)
    grads = [grad and _as_gradient_of(build, value, grad, is_split) for value, grad in pairs]
    build.kept, build.copies, build.has_gradients = known, copies, had_gradients
    module, saved = _moved_out(build, last, given, grads)
    tensors = ([value.proxy for value in values] for values in (outputs, inputs))
    results = build.call(apply, build.module(module), saved, *tensors)
    return [results[index] for index in range(len(outputs))]


def _as_gradient_of(build: Builder, value: Value, grad: Value, is_split: bool) -> Proxy:
    if value.is_cut and value.cut:
        return build.rows(grad, value.cut, _USER)
    if grad.term is not None:
        return grad.term
    if not is_split:
        return grad.proxy
    rank = build.fed(Feed(INDEX, Axis.of_workers(), grad.like.device))
    return torch.where(rank.view(()) == 0, build.whole(grad, _USER), 0)


def _moved_out(
    build: Builder, last: fx.Node, given: Sequence[Proxy], results: Sequence[Proxy]
) -> tuple[fx.GraphModule, list[Proxy]]:
    """Makes a graph of the nodes after `last`. It takes `given`, then the proxies returned."""
    nodes = [node for node in build.graph.nodes if node > last and node.op != "placeholder"]
    ends = [result.node for result in results if result is not None]
    needed = dict.fromkeys([*(n for node in nodes for n in node.all_input_nodes), *ends])
    inside = set(nodes)
    inputs, saved = [proxy.node for proxy in given], [n for n in needed if n not in inside]
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in (*inputs, *saved)}
    for node in nodes:
        if node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(None if result is None else copies[result.node] for result in results))
    graph.eliminate_dead_code()
    for node in reversed(nodes):
        build.graph.erase_node(node)
    return fx.GraphModule(build.modules, graph), [fx.Proxy(node, build.tracer) for node in saved]


def apply(backward: Any, saved: Any, outputs: Any, inputs: Sequence[Tensor]) -> Any:
    return _Rewritten.apply(backward, saved, outputs, *inputs)


class _Rewritten(OwnFunction):
    @staticmethod
    def forward(ctx: Any, backward: Any, saved: Any, outputs: Any, *_: Tensor) -> Any:
        ctx.run, ctx.saved = backward, saved
        return tuple(output.clone() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.run(*grads, *ctx.saved)
