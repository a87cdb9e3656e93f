"""Recurrent layers, which run on plain rows so that torch keeps its fused kernels.

Their kernels differ by device and hold opaque workspaces, so the tracker has no rules for them.
What they promise is simple, though: each sequence is treated alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from abreast._native import tracker
from abreast._report import note
from abreast._split.autograd import FromRows, UseWithRows, can_cut, join, to_rows
from abreast._split.kernels.draws import note_fused_dropout
from abreast._split.layout import Layout
from abreast._split.share import Share
from abreast._split.state import state

_LAYERS = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}

Run = Callable[[Tensor, list[Tensor], Sequence[Tensor], int], tuple[Tensor, ...]]
"""Runs some layers: (input, states, weights, how many layers) -> (output, *states)."""


class SplitSequences(TorchFunctionMode):
    """Active while a recurrent module runs, to meet its call of `torch.lstm` or the like."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _LAYERS or kwargs:
            return func(*args, **(kwargs or {}))
        if state.max_rows:
            note(
                "`max_rows` doesn't divide recurrent layers, as their fused kernels can't be "
                "replayed: each worker runs its whole share; an `LSTMCell` or `GRUCell` is divided"
            )
        is_packed = not isinstance(args[3], bool)
        return (_packed if is_packed else _padded)(func, *args)


def _padded(
    func: Any,
    x: Tensor,
    hx: Any,
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    steps = x.transpose(0, 1) if batch_first else x
    layout = Layout(1, 1, tuple(tracker.divide(steps.size(1), state.weights)))
    origin = None
    if type(steps) is Share:
        origin, found = steps.cell.origin, steps.spec.layout
        if found and found.dim == 1 and len(found.counts) == len(layout.counts):
            layout = found
    if not _can_split(x, layout):
        settings = has_biases, layers, dropout, train, bidirectional, batch_first
        return func(join(x), _like(hx, [join(h) for h in _states(hx)]), weights, *settings)

    def run(x: Tensor, states: list[Tensor], used: Sequence[Tensor], count: int) -> Any:
        name = func.__name__
        rows = [to_rows(name, tensor, layout) for tensor in (x, *states)]
        used = [UseWithRows.apply(weight) for weight in used]
        settings = has_biases, count, 0.0, train, bidirectional, False
        results = func(rows[0], _like(hx, [h.contiguous() for h in rows[1:]]), used, *settings)
        return [FromRows.apply(result, layout, origin, name) for result in results]

    output, *states = _stack(run, steps, _states(hx), weights, layers, dropout if train else 0.0)
    return output.transpose(0, 1) if batch_first else output, *states


def _packed(
    func: Any,
    data: Tensor,
    batch_sizes: Tensor,
    hx: Any,
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """Sequences are dealt out in turn, longest first, which balances the workers' steps."""
    workers = len(state.weights)
    data, states = join(data), [join(h) for h in _states(hx)]
    step_starts = batch_sizes.cumsum(0) - batch_sizes
    sequence_of_row = torch.arange(len(data), device="cpu") - step_starts.repeat_interleave(
        batch_sizes
    )
    row_deal = _Deal(sequence_of_row % workers, 0, func.__name__)
    state_deal = _Deal(torch.arange(int(batch_sizes[0]), device="cpu") % workers, 1, func.__name__)
    if not _can_split(data, state_deal.layout):
        settings = has_biases, layers, dropout, train, bidirectional
        return func(data, batch_sizes, _like(hx, states), weights, *settings)
    my_sizes = (batch_sizes - state.rank + workers - 1) // workers

    def run(data: Tensor, states: list[Tensor], used: Sequence[Tensor], count: int) -> Any:
        rows, mine = row_deal.take(data), [state_deal.take(h).contiguous() for h in states]
        used = [UseWithRows.apply(weight) for weight in used]
        settings = has_biases, count, 0.0, train, bidirectional
        output, *mine = func(rows, my_sizes[my_sizes > 0], _like(hx, mine), used, *settings)
        return [row_deal.put_back(output), *map(state_deal.put_back, mine)]

    return _stack(run, data, states, weights, layers, dropout if train else 0.0)


class _Deal:
    """Gives each entry of a dimension to the worker that `owners` names."""

    def __init__(self, owners: Tensor, dim: int, user: str) -> None:
        self.order, self.user = owners.argsort(stable=True), user
        self.layout = Layout(dim, 1, tuple(owners.bincount(minlength=len(state.weights)).tolist()))

    def take(self, whole: Tensor) -> Tensor:
        dealt = whole.index_select(self.layout.dim, self.order.to(whole.device))
        return to_rows(self.user, dealt, self.layout)

    def put_back(self, rows: Tensor) -> Tensor:
        dealt = join(FromRows.apply(rows, self.layout, None, self.user))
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


def _can_split(x: Tensor, layout: Layout) -> bool:
    return min(layout.counts) > 0 and can_cut(x) and not (type(x) is Share and x.cell.is_pinned)


def _states(hx: Any) -> list[Tensor]:
    return [hx] if isinstance(hx, Tensor) else list(hx)


def _like(hx: Any, states: list[Tensor]) -> Any:
    return states[0] if isinstance(hx, Tensor) else states
