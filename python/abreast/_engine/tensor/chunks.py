"""`max_rows`: runs a share that doesn't fit in chunks, by recomputing.

A worker's share is cut further, as if among more workers. The script runs once, on the first chunk,
and each call leaves a `Node` that can make it again. When a value needs the other chunks, as a loss
or a result does, the nodes that lead to it are run for one chunk after another; and once more, with
a graph, in backward. So at most two chunks' activations exist at a time, and no Python code of the
script's runs twice.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast._compat.autograd import OwnFunction, keeps_graph
from abreast._compat.dispatch import is_autocasting, no_autocast
from abreast._compat.tensors import version
from abreast._engine.grads.crossings import WithValue, used
from abreast._engine.tensor.layout import Layout, Spec, view_on
from abreast._engine.tensor.share import Origin, Share, from_rows, hold, is_cut
from abreast._engine.world import dispatcher, world
from abreast._errors import AbreastError
from abreast._native.steady import Cell
from abreast._values.arguments import substitute, tensors_among

# A whole operand up to this size is copied, so that the script may change it afterwards.
_COPIED_BYTES = 64 << 10
_PLACEHOLDER = torch.empty(0, device="meta")
_serials = count()


@dataclass(eq=False)
class History:
    """What a cell holds from one write to the next."""

    number: int
    spec: Spec
    node: "Node | None"
    merged: Tensor | None = None
    """The rows of all this worker's chunks, once they have been computed."""
    serial: int = field(default_factory=lambda: next(_serials))
    was_passed: bool = False
    """Whether a gradient may pass through these rows without reaching `merged`."""
    is_spoilt: bool = False
    """Whether computing them has raised."""


class _Rows(NamedTuple):
    """An operand that each chunk has its own part of."""

    history: History
    spec: Spec
    is_base: bool
    is_detached: bool


class _Whole(NamedTuple):
    value: Tensor
    version: int | None
    link: Tensor | None
    """Takes this worker's term of the gradient."""
    hint: Layout | None

    @classmethod
    def of(cls, tensor: Tensor, hint: Layout | None, is_spare: bool) -> "_Whole":
        link = used(tensor, is_spare) if tensor.requires_grad and torch.is_grad_enabled() else None
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        span, value = 1 + sum((n - 1) * step for n, step in steps), tensor.detach()
        if tensor.numel() and (span * tensor.itemsize <= _COPIED_BYTES or tensor.is_inference()):
            # With its strides, on which those of the results depend.
            memory = value.as_strided((span,), (1,)).clone()
            return cls(memory.as_strided(tensor.shape, tensor.stride()), None, link, hint)
        return cls(value, version(tensor) if tensor.numel() else None, link, hint)

    def check(self) -> None:
        if self.version is not None and version(self.value) != self.version:
            raise AbreastError(
                f"`max_rows` must compute with a tensor of shape {list(self.value.shape)} again, "
                "but it has been changed in place since\n"
                "hint: change a copy of it, or change it after `backward()`"
            )


class Node:
    """One call, as it was made on the first chunk."""

    def __init__(
        self,
        layout: Layout,
        func: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        generator: torch.Generator | None,
    ) -> None:
        tensors = tensors_among(args, kwargs)
        self.layout, self.func = layout, func
        self.operands = [self._operand(tensor) for tensor in tensors]
        self.arguments = substitute(args, kwargs, [_PLACEHOLDER] * len(tensors))
        self.serial = next(_serials)
        self.has_gradients = torch.is_grad_enabled()
        device = tensors[0].device.type
        is_cast = is_autocasting() and torch.is_autocast_enabled(device)
        self.autocast = (device, torch.get_autocast_dtype(device)) if is_cast else None
        self.generator = generator and (generator, generator.get_state())
        self.outputs: list[int | None] = []
        """For each result that is a new cell, its number."""

    def _operand(self, tensor: Any) -> _Rows | _Whole:
        if is_cut(tensor):
            is_base = tensor._rows is tensor._cell.rows
            is_detached = not is_base and tensor._rows.grad_fn is None
            return _Rows(tensor._cell.history, tensor._spec, is_base, is_detached)
        if isinstance(tensor, Share):
            hint = tensor._spec.layout if world.is_inside else None
            return _Whole.of(tensor._plain, hint, self.layout.is_spare)  # type: ignore[arg-type]
        return _Whole.of(tensor, None, self.layout.is_spare)

    def note(self, results: Sequence[Any], written: Sequence[Share]) -> None:
        """Becomes the history of the cells that the call has made or written."""
        for result in results:
            is_new = is_cut(result) and result._cell.history is None
            self.outputs.append(result._cell.number if is_new else None)
        made = [r for r, number in zip(results, self.outputs, strict=True) if number is not None]
        for cell in (share._cell for share in (*made, *written)):
            cell.history = History(cell.number, cell.spec, self)

    def run(self, cells: dict[int, Tensor], given: dict[int, Tensor]) -> Sequence[Any]:
        """`cells` has this chunk's rows of each cell, and `given` what stands for whole ones."""
        tensors = [
            _share_on(cells[o.history.number], o) if isinstance(o, _Rows) else _value_of(o, given)
            for o in self.operands
        ]
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.has_gradients and bool(given)))
            if self.autocast:
                stack.enter_context(torch.autocast(*self.autocast, cache_enabled=False))
            if self.generator:
                generator, then = self.generator
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(then)
            result = dispatcher.call(self.func, (), *substitute(*self.arguments, tensors))
        results = result if isinstance(result, tuple | list) else [result]
        for number, output in zip(self.outputs, results, strict=True):
            if number is not None:
                cells[number] = output._rows
        return results


def _share_on(base: Tensor, operand: _Rows) -> Share:
    spec = operand.spec.here()
    base = base.detach() if operand.is_detached else base
    rows = base if operand.is_base else view_on(base, spec.local, spec.dtype)
    return dispatcher.share(Share, dispatcher.cell(None, spec, None), spec, rows)


def _value_of(operand: _Whole, given: dict[int, Tensor]) -> Tensor:
    operand.check()
    value = given.get(id(operand), operand.value)
    return hold(value, operand.hint) if operand.hint else value


class _Course:
    """All that leads to some values, in the order in which it happened."""

    def __init__(
        self, last: Node, pick: Callable[[Sequence[Any], dict[int, Tensor]], Tensor]
    ) -> None:
        self.last, self.pick = last, pick
        found: dict[int, Node | History] = {last.serial: last}
        waiting = [last]
        while waiting:
            node = waiting.pop()
            for rows in (o for o in node.operands if isinstance(o, _Rows)):
                history = rows.history
                source = history if history.merged is not None else history.node
                history.was_passed |= source is not history and node.has_gradients
                if source is not None and source.serial not in found:
                    found[source.serial] = source
                    waiting += [source] if isinstance(source, Node) else []
        self.order = [found[serial] for serial in sorted(found)]
        nodes = [item for item in self.order if isinstance(item, Node)]
        operands = [(node, operand) for node in nodes for operand in node.operands]
        self.last_use = {o.history.number: node for node, o in operands if isinstance(o, _Rows)}
        self.inputs: list[tuple[object, Any, Any]] = [
            (o, o.link, o.value)
            for _, o in operands
            if isinstance(o, _Whole) and o.link is not None
        ] + [
            (item, item.merged, item.merged.detach())
            for item in self.order
            if isinstance(item, History) and item.merged is not None and item.merged.requires_grad
        ]
        """What gradients flow to: each with the tensor that takes its gradient, and its value."""

    def run(self, chunk: int, given: dict[int, Tensor]) -> Tensor:
        cells: dict[int, Tensor] = {}
        with _recomputing(chunk):
            for item in self.order:
                if isinstance(item, History):
                    merged: Any = given.get(id(item), item.merged)
                    cells[item.number] = _chunk_of(merged, item.spec.here())
                    continue
                try:
                    results = item.run(cells, given)
                except Exception:
                    _give_up_from(item)
                    raise
                if item is not self.last:
                    for number in [n for n in cells if self.last_use.get(n, item) is item]:
                        del cells[number]
        return self.pick(results, cells)


@contextmanager
def _recomputing(chunk: int) -> Iterator[None]:
    # Workers differ in their numbers of chunks, so what they compare must not count these calls.
    trail, cells_made = dispatcher.trail, dispatcher.cells_made
    try:
        with world.within(chunk=chunk, is_recomputing=True, is_inside=True), no_autocast():
            yield
    finally:
        if world.state_source is None:  # Else they have put their counts right, after an error.
            dispatcher.restart(cells_made)
            dispatcher.mark(trail)


def _give_up_from(failed: Node) -> None:
    """An error's traceback holds the shares that led to it, and they must not raise it again in a
    later call. So from here on they are completed only if they are read."""
    for cell in dispatcher.cut_cells():
        if cell.history and cell.history.serial >= failed.serial:
            cell.history.is_spoilt = True


def _chunk_of(merged: Tensor, spec: Spec) -> Tensor:
    """A copy, since a later node may change it in place."""
    assert spec.layout
    counts = spec.layout.own_chunks
    rows = spec.layout.stretch_of(merged, sum(counts[: world.chunk]), counts[world.chunk])
    return rows.new_empty_strided(*spec.local[:2]).copy_(rows)


class _Recompute(OwnFunction):
    """A value of each chunk, of which the first is at hand."""

    @staticmethod
    def forward(ctx: Any, course: _Course, first: list[Tensor], *links: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.course = course
        later = range(1, len(course.last.layout.own_chunks))
        return first[0].detach(), *(course.run(chunk, {}).detach() for chunk in later)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        course, has_graph = ctx.course, torch.is_grad_enabled()
        if course is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True "
                "if you need to backward through the graph a second time."
            )
        ctx.course = course if keeps_graph() else None
        sums: list[Any] = [None] * len(course.inputs)
        given = {
            id(key): WithValue.apply(link, value) if has_graph else value.detach().requires_grad_()
            for key, link, value in course.inputs
        }
        for chunk, grad in enumerate(grads):
            if grad is None:
                continue
            with torch.enable_grad():
                value = course.run(chunk, given)
            if value.requires_grad:
                with world.within(is_recomputing=True):
                    terms = torch.autograd.grad(
                        value, [*given.values()], grad, allow_unused=True, create_graph=has_graph
                    )
                pairs = zip(sums, terms, strict=True)
                sums = [b if a is None else a if b is None else a + b for a, b in pairs]
            del value
        return None, None, *sums


def _of_each_chunk(course: _Course, first: Tensor) -> Sequence[Tensor]:
    links = [link for _, link, _ in course.inputs] if first.requires_grad else []
    return _Recompute.apply(course, [first], *links)


def terms_of(node: Node, index: int, first: Tensor) -> Sequence[Tensor]:
    """Each chunk's part in a result that reduces over the batch."""
    return _of_each_chunk(_Course(node, lambda results, _: results[index]), first)


def merged(cell: Cell) -> Tensor:
    """The rows of all this worker's chunks of a cell, with their history."""
    history: History = cell.history
    if history.merged is None:
        assert history.node and cell.spec.layout
        dim, blocks, _ = cell.spec.layout
        number = history.number
        with torch.inference_mode(cell.rows.is_inference()):
            course = _Course(history.node, lambda _, cells: cells[number])
            runs = [r.unflatten(dim, (blocks, -1)) for r in _of_each_chunk(course, cell.rows)]
            rows = torch.cat(runs, dim + 1).flatten(dim, dim + 1)
            history.merged = rows.new_empty_strided(*cell.spec.by_worker.local[:2]).copy_(rows)
    return history.merged


def share_of(rows: Tensor, spec: Spec, origin: Origin | None) -> Share:
    """The share whose chunks here are `rows`, which are laid out as `spec.by_worker` says."""
    share = from_rows(_chunk_of(rows, spec), spec, origin)
    share._cell.history = History(share._cell.number, spec, None, rows)
    return share
