"""Builds the graph that one worker runs. Its code has no rank in it, and no size that may vary."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from abreast._compat import compiler
from abreast._engine.compiled import collectives
from abreast._engine.compiled.axes import Axis, Cut, Size, sizes_of
from abreast._engine.tensor.layout import order_of
from abreast._engine.tensor.share import Origin
from abreast._engine.world import world

Proxy = Any
aten = torch.ops.aten

INDEX, COUNTS, CONSTANT, CALL = "index", "counts", "constant", "call"


class Feed(NamedTuple):
    """A tensor that the graph takes besides dynamo's.

    An axis has an `INDEX`, which lists this worker's rows, and all workers' `COUNTS`, on the host.
    """

    kind: str
    about: Any = None
    device: torch.device = torch.device("cpu")


@dataclass(eq=False)
class Value:
    """What has become of one of the whole graph's tensors."""

    like: Tensor
    """With the whole shape, and no memory."""
    proxy: Proxy
    cut: Cut | None = None
    is_cut: bool = False
    """If not, it is whole, and `cut` is a hint at how to divide the work on it."""
    origin: Origin | None = None
    term: Proxy = None
    """This worker's part, if it is a sum over the workers."""
    drawn: Callable[[Cut], Proxy] | None = None
    """Makes some rows of a whole tensor that depends on nothing but one draw."""


class Builder:
    def __init__(self, numbers: compiler.Numbers, has_gradients: bool) -> None:
        self.graph = fx.Graph()
        self.tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self.modules: dict[str, fx.GraphModule] = {}
        self.numbers = numbers
        """What dynamo's symbols stand for in the call at hand."""
        self.symbols: dict[sympy.Symbol, Proxy] = {}
        self.own_rows: dict[Axis, sympy.Symbol] = {}
        self.feeds: dict[Feed, Proxy] = {}
        self.has_gradients = has_gradients
        self.kept: dict[Hashable, Proxy] = {}
        self.copies: dict[Hashable, Proxy] = {}
        """Rows that were taken or joined since the last change in place."""
        self.inputs: list[Proxy] = []
        for symbol in numbers:
            self.symbols[symbol] = self._placeholder(symbol.name)

    def _placeholder(self, name: str) -> Proxy:
        with self.graph.inserting_before(None):
            return fx.Proxy(self.graph.placeholder(name), self.tracer)

    def input(self) -> Proxy:
        self.inputs.append(self._placeholder(f"input_{len(self.inputs)}"))
        return self.inputs[-1]

    def fed(self, feed: Feed) -> Proxy:
        if feed not in self.feeds:
            self.feeds[feed] = self._placeholder(f"{feed.kind}_{len(self.feeds)}")
        return self.feeds[feed]

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Proxy:
        return self.tracer.create_proxy("call_function", target, args, kwargs)

    def module(self, module: fx.GraphModule) -> Proxy:
        name = f"part_{len(self.modules)}"
        self.modules[name] = module
        return self.tracer.create_proxy("get_attr", name, (), {})

    def once(self, key: Hashable, make: Callable[[], Proxy]) -> Proxy:
        if key not in self.kept:
            self.kept[key] = make()
        return self.kept[key]

    def set_gradients(self, are_on: bool) -> None:
        if are_on != self.has_gradients:
            self.has_gradients = are_on
            self.call(compiler.set_grad_enabled, are_on)

    @contextmanager
    def gradients(self, are_on: bool) -> Iterator[None]:
        before = self.has_gradients
        self.set_gradients(are_on)
        yield
        self.set_gradients(before)

    def number(self, size: Size) -> Proxy:
        return self.once(size, lambda: compiler.computed(size, self.symbols))

    def concrete(self, numbers: Sequence[Any]) -> list[int]:
        return [compiler.computed(size, self.numbers) for size in sizes_of(numbers)]

    def order(self, like: Tensor) -> list[int]:
        return order_of(self.concrete(like.shape), self.concrete(like.stride()))

    def rows_here(self, axis: Axis) -> Size:
        if axis.fixed:
            return sympy.Integer(axis.fixed[world.rank])
        if axis not in self.own_rows:
            symbol = sympy.Symbol(f"rows_{len(self.own_rows)}", integer=True, positive=True)
            self.own_rows[axis], self.symbols[symbol] = symbol, self._placeholder(symbol.name)
        return self.own_rows[axis]

    def local_sizes(self, like: Tensor, cut: Cut) -> list[Size]:
        sizes = sizes_of(like.shape)
        sizes[cut.dim] = cut.blocks * self.rows_here(cut.axis) * cut.unit
        return sizes

    def local_shape(self, like: Tensor, cut: Cut) -> list[Proxy]:
        return [*map(self.number, self.local_sizes(like, cut))]

    def positions(self, cut: Cut, device: torch.device) -> Proxy:
        """Of this worker's entries in the cut dimension."""

        def steps(count: Size, step: Size) -> Proxy:
            return self.call(torch.arange, self.number(count), device=device) * self.number(step)

        def make() -> Proxy:
            index = self.fed(Feed(INDEX, cut.axis, device))
            if cut.unit != 1:
                firsts = index.unsqueeze(1) * self.number(cut.unit)
                index = (firsts + steps(cut.unit, sympy.Integer(1))).flatten()
            if cut.blocks != 1:
                index = (steps(cut.blocks, cut.axis.size * cut.unit).unsqueeze(1) + index).flatten()
            return index

        return self.once((cut[1:], device), make)

    def whole(self, value: Value, user: str) -> Proxy:
        """`user` is the operation that needs it."""
        if not value.is_cut:
            return value.proxy
        key, cut = (value, self.has_gradients), value.cut
        assert cut
        if key not in self.copies:
            order = self.order(value.like)
            self.copies[key] = in_order(
                value.proxy,
                order,
                lambda rows: self.call(
                    collectives.join,
                    *(rows, self.positions(cut, value.like.device), order.index(cut.dim)),
                    *(self.number(cut.size), self.number(cut.blocks)),
                    *(self.fed(Feed(COUNTS, cut.axis)), f"joining the batch for `{user}`"),
                ),
            )
        return self.copies[key]

    def rows(self, value: Value, cut: Cut, user: str) -> Proxy:
        if value.is_cut and value.cut == cut:
            return value.proxy
        if value.drawn:
            return value.drawn(cut)
        key = value, cut, self.has_gradients
        if key not in self.copies:
            self.copies[key] = self.take(self.whole(value, user), value.like, cut)
        return self.copies[key]

    def take(self, whole: Proxy, like: Tensor, cut: Cut) -> Proxy:
        if sizes_of(like.stride())[cut.dim] == 0:
            return whole.narrow(cut.dim, 0, self.local_shape(like, cut)[cut.dim])
        order, positions = self.order(like), self.positions(cut, like.device)
        return in_order(whole, order, lambda t: t.index_select(order.index(cut.dim), positions))

    def total(self, term: Proxy, tag: str) -> Proxy:
        return self.call(collectives.total, term, tag)

    def finish(self, outputs: Sequence[Proxy], is_kept: Callable[[fx.Node], bool]) -> None:
        self.graph.output(self.tracer.create_arg(tuple(outputs)))
        self.graph.eliminate_dead_code(is_kept)
        for feed in [feed for feed, proxy in self.feeds.items() if not proxy.node.users]:
            self.graph.erase_node(self.feeds.pop(feed).node)

    def with_inputs_in_order(self) -> fx.Graph:
        """The numbers, of which no more may be asked for, then dynamo's tensors, then the feeds."""
        for proxy in reversed([*self.symbols.values(), *self.inputs, *self.feeds.values()]):
            if (first := next(iter(self.graph.nodes))) is not proxy.node:
                first.prepend(proxy.node)
        return self.graph


def in_order(tensor: Proxy, order: list[int], change: Callable[[Proxy], Proxy]) -> Proxy:
    """Has a function that gives contiguous results give one with this order in memory."""
    if order == sorted(order):
        return change(tensor)
    return change(tensor.permute(order)).permute([order.index(dim) for dim in sorted(order)])


def wide(dtype: torch.dtype) -> torch.dtype:
    """A sum in half precision would overflow where a mean does not."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
