"""Sums parameters' gradients in buckets, beside backward, and leaves plain tensors in `.grad`.

A weight's gradient is a summand: each worker has the term of its own rows. It stays one through
autograd's own additions, so a weight that is used many times is summed once. Whoever reads it early
finishes the sum, so `.grad` is whole whenever it is read.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from abreast._split import chunks, escape, meter, peers
from abreast._split.layout import flat
from abreast._split.operation import Args, Kwargs
from abreast._split.share import Cell, Share
from abreast._split.state import graph_task
from abreast._transport import Pending

# Large enough to hide a collective's latency on a GPU. On the CPU a small bucket is still in cache.
_BUCKET_BYTES = {True: 1 << 20, False: 25 << 20}

_AccumulateGrad: Any = torch._C._functions.AccumulateGrad
_current_node: Callable[[], Any] = torch._C._current_autograd_node

backwards_per_sum: Any = WeakTensorKeyDictionary()
"""For the parameters of `parallel(model, accumulate=k)`: k, and the backwards since a sum."""


class _Bucket:
    """Summands of one dtype and device that are summed together."""

    def __init__(self) -> None:
        self.entries: list[tuple[Cell, Tensor | None]] = []
        """Each summand, with the earlier gradient that its sum is to be added to."""
        self.nbytes = 0
        self.pending: Pending | None = None

    def add(self, cell: Cell, earlier: Tensor | None) -> None:
        self.entries.append((cell, earlier))
        self.nbytes += cell.memory.nbytes
        cell.summing = self.finish

    def start(self) -> Pending:
        if self.pending is None:
            chunks.store(cell for cell, _ in self.entries)
            first, last = self.entries[0][0].spec, self.entries[-1][0].spec
            tag = f"summing {len(self.entries)} gradients, from {first} to {last}"
            strides = hash(tuple(cell.spec.stride for cell, _ in self.entries)) & 0xFFFF
            terms = [flat(cell.memory) for cell, _ in self.entries]
            self.pending = peers.start_sum(terms, self.nbytes, f"{tag} (layout {strides:x})")
        return self.pending

    def finish(self) -> None:
        if self.entries:
            wait = self.start().wait
            meter.current.collective(wait) if meter.current else wait()
        for cell, earlier in self.entries:
            if earlier is not None:
                earlier.data.add_(cell.memory)
                cell.memory = earlier
            cell.is_local, cell.summing = False, None
        self.entries = []


_buckets: list[_Bucket] = []
_filling: dict[tuple[torch.dtype, torch.device], _Bucket] = {}
_leaves: list[tuple[Tensor, Tensor | None]] = []
"""The leaves whose `.grad` is a share, each with the plain `.grad` that it had before."""
_tasks: set[int] = set()


def _enqueue(cell: Cell, earlier: Tensor | None = None) -> None:
    memory = cell.memory
    bucket = _filling.get((memory.dtype, memory.device))
    if bucket is None or bucket.pending:
        bucket = _filling[memory.dtype, memory.device] = _Bucket()
        _buckets.append(bucket)
    bucket.add(cell, earlier)
    # Chunks are replayed once, for all gradients, at the end.
    if bucket.nbytes >= _BUCKET_BYTES[memory.is_cpu] and not cell.history:
        bucket.start()


def watch(name: str, run: Callable[[Args, Kwargs], Any], args: Args, kwargs: Kwargs) -> Any:
    """Runs an operation that autograd may be using to store a leaf's gradient."""
    node = _current_node()
    if type(node) is not _AccumulateGrad or type(leaf := node.variable) is Share:
        return run(args, kwargs)
    finish_later()
    if name == "add_" and args[0] is leaf.grad and _can_add_later(args[0], args[1]) and not kwargs:
        return _add_later(leaf, args[0], args[1])
    result = run(args, kwargs)
    if type(result) is Share:
        _leaves.append((leaf, None))
        if result.cell.is_summand and not result.cell.summing and _is_due(leaf):
            _enqueue(result.cell)
    return result


def _is_due(leaf: Tensor) -> bool:
    if not backwards_per_sum or (plan := backwards_per_sum.get(leaf)) is None:
        return True
    every, done = plan
    # A leaf without a gradient begins a new group, however the last one ended.
    done = 1 if leaf.grad is None else done + 1
    backwards_per_sum[leaf] = every, done % every
    return done == every


def _can_add_later(earlier: Tensor, term: Any) -> bool:
    return (
        type(earlier) is Tensor
        and type(term) is Share
        and term.cell.is_summand
        and not term.cell.summing
        and earlier.layout is torch.strided
        and earlier.is_contiguous()
    )


def _add_later(leaf: Tensor, earlier: Tensor, term: Share) -> Tensor:
    """Puts `earlier + term` in `.grad`, to be computed into `earlier` with the term's bucket."""
    mine: Any = torch.ops.aten._to_copy(term, memory_format=torch.contiguous_format)
    if leaf in backwards_per_sum:
        # The group's later terms are added to this one, so the earlier gradient becomes a term.
        mine.add_(earlier)
        if _is_due(leaf):
            _enqueue(mine.cell)
        _leaves.append((leaf, None))
    else:
        _enqueue(mine.cell, earlier)
        _leaves.append((leaf, earlier))
    leaf.grad = mine
    return earlier


def finish_later() -> None:
    """Has the running backward call `_finish` before it returns."""
    task = graph_task()
    if task not in _tasks and task != -1:
        _tasks.add(task)
        torch.autograd.Variable._execution_engine.queue_callback(_finish)


def _finish() -> None:
    # An outer backward that is still running registers again with its next summand or leaf.
    _tasks.clear()
    buckets, leaves = _buckets[:], _leaves[:]
    for done in (_buckets, _leaves, _filling):
        done.clear()
    escape.store_held()
    with torch.no_grad():
        for bucket in buckets:
            if bucket.entries:
                bucket.start()
        for bucket in buckets:
            bucket.finish()

    unfinished = set()
    for leaf, earlier in leaves:
        grad = leaf.grad
        if type(grad) is not Share:
            continue
        if grad.cell.is_summand:
            unfinished.add(grad.cell.number)
        elif earlier is not None and grad.cell.memory is earlier:
            leaf.grad = earlier
        elif grad.requires_grad:
            grad.cell.join()  # It keeps its place in the graph of `create_graph=True`.
        elif grad.spec is grad.cell.spec and not grad.spec.layout:
            leaf.grad = grad.cell.memory.detach()
        else:
            leaf.grad = (grad.gathered() if grad.spec.layout else grad.joined()).detach()
    escape.settle("the end of backward", spared=unfinished)
