"""Turns a decision to make a call on this worker's rows into a plan that Rust can run."""

import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast._compat.dispatch import is_autocasting
from abreast._engine import peers
from abreast._engine.grads import buckets, crossings, stand_ins
from abreast._engine.guards import witness
from abreast._engine.ops import strides
from abreast._engine.ops.request import Handler, Request, Way
from abreast._engine.ops.whole import join_first, run_whole
from abreast._engine.tensor import chunks
from abreast._engine.tensor.joining import whole_if_small
from abreast._engine.tensor.layout import Layout, Spec, cut_spec, laid_out
from abreast._engine.tensor.share import Share, is_cut
from abreast._engine.world import dispatcher, world
from abreast._errors import is_out_of_memory
from abreast._native.steady import Plan
from abreast._values.arguments import Args, Kwargs, each_tensor, tensors_among

Fold = Callable[[Sequence[Tensor]], Tensor]
"""Makes a whole result from this worker's terms: one, or one for each of its chunks."""

Described = tuple[int | None, Spec | None, bool]
"""The operand that a result is, or is a view of; its spec; and whether it came ready for use."""

_PRODUCTS = """linear matmul __matmul__ mm bmm addmm baddbmm lstm_cell gru_cell conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d"""
_LOWERED = dict.fromkeys(_PRODUCTS.split(), -1) | {"multi_head_attention_forward": 3}
"""The functions whose weights autocast converts, but for those with so many dimensions."""
_ERRORS = (RuntimeError, IndexError, ValueError)


class _FailedSomewhere(Exception):
    """The workers have found by a vote that the call raises on some of them."""


@dataclass(eq=False)
class Recipe:
    """A call on rows. It serves all calls of one signature, and so holds none of their tensors."""

    cuts: Sequence[Layout | None]
    """For each operand, the part of it to use; None for all."""
    outputs: Sequence[Layout | None]
    """For each result, the rows that it has; the last stands for all that follow."""
    call: Callable[..., Any] | None = None
    """What to call on the rows, if not the function itself."""
    settings: tuple[Any, ...] | None = None
    """What to give it after the first argument, if not the script's own arguments."""
    views: Sequence[tuple[int, Spec]] | None = None
    """If the results are views, the operand that each is a view of, and its spec."""
    orders: Sequence[strides.Order] | None = None
    """Each result's order in memory, if it is not to be found out."""
    rows_lead: bool = False
    """Whether the results' rows come first in memory wherever the operands' do."""
    folds: dict[int, Fold] = field(default_factory=dict)
    """For the results that are terms, by their position."""
    untouched: Collection[int] = ()
    """The whole operands whose gradients the call sums by itself."""
    written: Collection[int] = ()
    can_raise: bool = False
    """Whether the values in one worker's rows can make it raise."""
    generator: Callable[[Args, Kwargs], torch.Generator] | None = None
    """Finds the generator that it draws from."""
    name: str = ""

    def fit(
        self, results: list[Any], given: list[Tensor], local: list[Tensor]
    ) -> tuple[list[Any], list[Described]]:
        """Looks at results whose like the plan has not seen, and lays them out as they must be."""
        fitted = [self._fit(index, rows, given, local) for index, rows in enumerate(results)]
        return [rows for rows, _ in fitted], [described for _, described in fitted]

    def _fit(
        self, index: int, rows: Any, given: list[Tensor], local: list[Tensor]
    ) -> tuple[Any, Described]:
        layout = self.outputs[min(index, len(self.outputs) - 1)]
        if layout is None or not isinstance(rows, Tensor):
            return rows, (None, None, True)
        same = next((n for n, t in enumerate(local) if t is rows and is_cut(given[n])), None)
        if self.views:
            operand, spec = self.views[index]
            is_same = same == operand and spec is given[operand]._spec  # type: ignore[attr-defined]
            return rows, (operand, None if is_same else spec, True)
        if same is not None:
            return rows, (same, None, True)
        if rows.size(layout.dim) != layout.local_size:
            raise AssertionError(f"{self.name} gave {rows.shape}, not rows along {layout}")
        if not rows.numel():  # It has no memory to divide, and joining it is no collective.
            return crossings.gather(rows, layout), (None, None, False)

        size = list(rows.shape)
        size[layout.dim] = layout.whole_size
        order = self.orders and self.orders[min(index, len(self.orders) - 1)]
        stride = strides.of_whole(rows, layout, order or None)
        spec = cut_spec(size, stride, rows.dtype, rows.device, layout)
        ready = laid_out(rows, *spec.local[:2])
        if layout.is_thin:
            # With one row, a call may find no need for the copy that it makes of all rows.
            memory = ready.untyped_storage()
            ready = ready.clone() if any(t.untyped_storage() is memory for t in local) else ready
            # And a weight's gradient may be the result's own, with nothing to sum over.
            if rows.nbytes >= buckets.IN_PLACE_BYTES:
                buckets.shared_sizes.add(rows.numel())
        return ready, (None, spec, ready is rows)

    def failed(self, error: BaseException, func: Any, args: Args, kwargs: Kwargs | None) -> Any:
        """Raises on all workers. The whole call gives the error that the script expects."""
        if not isinstance(error, _FailedSomewhere):
            if not isinstance(error, _ERRORS) or peers.is_known_to_all(error):
                raise error
            peers.report_failure(error, self.name)
            if world.is_recomputing or is_out_of_memory(error):
                raise error
        del error
        return run_whole(func, args, kwargs or {})


def planned(request: Request, recipe: Recipe) -> Way:
    """The way to make the calls that are like `request` as `recipe` says."""
    pairs = enumerate(zip(request.layouts, recipe.cuts, strict=True))
    if wrong := [n for n, (found, wanted) in pairs if found and found != wanted]:
        return _for_the_script(partial(join_first, wrong, recipe.cuts))
    layout = next(cut for cut in recipe.cuts if cut)
    call, recipe.name = recipe.call or request.func, request.name
    if recipe.views is None and recipe.orders is None and not recipe.written:
        recipe.orders = _orders(request, recipe, call)
    if recipe.can_raise and request.tensors[0].is_cpu:
        # On an accelerator a bad index ends the process, and a vote would only cost time.
        call = partial(_with_a_vote, f"checking `{request.name}`", call)

    prepare = [
        _lowering(request, tensor, cut, layout)
        or _preparation(tensor, cut, layout, n in recipe.untouched)
        for n, (tensor, cut) in enumerate(zip(request.tensors, recipe.cuts, strict=True))
    ]
    digest = 0 if recipe.views else zlib.crc32(f"{request.name} {recipe.cuts}".encode()) or 1
    plan = Plan(recipe, call, prepare, recipe.settings, digest)
    if recipe.views:
        return plan
    if layout.chunks > 1:
        way = partial(_in_chunks, plan, recipe, layout)
    elif recipe.folds:
        way = partial(_folding, plan, recipe)
    elif world.is_inside or recipe.written:
        return plan
    else:
        way = partial(dispatcher.run, plan)
    return way if recipe.written else _for_the_script(way)


def _for_the_script(handler: Handler) -> Handler:
    """Outside a model, small results are joined at once."""
    if world.is_inside:
        return handler
    return lambda func, args, kwargs: each_tensor(handler(func, args, kwargs), whole_if_small)


def _orders(request: Request, recipe: Recipe, call: Any) -> Sequence[strides.Order] | None:
    outputs = [layout for layout in recipe.outputs if layout]
    if not outputs or not any(cut and cut.is_thin for cut in (*recipe.cuts, *outputs)):
        return None
    operands = zip(request.tensors, recipe.cuts, strict=True)
    is_evident = (
        recipe.rows_lead
        and all(layout.dim == 0 for layout in outputs)
        and all(strides.leads_with_rows(tensor, cut) for tensor, cut in operands if cut)
    )
    if is_evident:
        return None
    return strides.rehearse(request, recipe.cuts, call) or [range(64)]


def _with_a_vote(tag: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if world.is_recomputing or world.backward:
        return call(*args, **kwargs)  # It has passed in forward.
    failure = None
    try:
        result = call(*args, **kwargs)
    except _ERRORS as error:
        if is_out_of_memory(error):
            raise
        failure = b"!"
    if any(peers.exchange(failure or b"", tag)):
        raise _FailedSomewhere
    return result


def _preparation(
    tensor: Tensor, cut: Layout | None, layout: Layout, is_untouched: bool
) -> Callable[[Any], Tensor] | None:
    """How an operand becomes what the call gets. None for the usual: rows, or a stand-in."""
    if is_cut(tensor):
        return None
    in_chunks = layout.chunks > 1  # Their graphs are made again, for backward.
    if cut:
        return _cutter(cut, in_chunks, not world.is_inside)
    if in_chunks or is_untouched:
        return _plain
    if layout.is_spare or isinstance(tensor, Share):
        return lambda tensor: crossings.used(_plain(tensor), layout.is_spare)
    return None


def _lowering(
    request: Request, tensor: Tensor, cut: Layout | None, layout: Layout
) -> Callable[[Any], Tensor] | None:
    if not (is_autocasting() and request.name in _LOWERED and type(tensor) is nn.Parameter):
        return None
    is_on_a_known_device = tensor.is_cuda or tensor.is_cpu
    is_converted = tensor.dtype is torch.float32 and tensor.ndim != _LOWERED[request.name]
    if cut or not (is_converted and is_on_a_known_device):
        return None
    if layout.chunks > 1:
        return stand_ins.noting_its_range
    if layout.is_spare:
        return lambda weight: crossings.muted(stand_ins.lowered(weight))
    return stand_ins.lowered


def _plain(tensor: Any) -> Any:
    return tensor._plain if isinstance(tensor, Share) else tensor


@lru_cache(maxsize=256)  # Operands that are cut alike must have the same function.
def _cutter(cut: Layout, in_chunks: bool, is_of_the_script: bool) -> Callable[[Any], Tensor]:
    def take_rows(tensor: Any) -> Tensor:
        if is_of_the_script:
            witness.see(_plain(tensor))
        return (
            cut.as_in_a_share(_plain(tensor)) if in_chunks else crossings.cut(_plain(tensor), cut)
        )

    return take_rows


def _folding(plan: Plan, recipe: Recipe, func: Any, args: Args, kwargs: Kwargs) -> Any:
    return _folded(recipe, dispatcher.run(plan, func, args, kwargs), lambda _, term: [term])


def _folded(
    recipe: Recipe, result: Any, terms_of: Callable[[int, Tensor], Sequence[Tensor]]
) -> Any:
    if isinstance(result, Tensor):
        return recipe.folds[0](terms_of(0, result))
    return tuple(
        recipe.folds[n](terms_of(n, term)) if n in recipe.folds and term is not None else term
        for n, term in enumerate(result)
    )


def _in_chunks(
    plan: Plan, recipe: Recipe, layout: Layout, func: Any, args: Args, kwargs: Kwargs
) -> Any:
    if world.is_recomputing:
        return dispatcher.run(plan, func, args, kwargs)
    node = chunks.Node(
        layout, func, args, kwargs, recipe.generator and recipe.generator(args, kwargs)
    )
    result = dispatcher.run(plan, func, args, kwargs)
    tensors: list[Any] = tensors_among(args, kwargs)
    results = result if isinstance(result, tuple | list) else [result]
    node.note(results, [tensors[n] for n in recipe.written])
    return _folded(recipe, result, partial(chunks.terms_of, node)) if recipe.folds else result


def summed(tag: str, layout: Layout) -> Fold:
    def fold(terms: Sequence[Tensor]) -> Tensor:
        term = (
            terms[0] if len(terms) == 1 else torch.stack(list(terms)).sum(0, dtype=terms[0].dtype)
        )
        return crossings.total(term, tag, layout.is_spare)

    return fold
