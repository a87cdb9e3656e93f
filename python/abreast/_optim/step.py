"""One step of a divided optimizer, which all workers take together.

1. They agree on the weights whose state must be whole this time, as the script holds it.
2. Each runs the optimizer's own update on the rows that it owns, and on those weights.
3. They tell each other of the state that is new, and send out the new weights.
"""

import marshal
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from abreast._compat.optimizers import Update
from abreast._compat.tensors import version
from abreast._engine import Absent, Owners, owned, peers, rows_in, send_out, updating_a_part, whole
from abreast._optim import moments, shelf
from abreast._optim.kinds import twin_of
from abreast._optim.layout import Layout
from abreast._optim.moments import Moment
from abreast._runtime.place import rank
from abreast._values.tensors import is_dense


class Vote(NamedTuple):
    may_stray: bool
    """Whether the script knows something by which this worker could take a path of its own."""
    had_lone_backward: bool
    reads_much: bool
    options: int
    held: list[int]
    """The positions of the weights whose state the script holds."""
    new: dict[int, list[str]]
    """The state that is on no shelf yet, or on the wrong ones."""
    numbers: int


@dataclass(slots=True)
class _Weight:
    tensor: Tensor
    grad: Any
    owners: Owners | None
    state: dict[str, Any]
    own: Any = None
    """The tensor that this worker steps for it."""

    def is_cut(self, shape: Any) -> bool:
        assert self.owners
        return len(self.owners) > 1 and shape == self.tensor.shape


class Step:
    def __init__(self, optimizer: Optimizer, layout: Layout) -> None:
        self._optimizer = optimizer
        tensors = [weight for group in optimizer.param_groups for weight in group["params"]]
        grads = [tensor.grad for tensor in tensors]
        grads = [g if g is None or type(g) is Tensor else _usable(g) for g in grads]
        found = zip(tensors, grads, layout.owners_of(tensors, grads), strict=True)
        self._weights = [_Weight(t, g, o, optimizer.state.get(t, {})) for t, g, o in found]
        self._made: dict[int, dict[str, Any]] = {}
        """The state that this worker's update has made, by its weight's position."""

    def agree(self, *facts: bool) -> list[Vote]:
        """`facts` are a vote's first fields. Once all are here, none reads a shelf any more."""
        held, new = [], {}
        for n, weight in enumerate(self._weights):
            if weight.owners and (keys := _unshelved(weight)) != []:
                held.append(n) if keys is None else new.update({n: keys})
        options = zlib.crc32(repr(_options_of(self._optimizer)).encode())
        mine: Any = *facts, options, held, new, moments.shared.numbers
        present = bytes([weight.grad is not None for weight in self._weights])
        tag = f"stepping {sum(present)} weights, a choice with digest {zlib.crc32(present):08x}"
        return [Vote(*marshal.loads(vote)) for vote in peers.exchange(marshal.dumps(mine), tag)]

    def take(self, update: Update, votes: list[Vote], stays_whole: bool) -> None:
        moments.shared.numbers = max(vote.numbers for vote in votes)
        stays_whole |= len({vote.options for vote in votes}) > 1
        stays_whole |= any(vote.may_stray and vote.had_lone_backward for vote in votes)
        self._settle(votes, stays_whole)
        try:
            with updating_a_part():
                news = self._update(update)
        except Exception as error:
            peers.report_failure(error, "the optimizer's step")
            raise
        self._spread(peers.exchange(marshal.dumps(news), "the end of the optimizer's step"))

    def claims(self) -> list[tuple[Tensor, Owners | None]]:
        return [(weight.tensor, weight.owners) for weight in self._weights]

    def _settle(self, votes: list[Vote], stays_whole: bool) -> None:
        """Puts every weight's state where this step needs it."""
        new = votes[0].new
        held = {n for vote in votes for n in vote.held}
        held.update(n for vote in votes for n in {*vote.new, *new} if vote.new.get(n) != new.get(n))
        for n, weight in enumerate(self._weights):
            if stays_whole or n in held:
                weight.owners = None
            if weight.owners is None:
                make_whole(weight.state)
            elif n in new:
                for key in new[n]:
                    if type(value := weight.state[key]) is Tensor:
                        weight.state[key] = Moment.holding(value, value.device)
                    weight.state[key].keep()
        if stays_whole or held or new or any(weight.owners is None for weight in self._weights):
            peers.exchange(b"", "having read the optimizer's state")
        for weight in self._weights:
            if owned.is_unsent(weight.grad) and weight.grad.owners is not weight.owners:
                owned.send_all()
            for value in weight.state.values() if weight.owners else ():
                if type(value) is Moment and value.copy is not None:
                    value.hand_in(weight.owners or {}, weight.is_cut(value.shape))

    def _update(self, update: Update) -> tuple[bool, bool, dict[int, dict[str, Any]]]:
        """Returns whether it has counted a change of weights, whether gradients have changed, and
        what state is new."""
        me, state, mine = rank(), {}, []
        for n, weight in enumerate(self._weights):
            if weight.grad is None:
                continue
            if weight.owners is None:
                weight.own = weight.tensor
                if weight.tensor in self._optimizer.state:
                    state[weight.own] = weight.state
            elif me in weight.owners:
                weight.own = rows_in(weight.tensor.data, weight.owners[me])
                weight.own.grad = grad = _own_rows(weight.grad, weight.owners[me])
                state[weight.own] = given = {key: _own(v) for key, v in weight.state.items()}
                mine.append((n, weight, dict(given), version(grad)))
        own = iter([weight.own for weight in self._weights])
        groups = [[next(own) for _ in group["params"]] for group in self._optimizer.param_groups]
        twin = twin_of(self._optimizer, ([t for t in g if t is not None] for g in groups), state)
        update(twin)

        for weight in self._weights:
            if weight.own is weight.tensor and weight.own in twin.state:
                weight.state = twin.state[weight.own]
        new = {}
        for n, weight, given, _ in mine:
            now = twin.state[weight.own]
            if made := {k: v for k, v in now.items() if k not in given or v is not given[k]}:
                new[n] = {key: _described(value, weight.own) for key, value in made.items()}
                self._made[n] = made
        is_counted = any(version(weight.own) for _, weight, _, _ in mine)
        # A fused kernel writes the unscaled gradients back, and may not count that.
        is_unscaling = getattr(twin, "grad_scale", None) is not None
        changes_grads = is_unscaling or any(version(w.own.grad) != was for _, w, _, was in mine)
        return is_counted, changes_grads, new

    def _spread(self, messages: list[bytes]) -> None:
        counted, changed, news = zip(*map(marshal.loads, messages), strict=True)
        new = {n: made for each in news for n, made in each.items()}
        for n, weight in enumerate(self._weights):
            for key, described in new.get(n, {}).items():
                weight.state[key] = _moment(weight, described, self._made.get(n, {}).get(key))
            if weight.state and weight.grad is not None:
                self._optimizer.state[weight.tensor] = weight.state
        stepped = [(w, w.owners) for w in self._weights if w.owners and w.grad is not None]
        send_out(((weight.tensor, owners) for weight, owners in stepped), "new weights")
        for weight, _ in stepped:  # A signal handler may have read it in the middle of the step.
            for value in weight.state.values():
                if type(value) is Moment and value.copy is not None:
                    value.drop_copy()
        if any(counted):
            increment_version([weight.tensor for weight, _ in stepped])
        if any(changed):
            grads = [(w.grad, owners) for w, owners in stepped if not owned.is_unsent(w.grad)]
            send_out(grads, "gradients that the optimizer has changed")


def make_whole(state: dict[str, Any]) -> None:
    """Gives this worker all of a weight's state, in plain tensors. No collective."""
    for key, value in state.items():
        if type(value) is Moment:
            value.keep()
            state[key] = value.plain()


def _usable(grad: Any) -> Any:
    if owned.is_unsent(grad):
        return grad
    return grad.plain() if isinstance(grad, Absent) else whole(grad)


def _own_rows(grad: Any, rows: slice | None) -> Tensor:
    if owned.is_unsent(grad):
        own: Tensor = grad.rows
        return own
    return rows_in(grad.data, rows)


def _own(value: Any) -> Any:
    return shelf.rows[value.number] if type(value) is Moment else value  # type: ignore[index]


def _unshelved(weight: _Weight) -> list[str] | None:
    """The keys of the state that its owners have yet to take. None if they must not."""
    keys = []
    for key in weight.state:
        if (kind := type(weight.state[key])) is Moment:
            moment = weight.state[key]
            if moment.is_held():
                return None
            if moment.number is None or moment.owners != weight.owners:
                keys.append(key)
        elif issubclass(kind, Tensor):
            is_simple = kind is Tensor and type(key) is str and is_dense(weight.state[key])
            if (
                not is_simple
                or weight.state[key].requires_grad
                or moments.is_held(weight.state, key)
            ):
                return None
            keys.append(key)
    return keys


def _options_of(optimizer: Optimizer) -> list[Any]:
    groups = optimizer.param_groups
    return [[value for value in group.values() if isinstance(value, float)] for group in groups]


def _described(value: Any, weight: Tensor) -> tuple[Any, ...]:
    """For the workers that don't have it. A shape of None is the whole weight's."""
    if not isinstance(value, Tensor):
        return (value,)
    shape = None if value.shape == weight.shape else tuple(value.shape)
    return shape, value.stride(), str(value.dtype).removeprefix("torch."), value.is_cpu


def _moment(weight: _Weight, described: tuple[Any, ...], own: Tensor | None) -> Any:
    if len(described) == 1:
        return described[0]
    shape, stride, dtype, is_cpu = described
    if shape is None:
        shape, stride = weight.tensor.shape, weight.tensor.stride()
    device = torch.device("cpu") if is_cpu else weight.tensor.device
    moment = Moment.like(shape, stride, getattr(torch, dtype), device)
    moment.shelve(weight.owners or {}, weight.is_cut(moment.shape), own)
    return moment
