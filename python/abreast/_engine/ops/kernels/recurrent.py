"""Recurrent layers and cells, whose kernels differ by device and hold opaque workspaces.

What they promise is simple, though: each sequence is treated alone.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast._engine.grads import crossings
from abreast._engine.ops.kernels.draws import note_fused_dropout
from abreast._engine.ops.recipes import Recipe, planned
from abreast._engine.ops.request import Request, Way
from abreast._engine.ops.whole import run_whole
from abreast._engine.tensor.joining import joined
from abreast._engine.tensor.layout import Layout
from abreast._engine.world import dispatcher, world
from abreast._values.arguments import Args, Kwargs

Run = Callable[[Tensor, list[Tensor], Sequence[Tensor], int], Sequence[Tensor]]
"""Runs some layers: (input, states, weights, how many layers) -> (output, *states)."""

_mixes_rows = partial(run_whole, reason="mixes rows")


def _cell(request: Request) -> Way:
    x, hx = request.args[:2]
    cuts = request.cuts_along((x, 0), *((h, 0) for h in _states(hx)))
    return planned(request, Recipe(cuts, cuts[:1], orders=[range(2)])) if cuts else _mixes_rows


def _layers(request: Request) -> Way:
    if request.kwargs:
        return _mixes_rows
    if not isinstance(request.args[3], bool):
        return _packed
    x, hx, _, _, layers, dropout, train, _, batch_first = request.args
    if train and dropout and layers > 1:
        return _layer_by_layer
    batch = 0 if batch_first else 1
    axes = (x, batch), *((h, 1) for h in _states(hx))
    if x.size(batch) < 2:
        return _mixes_rows
    # Cut along time, this much work is worth a join and a new cut.
    cuts = request.cuts_along(*axes) or request.cuts_as(Layout.even(x.shape, batch), *axes)
    if not cuts:
        return _mixes_rows
    recipe = Recipe(cuts, cuts[:2], partial(_with_gapless_states, request.func))
    recipe.orders = [(1, 0, 2) if batch_first else range(3), range(3)]
    return planned(request, recipe)


def _with_gapless_states(func: Any, x: Tensor, hx: Any, *more: Any) -> Any:
    return func(x, _like(hx, [h.contiguous() for h in _states(hx)]), *more)


def _layer_by_layer(func: Any, args: Args, kwargs: Kwargs) -> Any:
    x, hx, weights, has_biases, layers, dropout, train, bidirectional, batch_first = args

    def run(x: Tensor, states: list[Tensor], used: Sequence[Tensor], count: int) -> Any:
        return func(x, _like(hx, states), used, has_biases, count, 0.0, train, bidirectional, False)

    steps = x.transpose(0, 1) if batch_first else x
    output, *states = _stack(run, steps, _states(hx), weights, layers, dropout)
    return output.transpose(0, 1) if batch_first else output, *states


def _packed(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Sequences are dealt out in turn, longest first, which balances the workers' steps."""
    data, batch_sizes, hx, weights, has_biases, layers, dropout, train, bidirectional = args
    workers = len(world.speeds)
    if int(batch_sizes[0]) < workers:
        return run_whole(func, args, kwargs)
    data, states = joined(data), [joined(h) for h in _states(hx)]
    step_starts = (batch_sizes.cumsum(0) - batch_sizes).repeat_interleave(batch_sizes)
    row_deal = _Deal((torch.arange(len(data), device="cpu") - step_starts) % workers, 0)
    state_deal = _Deal(torch.arange(int(batch_sizes[0]), device="cpu") % workers, 1)
    my_sizes = (batch_sizes - world.rank + workers - 1) // workers
    dispatcher.mark(len(data))

    def run(data: Tensor, states: list[Tensor], used: Sequence[Tensor], count: int) -> Any:
        rows, mine = row_deal.take(data), [state_deal.take(h).contiguous() for h in states]
        used = [dispatcher.used(joined(weight)) for weight in used]
        settings = has_biases, count, 0.0, train, bidirectional
        output, *mine = func(rows, my_sizes[my_sizes > 0], _like(hx, mine), used, *settings)
        return [row_deal.put_back(output), *map(state_deal.put_back, mine)]

    return _stack(run, data, states, weights, layers, dropout if train else 0.0)


class _Deal:
    """Gives each entry of a dimension to the worker that `owners` names."""

    def __init__(self, owners: Tensor, dim: int) -> None:
        self.order = owners.argsort(stable=True)
        self.layout = Layout(dim, 1, tuple(owners.bincount(minlength=len(world.speeds)).tolist()))

    def take(self, whole: Tensor) -> Tensor:
        dealt = whole.index_select(self.layout.dim, self.order.to(whole.device))
        return crossings.cut(dealt, self.layout)

    def put_back(self, rows: Tensor) -> Tensor:
        dealt = crossings.gather(rows, self.layout)
        return dealt.index_select(self.layout.dim, self.order.argsort().to(dealt.device))


def _stack(
    run: Run, x: Tensor, states: list[Tensor], weights: list[Tensor], layers: int, dropout: float
) -> tuple[Tensor, ...]:
    """Runs all layers at once or, with dropout between them, one by one: it is drawn whole."""
    if dropout == 0 or layers == 1:
        return tuple(run(x, states, weights, layers))
    if x.is_cuda:
        note_fused_dropout("cuDNN RNN")
    per_layer = len(weights) // layers
    final_states = []
    for layer, own_states in enumerate(zip(*(h.chunk(layers) for h in states), strict=True)):
        x = torch.dropout(x, dropout, True) if layer else x
        x, *final = run(x, list(own_states), weights[layer * per_layer :][:per_layer], 1)
        final_states.append(final)
    return x, *(torch.cat(finals) for finals in zip(*final_states, strict=True))


def _states(hx: Any) -> list[Tensor]:
    return [hx] if isinstance(hx, Tensor) else list(hx)


def _like(hx: Any, states: list[Tensor]) -> Any:
    return states[0] if isinstance(hx, Tensor) else states


_KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
KERNELS: dict[str, Callable[[Request], Way | None]] = {
    **dict.fromkeys(_KINDS, _layers),
    **{f"{kind}_cell": _cell for kind in _KINDS},
}
