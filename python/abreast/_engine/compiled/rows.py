"""Compiles a program, and calls it between the crossings to and from shares."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from abreast._compat import compiler
from abreast._compat.compiler import Backend, Numbers
from abreast._compat.dispatch import is_autocasting, no_autocast
from abreast._engine import meter, peers
from abreast._engine.compiled.building import CALL, CONSTANT, COUNTS, Feed
from abreast._engine.compiled.program import Input, Output, Program
from abreast._engine.compiled.tracing import Traced, written_by
from abreast._engine.grads import crossings, stand_ins
from abreast._engine.tensor.joining import contiguous_share, joined, rows_as
from abreast._engine.tensor.layout import Layout, laid_out, strides_in_order
from abreast._engine.world import dispatcher, world
from abreast._runtime import record
from abreast._runtime.board import Activity, showing

_USER = "compiled code"


class Bound:
    """A program, for the sizes and the layouts of one kind of call."""

    def __init__(
        self, traced: Traced, program: Program, numbers: Numbers, layouts: Sequence[Layout | None]
    ) -> None:
        self.traced, self.program, self.layouts = traced, program, layouts
        self.counts = {axis: axis.counts(numbers, layouts) for axis in program.axes}
        own = {symbol: self.counts[axis][world.rank] for symbol, axis in program.own_rows.items()}
        self.numbers = [{**numbers, **own}[symbol] for symbol in program.symbols]
        with torch.inference_mode(False):
            self.feeds = [*map(self._tensor_for, program.feeds)]
        self.results = [out.cut and out.cut.layout(numbers, layouts) for out in program.outputs]
        self.has_gradients = any(node.meta.get("has gradient") for node in traced.gm.graph.nodes)
        self.around: Callable[[], AbstractContextManager[Any]] = nullcontext

    def _tensor_for(self, feed: Feed) -> Tensor | None:
        if feed.kind == CALL:
            return None
        if feed.kind == CONSTANT:
            return getattr(self.traced.gm, feed.about)
        counts = feed.about.fixed or self.counts[feed.about]
        if feed.kind == COUNTS:
            return torch.tensor(counts, device=feed.device)
        first = sum(counts[: world.rank])
        return torch.arange(first, first + counts[world.rank], device=feed.device)

    def find_compiled(self) -> bool:
        found = (each for each in self.program.compiled if each.serves(self.numbers))
        if compiled := next(found, None):
            self.run = compiled.run
        return compiled is not None

    def compile(self, backend: Backend, meta: dict[str, Any]) -> None:
        """No collective, so that a failure on one worker can be put to the vote."""
        program = self.program
        gm = fx.GraphModule(deepcopy(program.modules), deepcopy(program.graph))
        gm.meta.update(meta)
        numbers = dict(zip(program.symbols, self.numbers, strict=True))
        salt = torch.compiler.config.patch(cache_key_tag=_cache_tag(gm))  # type: ignore[attr-defined]
        with (
            showing(Activity.ALONE),
            _as_traced(),
            salt,
            torch.set_grad_enabled(torch.is_grad_enabled()),
        ):
            compiled = compiler.compile_symbolically(backend, gm, program.examples, numbers)
        program.compiled.append(compiled)
        self.run = compiled.run

    def whole(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """For a program that cuts nothing."""
        with _as_traced():
            tensors = (inputs[each.index] for each in self.program.inputs)
            return self._results(inputs, self.run(*self.numbers, *tensors, *self.feeds))

    def split(self, inputs: Sequence[Any]) -> Sequence[Any]:
        program, feeds = self.program, self.feeds
        dispatcher.mark(len(inputs))
        record.runs_split()
        if meter.current:
            meter.current.saw_split = meter.current.saw_compiled = True
        with torch.set_grad_enabled(self.has_gradients):
            local = self._crossed([inputs[each.index] for each in program.inputs])
            if program.groups:
                groups = [[local[index] for index in group] for group in program.groups]
                call, found = stand_ins.for_compiled_code(groups)
                feeds = [call if feed is None else feed for feed in feeds]
                for group, own in zip(program.groups, found, strict=True):
                    for index, tensor in zip(group, own, strict=True):
                        local[index] = tensor
        if world.call:
            world.call.diverged.update((local[n].data_ptr(), local[n]) for n in program.diverging)
        try:
            with _as_traced(), self.around():
                outputs = self.run(*self.numbers, *local, *feeds)
        except (RuntimeError, IndexError) as error:
            if not peers.is_known_to_all(error):
                peers.report_failure(error, _USER)
            raise
        with torch.enable_grad():
            outputs = [*map(_handed_over, outputs, program.outputs, self.results)]
        return self._results(inputs, outputs)

    def _crossed(self, tensors: list[Any]) -> list[Tensor]:
        """All but the weights in groups."""
        grouped = {index for group in self.program.groups for index in group}
        for index, each in enumerate(self.program.inputs):
            if each.is_narrowed:
                stand_ins.computed_in_float16(tensors[index])
            if each.cut:
                tensors[index] = self._rows(tensors[index], each)
            elif index not in grouped:
                tensors[index] = dispatcher.used(joined(tensors[index]))
        return tensors

    def _rows(self, share: Tensor, each: Input) -> Tensor:
        rows = rows_as(share, self.layouts[each.index])  # type: ignore[arg-type]
        ready = laid_out(rows, rows.shape, strides_in_order(rows.shape, each.order))
        assert ready is rows or not each.is_written
        return ready

    def _results(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        graph = self.traced.gm.graph
        values = {out.node: value for out, value in zip(self.program.outputs, outputs, strict=True)}
        if self.program.views:
            values.update(zip(self.traced.inputs, inputs, strict=True))
        for view in self.program.views:
            if written_by(view):
                values[view] = values[view.args[0]]  # type: ignore[index]
                continue
            args, kwargs = fx.map_arg((view.args, view.kwargs), values.__getitem__)
            with torch.set_grad_enabled(view.meta["has gradient"]):
                values[view] = view.target(*args, **kwargs)  # type: ignore[operator]

        def result(node: fx.Node) -> Any:
            return values[node] if node in values else inputs[self.traced.inputs.index(node)]

        return fx.map_arg(graph.find_nodes(op="output")[0].args[0], result)


def _as_traced() -> Any:
    """Autocast's conversions are in the graph already."""
    return no_autocast() if is_autocasting() else nullcontext()


@cache
def _digest_of_our_code() -> bytes:
    files = Path(__file__).with_name("collectives.py"), Path(compiler.__file__)
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def _cache_tag(gm: fx.GraphModule) -> str:
    """What decides the compiled code, and is not in the graph's."""
    recomputed = repr([node.meta.get(compiler.RECOMPUTE_TAGS[0]) for node in gm.graph.nodes])
    digest = hashlib.sha256(_digest_of_our_code() + recomputed.encode()).hexdigest()
    return f"{torch.compiler.config.cache_key_tag}abreast {digest}"


def _handed_over(tensor: Any, output: Output, layout: Layout | None) -> Any:
    if layout is None:
        return crossings.led(tensor) if isinstance(tensor, Tensor) else tensor
    order = output.order
    if order == sorted(order):
        return contiguous_share(tensor, layout)
    # The script may rely on the strides, as `view` and `randn_like` do.
    share = contiguous_share(tensor.permute(order), layout.along(order.index(layout.dim)))
    return share.permute([order.index(dim) for dim in range(len(order))])
