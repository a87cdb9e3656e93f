"""Rewrites a graph of ATen operations on whole tensors into one on this worker's rows.

The tracker plans each operation as it would in a run. One that it denies runs whole, on operands
that the graph joins. What is learnt too late, such as a better axis, starts the rewriting again.
"""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from abreast._compat import compiler
from abreast._compat.dispatch import HigherOrderOperator, OpOverload
from abreast._compat.tensors import unsafe_index
from abreast._engine.compiled import axes, collectives, functions, kernels
from abreast._engine.compiled.axes import Axis, Cut, Size, size_of, sizes_of
from abreast._engine.compiled.building import CONSTANT, Builder, Feed, Proxy, Value, wide
from abreast._engine.compiled.draws import Draws
from abreast._engine.compiled.tracing import TIED, Traced, draws, memory_of, written_by
from abreast._engine.module.sites import Entry
from abreast._engine.ops.operation import FACTORIES, Operation, fate_of, operation
from abreast._engine.tensor.layout import Layout, ghost, is_gapless
from abreast._engine.tensor.share import Origin
from abreast._engine.world import world
from abreast._native import tracker
from abreast._values.arguments import Args, Kwargs

_MEASURES = {"sym_size", "sym_stride", "sym_numel", "sym_storage_offset"}
_PLANNED_AS = {unsafe_index: torch.ops.aten.index.Tensor}


class Again(Exception):
    """A lesson has been learnt that changes what was rewritten so far."""


@dataclass
class Lessons:
    sites: dict[fx.Node, tracker.Site] = field(default_factory=dict)
    stay_whole: set[StorageWeakRef] = field(default_factory=set)
    """The memory that is changed in place in a way that rows can't follow."""


@dataclass
class Rewriter:
    traced: Traced
    build: Builder
    draws: Draws
    lessons: Lessons
    layouts: Sequence[Layout | None]
    """Of the inputs that arrive cut."""
    may_cut: bool
    values: dict[fx.Node, Any] = field(default_factory=dict)
    axes: set[Axis] = field(default_factory=set)
    too_few: set[Size] = field(default_factory=set)
    """The sizes that were not cut, as they have fewer rows than there are workers."""
    of_a_backward: list[fx.Node] = field(default_factory=list)

    def take_input(self, index: int, node: fx.Node) -> None:
        like, layout = node.meta["val"], self.layouts[index]
        if not isinstance(like, Tensor):
            self.values[node] = self.build.number(size_of(like))
            return
        value = self.values[node] = Value(like, self.build.input())
        blank, memory = self._ghost(value), memory_of(like)
        is_copied = memory in self.traced.last_writes and not is_gapless(blank)
        if layout and min(layout.counts) and not (is_copied or memory in self.lessons.stay_whole):
            value.cut = Cut.of(layout, size_of(like.size(layout.dim)), self.build.numbers, index)
            value.is_cut = True
            self.axes.add(value.cut.axis)

    def take(self, node: fx.Node) -> None:
        if node.meta["of a backward"]:
            self.of_a_backward.append(node)
            return
        last = next(iter(reversed(self.build.graph.nodes)))
        if node.target is not operator.getitem and node.op == "call_function":
            self.build.set_gradients(node.meta["has gradient"] or node.target is TIED)
        self.values[node] = self._value(node)
        tags = {key: node.meta[key] for key in compiler.RECOMPUTE_TAGS if key in node.meta}
        while tags and (last := last.next).op != "root":
            if last.op == "call_function" and last.target not in collectives.MEETINGS:
                last.meta.update(tags)

    def _value(self, node: fx.Node) -> Any:
        like: Any = node.meta.get("val")
        target = node.target
        if node.op == "get_attr":
            found = operator.attrgetter(str(target))(self.traced.gm)
            is_tensor = isinstance(found, Tensor)
            return Value(like, self.build.fed(Feed(CONSTANT, target))) if is_tensor else found
        if target is TIED:
            return self._function(node)
        args, kwargs = _mapped((node.args, node.kwargs), fx.Node, self.values.__getitem__)
        if target is operator.getitem:
            return args[0][args[1]]
        if isinstance(target, HigherOrderOperator):
            found = kernels.flex_attention(self.build, target, args)
            return self._of_kernel(node, found, args) if found else self._whole(node, args, kwargs)
        if not isinstance(target, OpOverload):
            return self.build.call(target, *args, **kwargs)
        op = operation(target)
        if op.name in _MEASURES:
            return self.build.number(size_of(like))
        if entry := node.meta.get("entry"):
            return self._at_a_layer(node, entry, args[0])
        if not any(value.cut for value in _among((args, kwargs))):
            return self._whole(node, args, kwargs)
        if op.is_view or op.changes_geometry:
            return self._view(node, op, args, kwargs)
        kernel = kernels.KERNELS.get(op.name)
        if found := kernel and kernel(self.build, target, op.named(args, kwargs)):
            return self._of_kernel(node, found, args)
        return self._on_rows(node, op, args, kwargs) or self._whole(node, args, kwargs)

    def _fresh_cut(self, like: Tensor, dim: int) -> Cut | None:
        layout, size = Layout.even(self.build.concrete(like.shape), dim), size_of(like.size(dim))
        if not min(layout.counts):
            self.too_few.add(size)
            return None
        cut = Cut.of(layout, size, self.build.numbers)
        self.axes.add(cut.axis)
        return cut

    def _at_a_layer(self, node: fx.Node, entry: Entry, value: Value) -> Value:
        if value.cut:
            if value.origin:
                value.origin.was_used = True
            return value
        shape = self.build.concrete(value.like.shape)
        site = tracker.Site(entry.dims(len(shape)), entry.is_light)
        site = self.lessons.sites.setdefault(node, site)
        dim = site.choose(shape) if self.may_cut and all(shape) else None
        cut = None if dim is None else self._fresh_cut(value.like, dim)
        return replace(value, cut=cut, origin=Origin((site, shape, dim))) if cut else value

    def _undo(self, values: Iterable[Value]) -> None:
        """Tells the layers that cut these that it was in vain."""
        for value in values:
            if value.origin:
                site, shape, dim = value.origin.site
                nbytes = self._ghost(value).nbytes
                if site.learn(shape, dim, nbytes, value.origin.was_used):
                    raise Again

    def _keep_whole(self, value: Value) -> None:
        self.lessons.stay_whole.add(memory_of(value.like))
        raise Again

    def _ghost(self, value: Value) -> Tensor:
        size, stride = (self.build.concrete(n) for n in (value.like.shape, value.like.stride()))
        return ghost(size, stride, 0, value.like.dtype)

    def _whole(self, node: Any, args: Args, kwargs: Kwargs) -> Any:
        build, like, values = self.build, node.meta.get("val"), _among((args, kwargs))
        op = operation(node.target) if isinstance(node.target, OpOverload) else None
        name = op.name if op else node.target.name()
        for written in written_by(node):
            if self.values[written].is_cut:
                self._keep_whole(self.values[written])
        if name in FACTORIES:
            args, kwargs = _mapped((args, kwargs), Value, lambda value: value.proxy)
        else:
            self._undo(value for value in values if value.is_cut)
            args, kwargs = _mapped((args, kwargs), Value, lambda value: build.whole(value, name))
        args = _mapped(args, fx.GraphModule, build.module)
        is_constant = isinstance(like, Tensor) and not self.traced.is_written_after(node, like)
        if op and draws(node) and not values and is_constant:
            return self.draws.from_nothing(op, args, kwargs, like)
        result = self._results(node, build.call(node.target, *args, **kwargs), lambda _: None)
        if op and op.written:
            build.copies.clear()
        elif op and is_constant and len(values) == 1:
            result.drawn = self.draws.follow(op, values[0], args, kwargs)
            if op.is_view and values[0].term is not None:
                result.term = build.call(node.target, values[0].term, *args[1:], **kwargs)
        return result

    def _results(self, node: fx.Node, found: Proxy, cut_of: Any, origin: Any = None) -> Any:
        like = node.meta.get("val")
        if not isinstance(like, list | tuple):
            return self._result(like, found, cut_of(0), origin)
        return [self._result(each, found[n], cut_of(n), origin) for n, each in enumerate(like)]

    def _result(self, like: Any, proxy: Proxy, cut: Cut | None, origin: Origin | None) -> Any:
        if not isinstance(like, Tensor):
            return None if like is None else proxy
        if cut is None or cut.dim >= like.ndim or size_of(like.size(cut.dim)) == 0:
            return Value(like, proxy)
        value = Value(like, proxy, cut, True, origin)
        if memory_of(like) in self.lessons.stay_whole:
            whole = self.build.whole(value, "a change in place")
            return Value(like, whole.clone(), cut, False, origin)
        return value

    def _of_kernel(self, node: fx.Node, found: Sequence[Any], args: Args) -> Any:
        proxies, cuts = zip(*found, strict=True)
        origin = next((value.origin for value in _among(args) if value.origin), None)
        is_one = isinstance(node.meta["val"], Tensor)
        self.build.copies.clear()  # Running statistics may have changed.
        return self._results(node, proxies[0] if is_one else proxies, cuts.__getitem__, origin)

    def _view(self, node: Any, op: Operation, args: Args, kwargs: Kwargs) -> Any:
        build, source, like = self.build, args[0], node.meta["val"]
        given, views = (
            op.named(node.args, node.kwargs),
            [like] if isinstance(like, Tensor) else like,
        )
        cuts = [axes.through_view(op.name, given, source.cut, source.like, v) for v in views]
        is_written = self.traced.is_written_after(node, source.like)
        if not (source.is_cut and all(cuts)):
            if source.is_cut and is_written:
                self._keep_whole(source)
            result = self._whole(node, args, kwargs)
            for value, cut in zip(_among([result]), cuts, strict=True):
                value.cut, value.origin = cut, source.origin if cut else None
            return result

        def made(index: int, view: Tensor, cut: Cut) -> Proxy:
            if op.name in axes.RESHAPES and view.dtype == source.like.dtype:
                # Rows may lie otherwise in memory than the whole did, which only a write can tell.
                reshape = source.proxy.view if is_written else source.proxy.reshape
                return reshape(build.local_shape(view, cut))
            if op.name == "expand":
                return source.proxy.expand(build.local_shape(view, cut))
            if op.name in axes.PIECES and given["dim"] % view.ndim == cut.dim:
                block = build.rows_here(cut.axis) * cut.unit
                start = axes.first_block(source.cut, source.like, view) * block
                return source.proxy.narrow(cut.dim, *map(build.number, (start, cut.blocks * block)))
            if order := axes.order_after(op.name, given, view.ndim):
                return source.proxy.permute(order)
            found = build.once(node, lambda: build.call(op.func, source.proxy, *args[1:], **kwargs))
            return found if view is like else found[index]

        results = [
            Value(view, made(index, view, cut), cut, True, source.origin)  # type: ignore[arg-type]
            for index, (view, cut) in enumerate(zip(views, cuts, strict=True))
        ]
        return results[0] if isinstance(like, Tensor) else results

    def _plan(self, node: Any, values: list[Value]) -> tuple[tracker.Plan, Cut] | None:
        """The tracker's plan for the sizes at hand, and the rows that it is for in any size."""
        numbers, layouts = self.build.numbers, dict[int, Layout | None]()

        def concrete(source: fx.Node) -> Any:
            value, number = self.values[source], source.meta.get("val")
            if not isinstance(value, Value):
                is_symbolic = isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
                return compiler.computed(number.node.expr, numbers) if is_symbolic else number  # type: ignore[union-attr]
            blank = self._ghost(value)
            layouts[id(blank)] = value.cut and value.cut.layout(numbers, self.layouts)
            return blank

        args, kwargs = _mapped((node.args, node.kwargs), fx.Node, concrete)
        op = operation(_PLANNED_AS.get(node.target, node.target))
        plan = op.plan(args, kwargs, lambda blank: layouts[id(blank)])
        if plan.reason:
            return None
        wanted = [(v, Layout.of(cut)) for v, cut in zip(values, plan.cuts, strict=True) if cut]
        found = (v.cut for v, cut in wanted if v.cut and v.cut.layout(numbers, self.layouts) == cut)
        if not (cut := next(found, None) or self._fresh_cut(wanted[0][0].like, wanted[0][1].dim)):
            return None
        sizes = [value.like.size(layout.dim) for value, layout in wanted]
        return (plan, cut) if all(size == cut.size for size in sizes_of(sizes)) else None

    def _on_rows(self, node: Any, op: Operation, args: Args, kwargs: Kwargs) -> Any:
        build, like, values = self.build, node.meta["val"], _among((args, kwargs))
        if not (op.is_aten and (planned := self._plan(node, values))):
            return None
        plan, cut = planned
        cuts = [wanted and cut.along(wanted[0]) for wanted in plan.cuts]
        likes = like if isinstance(like, list | tuple) else [like]
        fates = [fate_of(plan, index) for index in range(len(likes))]
        outputs = [
            cut.along(dim).spanning(size_of(out.size(dim)))
            if fate == "rows" and isinstance(out, Tensor) and dim < out.ndim
            else None
            for out, (fate, dim) in zip(likes, fates, strict=True)
        ]
        is_extreme, is_first = fates[0][0] in ("max", "min"), fates[0][0] == "rows"
        if (
            any(fate == "of the batch" for fate, _ in fates)
            or (is_first and not outputs[0])
            or (plan.size_arg and not is_first)
            or (is_extreme and node.meta["has gradient"] and likes[0].is_floating_point())
            or (op.written and not ("out" not in op.written and values[0].is_cut))
        ):
            return None
        self._undo(v for v, wanted in zip(values, cuts, strict=True) if v.cut and v.cut != wanted)
        if op.written and values[0].cut != cuts[0]:
            return None

        each = iter(cuts)

        def local(value: Value) -> Proxy:
            wanted = next(each)
            return build.rows(value, wanted, op.name) if wanted else build.whole(value, op.name)

        args, kwargs = _mapped((list(args), kwargs), Value, local)
        if plan.size_arg:
            (name, index), size = plan.size_arg, build.local_shape(likes[0], outputs[0])  # type: ignore[arg-type]
            args[op.names.index(name)] = size[0] if index is None else size
        if draws(node):
            found = self.draws.on_rows_of(op, values[0].like, cuts[0], args, kwargs, like)  # type: ignore[arg-type]
        else:
            found = build.call(op.func, *args, **kwargs)
        if op.written:
            build.copies.clear()
            return replace(values[0], like=like, proxy=found)
        origin = next((v.origin for v, c in zip(values, cuts, strict=True) if c and v.origin), None)
        results = self._results(node, found, outputs.__getitem__, origin)
        for value, (fate, _) in zip(results if likes is like else [results], fates, strict=True):
            if isinstance(value, Value) and fate not in ("rows", "kept"):
                self._fold(value, fate, cut.axis, f"the {fate} of `{op.name}` over the batch")
        return results

    def _fold(self, value: Value, fate: str, axis: Axis, tag: str) -> None:
        build, dtype = self.build, value.like.dtype
        if fate in ("max", "min"):
            everyones = build.call(collectives.stacked, value.proxy, len(world.speeds), tag)
            value.proxy = getattr(everyones, f"a{fate}")(0)
            return
        term = value.proxy.to(wide(dtype))
        if fate == "mean":
            term = term * build.number(build.rows_here(axis)) / build.number(axis.size)
        value.proxy = build.total(term, tag).to(dtype)
        if not self.traced.last_writes.get(memory_of(value.like)):
            value.term = term.to(dtype)

    def _function(self, node: Any) -> list[Value]:
        outputs, seeds, grads, inputs = node.args
        nodes, self.of_a_backward = self.of_a_backward, []

        def backward(given: list[Value]) -> list[Value | None]:
            self.values.update(zip(seeds, given, strict=True))
            for each in nodes:
                if each not in seeds:
                    self.values[each] = self._value(each)
            return [grad and self.values[grad] for grad in grads]

        outputs, inputs = ([self.values[n] for n in each] for each in (outputs, inputs))
        found = functions.tie(self.build, outputs, inputs, backward, self.may_cut)
        cuts = [output.cut if output.is_cut else None for output in outputs]
        return self._results(node, found, cuts.__getitem__, outputs[0].origin)


def _mapped(value: Any, kind: type, change: Any) -> Any:
    """In containers that are no subclass."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list | tuple):
        items = [_mapped(item, kind, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {name: _mapped(item, kind, change) for name, item in value.items()}
    return value


def _among(arguments: Any) -> list[Value]:
    values: list[Value] = []
    _mapped(arguments, Value, values.append)
    return values
