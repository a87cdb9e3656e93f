"""The tensors that stand in for whole ones, such as weights, in calls on rows.

A stand-in has its tensor's memory, and its gradient is this worker's term of the tensor's. Two
nodes lie between them: the first that backward reaches puts the term into a bucket, and the second
takes the sum out. The second runs as late as it can, so the sum overlaps the rest of backward.

Weights cross in groups, two nodes for each group. A group is the weights that were first used one
after another in an earlier step. A stand-in serves until the next backward, so a weight that is
used many times is summed once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor, nn

from abreast._compat.autograd import (
    AccumulateGrad,
    OwnFunction,
    is_batched,
    is_python_node,
    run_last,
    will_run,
)
from abreast._compat.tensors import has_hooks, multiply_all, version
from abreast._engine import meter
from abreast._engine.grads import buckets, crossings, deferred, owned, repeats
from abreast._engine.world import dispatcher, world

# How far to look for the weights that a tensor is computed from.
_MOST_NODES = 12

_FLOAT16_TO_FLOAT32_RANGE = 2.0**112

Group = list["ref[Tensor]"]


@dataclass
class _Step:
    """What has crossed since the last backward."""

    ungrouped: list["ref[Tensor] | None"] = field(default_factory=list)
    """The weights that crossed alone, with None between those of two calls."""
    can_wait: list["ref[Any]"] = field(default_factory=list)
    """The nodes that take sums out, and on which no collective depends."""
    in_float16: set[int] = field(default_factory=set)
    """The addresses of the weights whose gradients autocast computes in float16."""
    is_watched: bool = False
    """Whether a hook may read a weight's gradient in the middle of backward."""


_step = _Step()
_groups: dict[int, Group] = {}
"""By the address of each weight in it."""
crossed: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
"""By address, the weights that have been used on rows, and so are the same on all workers."""
_compiled_calls = count()
_awaiting_offers: WeakValueDictionary[tuple[int, int], Any] = WeakValueDictionary()
"""The nodes that start sums, by the compiled call and the number of the group."""

# Every other node must come before one that runs last, and the first that is ever made doesn't.
with torch.enable_grad():
    torch.ones((), requires_grad=True, device="cpu").neg()


def stand_in(tensor: Tensor) -> Tensor:
    """Makes the stand-in of a tensor that has none, or only one from before a change in place."""
    tensors = [tensor]
    if isinstance(tensor, nn.Parameter):
        group = [weight() for weight in _groups.get(id(tensor), ())]
        if not any(weight is tensor for weight in group):
            _step.ungrouped.append(ref(tensor))
            crossed[id(tensor)] = tensor
        elif not _step.is_watched:
            tensors = [w for w in group if w is tensor or (w is not None and _can_join(w, tensor))]
    if tensor.is_leaf and any(map(has_hooks, tensors)):
        tensors, _step.is_watched = [tensor], True

    known = dispatcher.stand_ins
    for whole, own in zip(tensors, _cross(_Crossing(tensors), tensors), strict=True):
        known[id(whole)] = whole, version(whole), own
    return known[id(tensor)][2]


def _cross(crossing: "_Crossing", tensors: list[Tensor]) -> Sequence[Tensor]:
    token = _Finish.apply(crossing, *tensors)
    if _is_of_weights_alone(tensors[0]):
        _step.can_wait.append(ref(token.grad_fn))
    return _Start.apply(token, crossing, tensors)


def for_compiled_code(groups: list[list[Tensor]]) -> tuple[Tensor, list[Sequence[Tensor]]]:
    """A number for one call, and stand-ins whose terms that call's backward will `offer`."""
    call, found = next(_compiled_calls), []
    for number, weights in enumerate(groups):
        _step.is_watched |= any(map(has_hooks, weights))
        if id(weights[0]) not in crossed:
            crossed.update((id(weight), weight) for weight in weights)
        found.append(_cross(_Crossing(weights, is_offered=True), weights))
        _awaiting_offers[call, number] = found[-1][0].grad_fn
    return torch.tensor([call], device="cpu"), found


def offer(call: int, group: int, terms: Sequence[Tensor | None]) -> None:
    """Starts the sums of a group. The terms are only lent: compiled code reuses their memory."""
    if (node := _awaiting_offers.get((call, group))) is not None and will_run(node):
        with meter.OwnTime():
            node.crossing.start(list(terms))


def lowered(whole: Tensor) -> Tensor:
    """A weight's stand-in, as autocast would convert it. Its own cache takes only leaves, and
    would leave backward a copy for every use."""
    own, device = dispatcher.used(whole), "cuda" if whole.is_cuda else "cpu"
    if own is whole or not (whole.is_leaf and torch.is_autocast_enabled(device)):
        return own
    dtype = torch.get_autocast_dtype(device)
    if (copy := own.__dict__.get("lowered")) is None or copy.dtype is not dtype:
        copy = own.to(dtype)
        if torch.is_autocast_cache_enabled():
            own.lowered = copy
        noting_its_range(whole)
    return copy


def noting_its_range(whole: Tensor) -> Tensor:
    """For a weight that autocast is about to convert."""
    device = "cuda" if whole.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is torch.float16:
        computed_in_float16(whole)
    return whole


def computed_in_float16(weight: Tensor) -> None:
    _step.in_float16.add(id(weight))


def _overflow_as_float16(sums: Any) -> None:
    """In one process the whole batch's gradient must fit, and a `GradScaler` goes by that."""
    for factor in (_FLOAT16_TO_FLOAT32_RANGE, 1 / _FLOAT16_TO_FLOAT32_RANGE):
        multiply_all(sums, factor)


def _can_join(weight: Tensor, other: Tensor) -> bool:
    return (
        weight.requires_grad
        and weight.dtype is other.dtype
        and weight.is_cpu is other.is_cpu
        and id(weight) not in dispatcher.stand_ins
    )


def _is_of_weights_alone(tensor: Tensor) -> bool:
    """Whether it is a leaf, or computed from leaves in a few of torch's own operations."""
    nodes: list[Any] = [tensor.grad_fn]
    for node in nodes:
        if is_python_node(node) or len(nodes) > _MOST_NODES:
            return False
        if type(node) is AccumulateGrad:
            crossed[id(node.variable)] = node.variable
        elif node is not None:
            nodes += [earlier for earlier, _ in node.next_functions]
    return True


def watch() -> None:
    """Says that a hook will run in backward. Until then, each weight's sum is finished at once."""
    _step.is_watched = True


def end_call() -> None:
    """One model's weights are not grouped with another's. Nothing is kept alive but weights."""
    if _step.ungrouped:
        _step.ungrouped.append(None)
    known = dispatcher.stand_ins
    for key in [key for key, (whole, _, _) in known.items() if type(whole) is not nn.Parameter]:
        del known[key]


def begin_backward() -> None:
    dispatcher.stand_ins.clear()
    if not _step.is_watched:
        for pointer in _step.can_wait:
            if (node := pointer()) is not None:
                run_last(node)
    _step.can_wait.clear()


def end_backward(is_outermost: bool) -> None:
    dispatcher.stand_ins.clear()
    if _step.ungrouped and not _step.is_watched:
        _form_groups(_step.ungrouped)
    _step.ungrouped, _step.in_float16 = [], set()
    _step.is_watched &= not is_outermost


def _form_groups(ungrouped: list["ref[Tensor] | None"]) -> None:
    for key in [key for key, group in _groups.items() if all(w() is None for w in group)]:
        del _groups[key]
    groups: dict[object, tuple[Group, int]] = {}
    grouped: set[int] = set()
    # From the last weight, whose gradient comes first, as the buckets will fill.
    for pointer in reversed(ungrouped):
        if pointer is None:
            groups.clear()
        elif (weight := pointer()) is not None and id(weight) not in grouped:
            grouped.add(id(weight))
            kind = weight.dtype, weight.device
            group, nbytes = groups.pop(kind, ([], 0))
            group.append(pointer)
            _groups[id(weight)] = group
            if (nbytes := nbytes + weight.nbytes) < buckets.BUCKET_BYTES[weight.is_cpu]:
                groups[kind] = group, nbytes


class _Crossing:
    """What the two nodes of a group have in common."""

    def __init__(self, tensors: list[Tensor], is_offered: bool = False) -> None:
        self.is_offered = is_offered
        self.addresses, self.in_float16 = [*map(id, tensors)], _step.in_float16
        self.deferring = [ref(t) for t in tensors] if deferred.backwards_per_sum else None
        self.sums: list[tuple[list[Any], list[int], buckets.Bucket | None, int, Any]] = []
        """For each backward that is between them: the sums at hand, the positions of those that
        are in a bucket, from some place on, and those that go to owners."""

    def start(self, terms: list[Tensor | None]) -> None:
        backward = world.backward if dispatcher.is_here() else None
        present = [n for n, term in enumerate(terms) if term is not None]
        given: Any = terms
        if present and (
            backward is None or torch.is_grad_enabled() or is_batched(given[present[0]])
        ):
            at_once, present = present, []
        elif at_once := [n for n in present if given[n].is_sparse]:
            present = [n for n in present if n not in at_once]
        for n in at_once:
            terms[n] = crossings.total(given[n], "summing a gradient")
        for_owners = None
        if backward and backward.stores and not _step.is_watched:
            if self.deferring:
                for n in present:
                    terms[n] = deferred.add(self.deferring[n](), given[n])
                present = [n for n in present if terms[n] is not None]
            elif owned.claims and not at_once:
                for_owners = owned.Sums()
                for_owners.start(backward, self.addresses, terms, self.is_offered)
                present = [n for n in present if terms[n] is not None]

        bucket, first = None, 0
        if backward and present:
            bucket, first = buckets.add(backward, [given[n] for n in present], self.is_offered)
            for n in present:
                terms[n] = None
        self.sums.append((terms, present, bucket, first, for_owners))

    def finish(self) -> list[Tensor | None]:
        if not self.sums:  # Compiled code has no gradient for the group.
            return [None] * len(self.addresses)
        sums, present, bucket, first, for_owners = self.sums.pop()
        taken = dict(zip(present, bucket.take(first, len(present)), strict=True)) if bucket else {}
        mine = for_owners.take() if for_owners else {}
        if narrow := self.in_float16 and [
            grad for n, grad in (taken | mine).items() if self.addresses[n] in self.in_float16
        ]:
            _overflow_as_float16(narrow)
        for n, grad in taken.items():
            sums[n] = grad
        if for_owners:
            for_owners.store(mine, sums)
        return sums


class _Finish(OwnFunction):
    @staticmethod
    def forward(ctx: Any, crossing: _Crossing, *tensors: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.crossing, ctx.is_computed = crossing, not tensors[0].is_leaf
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        with meter.OwnTime():
            if ctx.is_computed:
                repeats.follow_from(ctx)
            return None, *ctx.crossing.finish()


class _Start(OwnFunction):
    @staticmethod
    def forward(ctx: Any, token: Tensor, crossing: _Crossing, tensors: list[Tensor]) -> Any:
        ctx.set_materialize_grads(False)
        ctx.crossing = crossing
        crossings.enter(ctx)
        return tuple([tensor.detach() for tensor in tensors])

    @staticmethod
    def backward(ctx: Any, *terms: Tensor | None) -> tuple[None, None, None]:
        with meter.OwnTime():
            crossings.leave(ctx)
            if not ctx.crossing.is_offered:
                ctx.crossing.start(list(terms))
        return None, None, None
