"""Judges whether one of torch's functions can simply be called on each worker's rows.

It is called on tensors that have no memory, and the tracker follows the batch through the ATen
operations that come of it. It is then called so at a share's sizes too: it must give results of a
share's sizes, and compute with the same numbers. Whatever is in doubt is denied.

A verdict is kept for all calls with the same *pattern* of arguments, which says which sizes are
equal but not what they are. Only views, whose fate is a matter of sizes, are judged at each size.
"""

import warnings
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from abreast._compat.dispatch import is_autocasting, on_the_side, watching
from abreast._engine.ops.following import Follower, Known, NeedsCut, NotRowWise, numbers_in
from abreast._engine.ops.recipes import Recipe
from abreast._engine.ops.request import Request
from abreast._engine.tensor.layout import (
    Geometry,
    Layout,
    Spec,
    cut_spec,
    ghost,
    is_alike,
    order_of,
    strides_in_order,
    view_on,
)
from abreast._engine.tensor.share import Share, is_cut
from abreast._engine.world import world
from abreast._native import tracker
from abreast._values.arguments import Args, Kwargs, substitute

_MOST_GUESSES = 12
_MOST_PATTERNS = 4096
# An integer in this range may be a dimension. Any other is a size, or a number to compute with.
_DIMENSIONS = range(-8, 8)

Cuts = list[Layout | None]


@dataclass(frozen=True)
class _Verdict:
    """A `Recipe` without sizes. A layout is a dimension, and the operand divided like it."""

    cuts: Sequence[tuple[int, int] | None]
    outputs: Sequence[tuple[int, int] | None]
    written: frozenset[int]
    can_raise: bool
    rows_lead: bool

    def recipe(self, layouts: Sequence[Any]) -> Recipe:
        cuts, outputs = (
            [like and layouts[like[1]].along(like[0]) for like in each]
            for each in (self.cuts, self.outputs)
        )
        return Recipe(
            cuts, outputs, written=self.written, can_raise=self.can_raise, rows_lead=self.rows_lead
        )


_verdicts: dict[Hashable, _Verdict | None] = {}


def judge(request: Request) -> Recipe | None:
    """The recipe that calls the function on rows, if that gives the rows of the whole result."""
    pattern = _pattern(request)
    if pattern in _verdicts:
        verdict = _verdicts[pattern]
        return verdict.recipe(request.layouts) if verdict else None
    if len(_verdicts) >= _MOST_PATTERNS:
        _verdicts.clear()
    world.judgements += 1
    try:
        recipe, is_general = _Trial(request).search(request.layouts, iter(range(_MOST_GUESSES)))
    except NotRowWise as denial:
        if pattern and denial.at_any_size:
            _verdicts[pattern] = None
        return None
    if pattern and is_general and (verdict := _without_sizes(recipe, request.layouts)):
        _verdicts[pattern] = verdict
    return recipe


def _without_sizes(recipe: Recipe, layouts: Sequence[Layout | None]) -> _Verdict | None:
    likes = {layout[1:]: n for n, layout in enumerate(layouts) if layout}
    if any(cut and cut[1:] not in likes for cut in (*recipe.cuts, *recipe.outputs)):
        return None
    cuts, outputs = (
        [cut and (cut.dim, likes[cut[1:]]) for cut in each]
        for each in (recipe.cuts, recipe.outputs)
    )
    return _Verdict(cuts, outputs, frozenset(recipe.written), recipe.can_raise, recipe.rows_lead)


def _pattern(request: Request) -> Hashable:
    """None if an argument has no pattern."""
    sizes: dict[object, int] = {0: 0, 1: 1}
    layouts = iter(request.layouts)

    def of(value: Any) -> object:
        if isinstance(value, Tensor):
            shape, layout = value.shape, next(layouts)
            stride = value._spec.stride if isinstance(value, Share) else value.stride()
            rows = layout and (layout.dim, layout.is_thin, sizes.setdefault(layout[1:], len(sizes)))
            order = (*order_of(shape, stride), tracker.is_dense(shape, stride))
            return value.dtype, tuple([sizes.setdefault(n, len(sizes)) for n in shape]), order, rows
        if isinstance(value, tuple | list):
            return type(value), *map(of, value)
        if isinstance(value, slice):
            if value != slice(None):
                raise TypeError("what a slice takes depends on the size")
            return slice
        if type(value) is int:
            return value if value in _DIMENSIONS else (int, value > 0)
        return type(value), value

    try:
        pattern = request.func, of(request.args), *request.kwargs, of([*request.kwargs.values()])
        hash(pattern)
    except TypeError:
        return None
    return pattern


class _Trial:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.geometries = [
            (t._spec.size, t._spec.stride) if isinstance(t, Share) else (t.shape, t.stride())
            for t in request.tensors
        ]
        self.kinds = [(tensor.dtype, tensor.device) for tensor in request.tensors]
        self.gives_many = False
        self.is_cast = False
        """Autocast would make the operands' dtypes agree, but leaves such tensors alone."""

    def search(self, cuts: Cuts, guesses: Iterator[int]) -> tuple[Recipe, bool]:
        """Tries `cuts`, and then with the further whole operands cut that it turns out to need."""
        try:
            return self._recipe(cuts)
        except NeedsCut as need:
            for position, cut in self._candidates(need, cuts):
                if not need.is_operand and next(guesses, None) is None:
                    break
                try:
                    return self.search([*cuts[:position], cut, *cuts[position + 1 :]], guesses)
                except NotRowWise:
                    continue
            raise NotRowWise from None

    def _candidates(self, need: NeedsCut, cuts: Cuts) -> Iterator[tuple[int, Layout]]:
        for position in sorted(n for n in need.operands if cuts[n] is None):
            if need.is_operand:
                yield position, need.layout
                continue
            for layout in dict.fromkeys(cut.along(0) for cut in (need.layout, *cuts) if cut):
                sizes = enumerate(self.geometries[position][0])
                yield from ((position, layout.along(d)) for d, n in sizes if n == layout.whole_size)

    def _spec(self, position: int, cut: Layout) -> Spec:
        tensor, (size, stride) = self.request.tensors[position], self.geometries[position]
        if is_cut(tensor):
            return tensor._spec
        if not tracker.is_dense(size, stride):
            stride = strides_in_order(size, order_of(size, stride))
        spec = cut_spec(size, stride, *self.kinds[position], cut)
        if spec.layout != cut:
            raise NotRowWise(at_any_size=False)
        return spec

    def _ghosts(self, geometries: Sequence[Geometry | None]) -> list[Tensor]:
        """One for each operand: with the geometry given, or else with its own."""
        made: dict[int, Tensor] = {}
        for n, (tensor, geometry) in enumerate(zip(self.request.tensors, geometries, strict=True)):
            dtype = self.kinds[n][0]
            dtype = torch.float32 if self.is_cast and dtype.is_floating_point else dtype
            lies: Any = geometry or (*self.geometries[n], 0)
            made.setdefault(id(tensor), ghost(lies[0], lies[1], lies[2], dtype))
        return [made[id(tensor)] for tensor in self.request.tensors]

    def _run(self, ghosts: Sequence[Tensor], handle: Any) -> tuple[list[Any], set[Any]]:
        """The function's results, and the numbers that it computed with."""
        numbers: set[Any] = set()

        def noting(func: Any, args: Args, kwargs: Kwargs) -> Any:
            numbers.update(numbers_in(func, args, kwargs))
            return handle(func, args, kwargs)

        arguments = substitute(self.request.args, self.request.kwargs, ghosts)
        try:
            with on_the_side(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                result = watching(noting, self.request.func, *arguments)
        except (NotRowWise, NeedsCut):
            raise
        except Exception:
            # It needs values, or the script's own error is due.
            raise NotRowWise(at_any_size=False) from None
        self.gives_many = isinstance(result, tuple | list)
        return list(result) if self.gives_many else [result], numbers

    def _recipe(self, cuts: Cuts) -> tuple[Recipe, bool]:
        specs = [cut and self._spec(n, cut) for n, cut in enumerate(cuts)]
        follower = Follower()
        follower.begin(self._ghosts([s.geometry if s else None for s in specs]), specs)
        if len({*zip(map(id, follower.ghosts), cuts, strict=True)}) > len(follower.known):
            raise NotRowWise(at_any_size=False)  # One tensor would have to be cut in two ways.
        try:
            results, numbers = self._run(follower.ghosts, follower.run)
        except NotRowWise as denial:
            if denial.at_any_size or self.is_cast or not is_autocasting():
                raise
            self.is_cast = True
            return self._recipe(cuts)

        known = [follower.of(result) for result in results if isinstance(result, Tensor)]
        found: list[Any] = [k.spec for k in known]
        if not all(found) or any(isinstance(r, tuple | list) for r in results):
            raise NotRowWise(at_any_size=False)
        if not (known or follower.written) or any(
            result is not None and not isinstance(result, Tensor) for result in results
        ):
            raise NotRowWise
        outputs = [None if r is None else follower.layout_of(r) for r in results]
        recipe = Recipe(cuts, outputs, written=follower.written, can_raise=follower.can_raise)
        are_views = [k.memory_of is not None for k in known]
        if not (follower.works or follower.written):
            return self._regrouping(recipe, specs, known), False
        if any(are_views) and not all(any(k.tensor is g for g in follower.ghosts) for k in known):
            raise NotRowWise
        for part in _unlike_parts(next(cut for cut in cuts if cut)):
            local, local_numbers = self._run(self._ghosts(_in_part(specs, part)), _plainly)
            sizes = [list(r.shape) for r in local if r is not None]
            if sizes != [list(g[0]) for g in _in_part(found, part)] or local_numbers != numbers:
                raise NotRowWise(at_any_size=False)
        leads = (spec.layout.dim == 0 and spec.stride[0] == max(spec.stride) for spec in found)
        recipe.rows_lead = all(leads) and not follower.has_own_formats
        return recipe, True

    def _regrouping(self, recipe: Recipe, specs: Sequence[Any], known: Sequence[Known]) -> Recipe:
        """Views and reshapes state sizes, so a share's are found from the results' geometry."""
        found: list[Any] = [k.spec for k in known]
        owners = {k.memory_of for k in known}
        if owners == {None} and len(found) == 1 and self.request.args[:1] and recipe.cuts[0]:
            return self._copying(recipe, found[0])
        if None in owners or len(found) < len(recipe.outputs):
            raise NotRowWise
        recipe.views = [(k.memory_of, k.spec) for k in known]  # type: ignore[misc]
        ghosts = self._ghosts([spec and spec.local for spec in specs])
        try:
            local, _ = self._run(ghosts, _plainly)
        except NotRowWise:
            local = []
        if len(local) == len(found) and all(map(_lies_as, local, found)):
            return recipe
        if owners != {0} or self.request.args[0] is not self.request.tensors[0]:
            raise NotRowWise(at_any_size=False)
        if len(found) == 1 and not self.gives_many:
            for method in (Tensor.view, Tensor.expand):
                try:
                    with on_the_side():
                        if _lies_as(method(ghosts[0], found[0].local[0]), found[0]):
                            recipe.call, recipe.settings = method, (found[0].local[0],)
                            return recipe
                except RuntimeError:
                    continue
        if any(spec.dtype != specs[0].dtype for spec in found):
            raise NotRowWise(at_any_size=False)
        start = specs[0].local[2]
        geometries = [(*spec.local[:2], spec.local[2] - start) for spec in found]
        recipe.call, recipe.settings = _strided, (geometries, self.gives_many)
        return recipe

    def _copying(self, recipe: Recipe, spec: Spec) -> Recipe:
        order = order_of(spec.size, spec.stride)
        if spec.size == self.geometries[0][0] and self.request.name in ("clone", "contiguous"):
            recipe.call, recipe.settings = _copied, (order,)
        elif self.request.name in _RESHAPES and order == sorted(order):
            recipe.call, recipe.settings = _reshaped, (spec.local[0],)
        else:
            raise NotRowWise
        recipe.orders = [order]
        return recipe


_RESHAPES = {"reshape", "reshape_as", "flatten", "ravel"}


def _plainly(func: Any, args: Args, kwargs: Kwargs) -> Any:
    return func(*args, **kwargs)


def _unlike_parts(layout: Layout) -> set[int]:
    """The part with the most rows, and the one with the fewest."""
    present = [count for count in layout.counts if count]
    return {layout.counts.index(max(present)), layout.counts.index(min(present))}


def _in_part(specs: Sequence[Any], part: int) -> list[Any]:
    return [s and tracker.follow(s.geometry, s.grain, part)[1] for s in specs]  # type: ignore[index]


def _lies_as(view: Any, spec: Spec) -> bool:
    size, stride, offset = spec.local
    return (
        isinstance(view, Tensor)
        and (list(view.shape), view.storage_offset(), view.dtype)
        == (list(size), offset, spec.dtype)
        and is_alike(size, view.stride(), stride)
    )


def _strided(rows: Tensor, geometries: Sequence[Geometry], gives_many: bool) -> Any:
    views = tuple(view_on(rows, geometry, rows.dtype) for geometry in geometries)
    return views if gives_many else views[0]


def _reshaped(rows: Tensor, size: Sequence[int]) -> Tensor:
    return rows.clone(memory_format=torch.contiguous_format).view(size)


def _copied(rows: Tensor, order: list[int]) -> Tensor:
    if order == sorted(order):
        return rows.clone(memory_format=torch.contiguous_format)
    return rows.new_empty_strided(rows.shape, strides_in_order(rows.shape, order)).copy_(rows)
