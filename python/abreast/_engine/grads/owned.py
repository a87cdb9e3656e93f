"""Sums a weight's gradient only to the workers that step it, which is half the traffic.

Its `.grad` then has no memory. Clipping and unscaling work on the owners' rows. Any other use sends
every such gradient to all workers, and the script is taken to go on reading them.
"""

import marshal
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import count, repeat
from typing import Any
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from abreast._compat import optimizers
from abreast._compat.tensors import has_hooks, name_of, no_overrides, norms_of
from abreast._engine import peers
from abreast._engine.grads import buckets
from abreast._engine.tensor.absent import Absent, Owners, rows_in, send_out
from abreast._engine.world import TRANSFORMED, Backward, dispatcher, kept_apart_by, world
from abreast._errors import AbreastError
from abreast._values.arguments import tensors_among

_BY_ELEMENT = frozenset(
    [
        "mul_",
        "div_",
        "__imul__",
        "__itruediv__",
        "clamp_",
        "clamp_min_",
        "clamp_max_",
        "nan_to_num_",
        "zero_",
        "_foreach_mul_",
        "_foreach_div_",
        "_foreach_clamp_min_",
        "_foreach_clamp_max_",
        "_foreach_zero_",
    ]
)
_READ_APART = (
    "another thread or process reads a gradient that only its owner holds\n"
    "  cause: the optimizer's state is divided, and the script itself had read no gradient\n"
    "hint: hand over `weight.grad.clone()`, or run with `--optimizer-state whole`"
)

claims: dict[int, tuple["ref[Tensor]", Owners, torch.Size]] = {}
"""By the address of each weight whose gradient is for its owners alone; its shape at that time."""
_unsent: WeakValueDictionary[tuple[int, int], "OwnedGradient"] = WeakValueDictionary()
_read: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
"""By address, the weights that were claimed when the script read a gradient."""


@lru_cache(maxsize=1)
def _numbers_since(cells_made: int) -> Iterator[tuple[int, int]]:
    """The count of cells is put right after an error or an interrupt, and so these are too."""
    return zip(repeat(cells_made), count())


class OwnedGradient(Absent):
    __slots__ = ("owners", "rows", "weight")
    owners: Owners
    rows: Any
    """This worker's, if it has any. Once the gradient has been sent, all of them."""
    weight: "ref[Tensor]"

    def plain(self) -> Tensor:
        if not self.is_here:
            if kept_apart_by() not in (None, TRANSFORMED):
                raise AbreastError(_READ_APART)
            # Dynamo looks at the gradient of each weight that it traces.
            send_all() if optimizers.compilation() else give_up()
        whole: Tensor = self.rows
        return whole

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if handler := _HANDLERS.get(name_of(func)):
            grads = [*args[0]] if isinstance(args[0], list | tuple) else [args[0]]
            others = tensors_among(args[1:], kwargs or {})
            are_numbers = all(type(t) is Tensor and not (t.ndim or t.requires_grad) for t in others)
            is_one_for_all = not any(isinstance(arg, list | tuple) for arg in args[1:])
            if are_numbers and is_one_for_all and any(map(is_unsent, grads)):
                result = handler(func, grads, *args[1:], **(kwargs or {}))
                if result is not NotImplemented:
                    return result
        return super().__torch_function__(func, types, args, kwargs)


optimizers.takes_foreach(OwnedGradient)


def is_unsent(grad: Any) -> bool:
    return type(grad) is OwnedGradient and not grad.is_here


def _held_here(grads: Sequence[Any]) -> list[Any]:
    return [grad.rows if type(grad) is OwnedGradient else grad for grad in grads]


def _change(func: Any, grads: list[Any], *args: Any, **kwargs: Any) -> Any:
    is_for_lists = "foreach" in name_of(func)
    if own := [rows for rows in _held_here(grads) if rows is not None]:
        func(own if is_for_lists else own[0], *args, **kwargs)
    _note_change([grad for grad in grads if is_unsent(grad)])
    return grads if is_for_lists else grads[0]


def _note_change(grads: list[Any]) -> None:
    with no_overrides():
        increment_version(grads)


def _unscale(func: Any, grads: list[Any], found_inf: Tensor, inv_scale: Tensor) -> None:
    _change(func, grads, found_inf, inv_scale)
    peers.sum(found_inf, "looking for gradients that have overflowed")
    found_inf.clamp_(max=1)


def _norms(func: Any, grads: list[Any], ord: float = 2, dtype: Any = None) -> Any:
    kind, device = grads[0].dtype, grads[0].device
    are_alike = all((grad.dtype, grad.device) == (kind, device) for grad in grads)
    if not (are_alike and kind.is_floating_point and ord > 0) or kept_apart_by():
        return NotImplemented
    wide = torch.promote_types(dtype or kind, torch.float32)
    own = [
        rows if is_unsent(grad) or world.rank == 0 else None
        for grad, rows in zip(grads, _held_here(grads), strict=True)
    ]
    present = [rows for rows in own if rows is not None]
    found = iter(norms_of(present, ord, dtype=wide) if present else ())
    zero = torch.zeros((), dtype=wide, device=device)
    norms = torch.stack([zero if rows is None else next(found) for rows in own])
    of_all = peers.stack(norms, f"the norms of {len(grads)} gradients")
    return torch.linalg.vector_norm(of_all, ord, dim=0).to(dtype or kind).unbind()


def _stay_without_history(func: Any, grads: list[Any], requires_grad: bool = True) -> Any:
    return NotImplemented if requires_grad else grads[0]


_HANDLERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_BY_ELEMENT, _change),
    name_of(optimizers.unscale_all): _unscale,
    name_of(norms_of): _norms,
    "requires_grad_": _stay_without_history,
}


def claim(weights: Iterable[tuple[Tensor, Owners | None]]) -> None:
    """From now on these weights' gradients go to their owners or, for None, to all workers."""
    for weight, owners in weights:
        address = id(weight)
        if owners is None:
            claims.pop(address, None)
        elif (address not in claims or claims[address][1] is not owners) and address not in _read:
            claims[address] = ref(weight, partial(claims.pop, address)), owners, weight.shape
            world.has_owners = True


def before_assigning(weight: Tensor, data: Tensor) -> None:
    """A gradient that has not been sent can't follow its weight to another device or shape."""
    if id(weight) in claims and not kept_apart_by() and _form_of(weight) != _form_of(data):
        send_all()
        del claims[id(weight)]


def _form_of(tensor: Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def has_unsent() -> bool:
    return bool(_unsent)


def give_up() -> None:
    """Every worker is to have these weights' gradients, now and later. A collective."""
    weights = [pointer() for pointer, *_ in [*claims.values()]]
    _read.update((id(weight), weight) for weight in weights if weight is not None)
    claims.clear()
    send_all()


def send_all() -> None:
    """Gives every worker the gradients that only their owners have. A collective."""
    if not world.has_owners:
        return
    mine = dict(_unsent)
    # Garbage is not collected everywhere at once.
    named = peers.exchange(marshal.dumps([*mine]), "reading a gradient that only its owner has")
    common = set(mine).intersection(*map(marshal.loads, named))
    grads = [mine[n] for n in sorted(common)]
    with torch.no_grad(), torch.inference_mode(False):
        wholes = [_with_room_for_all(grad) for grad in grads]
        send_out(zip(wholes, (grad.owners for grad in grads), strict=True), "gradients")
    for grad in (
        mine[n] for n in mine.keys() - common
    ):  # The backward was cut short before all workers had this one.
        if (weight := grad.weight()) is not None and weight.grad is grad:
            weight.grad = None
    _unsent.clear()
    for grad, whole in zip(grads, wholes, strict=True):
        grad.rows, grad.is_here = whole, True
        if (weight := grad.weight()) is not None and weight.grad is grad:
            weight.grad = whole


def _with_room_for_all(grad: OwnedGradient) -> Tensor:
    if grad.rows is not None and len(grad.owners) == 1:
        whole: Tensor = grad.rows
        return whole
    whole = torch.empty_strided(grad.shape, grad.stride(), dtype=grad.dtype, device=grad.device)
    if grad.rows is not None:
        rows_in(whole, grad.owners[world.rank]).copy_(grad.rows)
    return whole


@dataclass
class Sums:
    """Those of one group of weights, on their way to their owners."""

    weights: dict[int, tuple[Tensor, Owners]] = field(default_factory=dict)
    """By their positions in the group."""
    places: dict[int, tuple[list[int], buckets.Bucket, int]] = field(default_factory=dict)
    """For each owner: its positions, their bucket, and the first one's place in it."""

    def start(
        self, backward: Backward, addresses: list[int], terms: list[Any], are_lent: bool
    ) -> None:
        """Takes the terms of the weights that have owners out of `terms`."""
        parts: dict[int, dict[int, Tensor]] = {}
        for n, address in enumerate(addresses):
            if terms[n] is None or (found := claims.get(address)) is None:
                continue
            weight, owners = found[0](), found[1]
            if weight is not None and weight.shape == found[2] and _can_receive(weight, owners):
                self.weights[n], term, terms[n] = (weight, owners), terms[n], None
                for owner, rows in owners.items():
                    parts.setdefault(owner, {})[n] = term if rows is None else term[rows].clone()
        for owner, own in parts.items():
            self.places[owner] = [*own], *buckets.add(backward, [*own.values()], are_lent, owner)

    def take(self) -> dict[int, Tensor]:
        """This worker's rows of the sums."""
        mine = {}
        for owner, (positions, bucket, first) in self.places.items():
            sums = bucket.take(first, len(positions))
            if owner == world.rank:
                mine = dict(zip(positions, sums, strict=True))
        return mine

    def store(self, mine: dict[int, Tensor], for_autograd: list[Any]) -> None:
        for n, (weight, owners) in self.weights.items():
            grad: Any = weight.grad
            if is_unsent(grad) and grad.owners is owners:
                if grad.rows is not None:
                    grad.rows.add_(mine[n])
                _note_change([grad])
            elif grad is None and id(weight) in claims:
                weight.grad = _gradient(weight, owners, mine.get(n))
            else:  # Gradients have been read since this sum began.
                for_autograd[n] = _gradient(weight, owners, mine.get(n)).plain()


def _can_receive(weight: Tensor, owners: Owners) -> bool:
    grad: Any = weight.grad
    return (grad is None or (is_unsent(grad) and grad.owners is owners)) and not has_hooks(weight)


def _gradient(weight: Tensor, owners: Owners, rows: Tensor | None) -> OwnedGradient:
    stride = weight.stride()
    if rows is not None and rows.stride() != stride:  # Fused optimizers rely on that.
        rows = torch.empty_like(rows_in(weight, owners[world.rank])).copy_(rows)
    grad = OwnedGradient.of(weight.shape, stride, weight.dtype, weight.device)
    grad.weight, grad.owners, grad.rows = ref(weight), owners, rows
    _unsent[next(_numbers_since(dispatcher.cells_made))] = grad
    return grad
