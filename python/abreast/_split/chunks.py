"""`max_rows`: runs a share that doesn't fit in chunks, by recomputing.

A worker's share is cut further, as if among more workers. The script and autograd run once, on the
first chunk, and each operation leaves a `Node` that can run it again. When a value needs the other
chunks (a loss, a result, the gradients) the nodes that lead to it are replayed for one chunk after
another. So at most two chunks' activations exist at a time, and no Python code runs twice.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey

from abreast._errors import AbreastError
from abreast._split import peers
from abreast._split.layout import Layout, Spec
from abreast._split.operation import Args, Kwargs, substitute
from abreast._split.share import Cell, Share, hold, over, unjoined
from abreast._split.state import in_backward, state

# A whole operand up to this size is copied, so that the script may change it afterwards.
_COPIED_BYTES = 64 << 10
_PLACEHOLDER = torch.empty(0, device="meta")
_serials = count()

Cells = dict[int, Cell]
"""One chunk's cells, by the number of the first chunk's."""


class _Rows(NamedTuple):
    """An operand that each chunk has its own part of."""

    number: int
    history: Any
    spec: Spec


class _Whole(NamedTuple):
    tensor: Tensor
    version: int | None
    hint: Layout | None

    @classmethod
    def of(cls, tensor: Tensor, uses_hint: bool) -> "_Whole":
        hint = tensor.spec.layout if type(tensor) is Share and uses_hint else None
        span = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        if tensor.numel() and (span * tensor.itemsize <= _COPIED_BYTES or tensor.is_inference()):
            # With its strides, on which those of the results depend.
            memory = _plain(tensor).as_strided((span,), (1,)).clone()
            return cls(memory.as_strided(tensor.shape, tensor.stride()), None, hint)
        # This shares the tensor's count of changes, and not its graph.
        with torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False):
            return cls(tensor.detach(), tensor._version if tensor.numel() else None, hint)

    def value(self) -> Tensor:
        if self.version is not None and self.tensor._version != self.version:
            raise AbreastError(
                f"`max_rows` must compute with a tensor of shape {list(self.tensor.shape)} again, "
                "but it has been changed in place since\n"
                "hint: change a copy of it, or change it after `backward()`"
            )
        return hold(_plain(self.tensor), self.hint) if self.hint else _plain(self.tensor)


def _plain(tensor: Tensor) -> Tensor:
    return tensor.joined() if type(tensor) is Share else tensor


class _History:
    """How the other chunks' parts of a cell come about."""

    def __init__(self, chunks: int, reads: Sequence[_Rows]) -> None:
        self.serial = next(_serials)
        self.chunks = chunks
        self.reads = reads

    def run(self, cells: Cells) -> None:
        raise NotImplementedError

    def others(self, cell: Cell) -> list[Tensor]:
        store([cell])
        return cell.history.memories if isinstance(cell.history, _Stored) else []


class _Stored(_History):
    """The parts themselves, kept because the script holds the tensor."""

    def __init__(self, cell: Cell, memories: list[Tensor]) -> None:
        super().__init__(len(memories) + 1, ())
        self.number, self.spec, self.memories = cell.number, cell.spec, memories

    def run(self, cells: Cells) -> None:
        copy = self.memories[state.chunk - 1].clone()  # A later node may change it in place.
        cells[self.number] = Cell(copy, self.spec.here(), True, None)


class Node(_History):
    """One operation, as it ran on the first chunk."""

    def __init__(
        self,
        chunks: int,
        again: Callable[[Args, Kwargs], Any],
        tensors: list[Tensor],
        args: Args,
        kwargs: Kwargs,
    ) -> None:
        self.in_backward = in_backward()
        self.operands = [
            _Rows(t.cell.number, t.cell.history, t.spec)
            if type(t) is Share and t.cell.is_local
            else _Whole.of(t, state.in_call or self.in_backward)
            for t in tensors
        ]
        super().__init__(chunks, [rows for rows in self.operands if isinstance(rows, _Rows)])
        self.again = again
        self.arguments = substitute(args, kwargs, [_PLACEHOLDER] * len(tensors))
        self.outputs: list[tuple[int, Spec] | None] = []
        """For each result that the chunks have parts of, its cell's number and spec."""
        self.generator: tuple[torch.Generator, Tensor] | None = None
        self.outcome: Tensor | None = None
        """The result of the collective within the operation, once all chunks have had their say."""

    def run(self, cells: Cells) -> None:
        tensors = [
            over(cells[o.number], o.spec.here()) if isinstance(o, _Rows) else o.value()
            for o in self.operands
        ]
        with _running(self), _rewound(self.generator):
            results = _listed(self.again(*substitute(*self.arguments, tensors)))
        for output, result in zip(self.outputs, results, strict=False):
            if output:
                number, spec = output
                if result.cell.spec.stride != spec.stride:
                    raise AssertionError(f"the chunks of {spec} are laid out differently")
                cells[number] = result.cell


_nodes: list[Node] = []
"""The nodes whose operations are running, innermost last."""


@contextmanager
def _running(node: Node) -> Iterator[None]:
    _nodes.append(node)
    try:
        yield
    finally:
        _nodes.pop()


@contextmanager
def _rewound(saved: tuple[torch.Generator, Tensor] | None) -> Iterator[None]:
    if saved is None:
        yield
        return
    generator, then = saved
    now = generator.get_state()
    generator.set_state(then)
    try:
        yield
    finally:
        generator.set_state(now)


def _listed(result: Any) -> Sequence[Any]:
    return [result] if isinstance(result, Tensor) else result


def record(node: Node, first_chunk: Callable[[], Any]) -> Any:
    """Runs a node's operation for the first time, and makes it the history of what it wrote."""
    with _running(node):
        result = first_chunk()
    for output in _listed(result):
        is_part = type(output) is Share and output.cell.is_local
        node.outputs.append((output.cell.number, output.cell.spec) if is_part else None)
        if is_part:
            output.cell.history = node
    return result


def note_generator(generator: torch.Generator) -> None:
    """Says that the running operation is about to draw from `generator`."""
    if _nodes and not state.chunk:
        _nodes[-1].generator = generator, generator.get_state()


def sums_can_wait() -> bool:
    """Whether a sum over the batch is a gradient, which is better summed in a bucket."""
    return _nodes[-1].in_backward if _nodes else in_backward()


def _replay(last: Iterable[_History], kept: Iterable[int], chunk: int) -> Cells:
    """Runs all that leads to `last` on one chunk, dropping each cell after its last use."""
    needed, waiting = {}, list(last)
    while waiting:
        node = waiting.pop()
        if node.serial not in needed:
            needed[node.serial] = node
            waiting += [rows.history for rows in node.reads]
    order = [needed[serial] for serial in sorted(needed)]
    last_use = {rows.number: node for node in order for rows in node.reads}
    last_use.update(dict.fromkeys(kept, None))  # type: ignore[arg-type]

    cells: Cells = {}
    failed = None
    before = state.chunk, state.in_call, len(unjoined)
    state.chunk, state.in_call = chunk, True
    try:
        with torch.no_grad(), torch._C._DisableAutocast():
            for node in order:
                node.run(cells)
                for number in [n for n in cells if last_use.get(n, node) is node]:
                    del cells[number]
    except Exception:
        failed = node
        raise
    finally:
        state.chunk, state.in_call = before[:2]
        del unjoined[before[2] :]
        if failed:
            _give_up_from(failed)
    return cells


def _give_up_from(failed: _History) -> None:
    """An error's traceback holds the shares that led to it, and they must not raise it again in a
    later call. So from here on they are completed only if they are read."""

    def is_spoilt(share: Share | None) -> bool:
        history = share.cell.history if share is not None else None
        return isinstance(history, Node) and history.serial >= failed.serial

    unjoined[:] = [pointer for pointer in unjoined if not is_spoilt(pointer())]


def store(cells: Iterable[Cell]) -> None:
    """Computes the other chunks of `cells`, all in one replay. A summand's are added to it."""
    if not state.has_chunks:
        return
    targets = {cell.number: cell for cell in cells if isinstance(cell.history, Node)}
    histories: dict[int, Any] = {number: cell.history for number, cell in targets.items()}
    memories: dict[int, list[Tensor]] = {number: [] for number in targets}
    for chunk in range(1, max((history.chunks for history in histories.values()), default=0)):
        due = {number: history for number, history in histories.items() if chunk < history.chunks}
        for number, part in _replay(due.values(), due, chunk).items():
            if targets[number].is_summand:
                targets[number].memory.add_(part.memory)
            else:
                memories[number].append(part.memory)
    for number, cell in targets.items():
        cell.history = None if cell.is_summand else _Stored(cell, memories[number])


class _Contribution(BaseException):
    """Ends a replay at the collective that it was run for, with the chunk's part in it."""


def _across_chunks(mine: Tensor, combine: Callable[[Iterator[Tensor]], Tensor]) -> Tensor:
    node = _nodes[-1]
    if state.chunk and node.outcome is None:
        raise _Contribution(mine)

    def contributions() -> Iterator[Tensor]:
        yield mine
        for chunk in range(1, node.chunks):
            try:
                _replay([node], (), chunk)
            except _Contribution as reached:
                yield reached.args[0]

    if node.outcome is None:
        node.outcome = combine(contributions())
    return node.outcome.clone()


def sum_over_batch(term: Tensor, tag: str) -> None:
    """As `peers.sum`, over every chunk of every worker."""
    if not _nodes:
        peers.sum(term, tag)
        return

    def combine(terms: Iterator[Tensor]) -> Tensor:
        total = next(terms).to(torch.promote_types(term.dtype, _at_least(term)), copy=True)
        for other in terms:
            total += other
        peers.sum(total, tag)
        return total

    term.copy_(_across_chunks(term, combine))


def _at_least(term: Tensor) -> torch.dtype:
    return torch.float32 if term.is_floating_point() else term.dtype


def stack_over_batch(mine: Tensor, tag: str) -> Tensor:
    """As `peers.stack`, with an entry for every chunk of every worker."""
    if not _nodes:
        return peers.stack(mine, tag)
    return _across_chunks(mine, lambda all: peers.stack(torch.stack(list(all)), tag).flatten(0, 1))
