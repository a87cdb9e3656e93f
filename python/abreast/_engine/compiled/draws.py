"""Random draws in a graph. Each is made at its whole shape and in its turn, as in the plain script.

So whatever a backend does with a draw, it gives the same numbers. Inductor then computes only
those that this worker's rows take. With a stream of its own, a worker draws at its rows' shape.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from abreast._engine.compiled import collectives
from abreast._engine.compiled.axes import Cut, order_after, sizes_of
from abreast._engine.compiled.building import Builder, Proxy, Value
from abreast._engine.compiled.cutting import name_of
from abreast._engine.compiled.tracing import Traced, draws
from abreast._engine.ops.operation import Operation
from abreast._values.arguments import Args, Kwargs

_FACTORIES = {"rand": torch.float32, "randn": torch.float32, "randint": torch.int64}
"""With the dtype in which Inductor draws for each."""
_PASSED_THROUGH = {"view", "_unsafe_view", "expand", "clone", "_to_copy", "detach"}


@dataclass
class Draws:
    build: Builder
    are_inductors: bool
    have_own_stream: bool
    on_rows: dict[fx.Node, Hashable] = field(default_factory=dict)
    """The nodes that draw from a worker's own stream, each with the draw that it stands for."""

    def _own(self, draw: object, result: Proxy) -> Proxy:
        self.on_rows[result.node] = draw
        return result

    def can_be_kept_apart(self) -> bool:
        """Whether nothing whole is drawn, and nothing twice."""
        found = [self.on_rows.get(node) for node in self.build.graph.nodes if draws(node)]
        return None not in found and len(set(found)) == len(found)

    def from_nothing(self, op: Operation, args: Args, kwargs: Kwargs, like: Tensor) -> Value:
        build, drawn_as = self.build, kwargs
        is_native = self.are_inductors and op.name in _FACTORIES and not kwargs.get("generator")
        if is_native and like.dtype != _FACTORIES[op.name]:
            drawn_as = kwargs | {"dtype": _FACTORIES[op.name]}
        whole = build.call(op.func, *args, **drawn_as)
        value = Value(like, whole if drawn_as is kwargs else whole.to(like.dtype))

        def rows(cut: Cut) -> Proxy:
            if self.have_own_stream:
                local = list(args)
                local[op.names.index("size")] = build.local_shape(like, cut)
                return self._own(value, build.call(op.func, *local, **kwargs))
            positions = build.positions(cut, like.device)
            return build.call(collectives.drawn_rows, whole, cut.dim, positions).to(like.dtype)

        if "size" in op.names[: len(args)] and (is_native or self.have_own_stream):
            value.drawn = lambda cut: build.once((value, cut), lambda: rows(cut))
        return value

    def follow(self, op: Operation, source: Value, args: Args, kwargs: Kwargs) -> Any:
        """The `drawn` of a result, such as a mask, whose only tensor is `source`."""
        drawn, order = source.drawn, order_after(op.name, op.named(args, kwargs), source.like.ndim)
        if not drawn or not (order or op.is_pointwise or op.name in ("clone", "_to_copy")):
            return None

        def rows(cut: Cut) -> Proxy:
            before = drawn(cut.along(order[cut.dim]) if order else cut)
            given = (before if arg is source.proxy else arg for arg in args)
            return self.build.call(op.func, *given, **kwargs)

        return rows

    def on_rows_of(
        self, op: Operation, like: Tensor, cut: Cut, args: Args, kwargs: Kwargs, result: Any
    ) -> Proxy:
        """For a draw whose first argument is the rows of a tensor `like` this."""
        build, (rows, *more) = self.build, args
        if self.have_own_stream:
            return self._own(object(), build.call(op.func, *args, **kwargs))
        size, stride = ([*map(build.number, sizes_of(n))] for n in (like.shape, like.stride()))
        blank = build.call(torch.empty_strided, size, stride, dtype=like.dtype, device=like.device)
        whole = build.call(op.func, blank, *more, **kwargs)
        if op.name == "native_dropout":
            kept, p = build.take(whole[1], result[1], cut), more[0]
            return rows * kept * (1 / (1 - p) if p < 1 else 0), kept
        taken = build.take(whole, result, cut)
        return rows.copy_(taken) if op.written else taken


def device_of_all(traced: Traced) -> torch.device | None:
    """None unless it draws, and from one device's generator."""
    results = (node.meta["val"] for node in traced.gm.graph.nodes if draws(node))
    devices = {(r if isinstance(r, Tensor) else r[0]).device for r in results}
    return devices.pop() if len(devices) == 1 else None


def fused_dropout(traced: Traced, are_inductors: bool) -> torch.device | None:
    """The device on which a fused attention kernel draws: one of the script's, or one that Inductor
    makes of a softmax, its dropout and two products."""
    for node in traced.gm.graph.nodes:
        name = name_of(node).partition(".")[0]
        if name.startswith("_scaled_dot_product") and draws(node):
            return node.args[0].meta["val"].device
        is_softmax = are_inductors and name in ("_softmax", "_safe_softmax")
        if is_softmax and not node.meta["val"].is_cpu and _is_attention_with_dropout(node):
            return node.meta["val"].device
    return None


def _is_attention_with_dropout(softmax: fx.Node) -> bool:
    nodes, has_mask = [softmax], False
    for node in nodes:
        name = name_of(node).partition(".")[0]
        if name == "bmm":
            return has_mask
        if node is softmax or name in _PASSED_THROUGH or name == "mul":
            masks = (n.all_input_nodes for n in node.all_input_nodes if name_of(n) == "gt.Scalar")
            has_mask |= any(draws(source) for sources in masks for source in sources)
            nodes += node.users
    return False
