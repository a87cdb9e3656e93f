"""Joins the shares that outlive a call in the script's hands: in an attribute, a hook's list.

Such a share would give right results as it is. But reading it would be a collective, and a script
may read small things on one worker only, in a log line gated by the clock. Autograd holds rows and
never a share, so a share that is alive is one that the script can reach.
"""

import marshal
from collections.abc import Iterable

from abreast._engine import peers
from abreast._engine.grads import deferred, owned
from abreast._engine.guards import agreement, witness
from abreast._engine.tensor import chunks
from abreast._engine.tensor.joining import join
from abreast._engine.world import SMALL_BYTES, dispatcher, kept_apart_by, world
from abreast._native.steady import Cell
from abreast._runtime.place import workers


def _held() -> list[Cell]:
    return [c for c in dispatcher.cut_cells() if not (c.history and c.history.is_spoilt)]


def _exchange(message: bytes, tag: str) -> list[bytes]:
    """It also tells the owners of optimizer state which of it no worker can reach any more."""
    if not world.forget_rows:
        return peers.exchange(message, tag)
    votes = peers.exchange(marshal.dumps((message, {*world.unused_rows})), tag)
    messages, unused = zip(*map(marshal.loads, votes), strict=True)
    world.forget_rows(set.intersection(*unused))
    return [*messages]


def _agreed(cells: list[Cell], tag: str) -> list[Cell]:
    """The cells that every worker names. Garbage is not collected everywhere at once."""
    numbers = [cell.number for cell in cells]
    mine = marshal.dumps((dispatcher.trail, witness.take(), dispatcher.cells_made, numbers))
    votes = _exchange(mine, tag)
    if votes.count(mine) == len(votes):
        return cells
    trails, seen, made, named = zip(*map(marshal.loads, votes), strict=True)
    if len(set(trails)) > 1:
        agreement.stop(f"the operations that they ran before {tag}")
    if not all(witness.agree(seen[0], others) for others in seen[1:]):
        agreement.stop("the loss, or the targets that it was computed from")
    if len(set(made)) > 1:
        dispatcher.restart(max(made))
        return []  # Their numbers may name different cells.
    return [cell for cell in cells if all(cell.number in theirs for theirs in named)]


def merge(cells: Iterable[Cell]) -> None:
    """Computes all chunks of some cells, the oldest first, so that the others build on it."""
    for cell in sorted((c for c in cells if c.history), key=lambda cell: cell.history.serial):
        chunks.merged(cell)


def _join_agreed(cells: list[Cell], tag: str) -> None:
    agreed = _agreed(cells, tag)
    merge(agreed)
    for cell in agreed:
        join(cell)


def merge_held() -> None:
    """Computes all chunks of what the script holds, before the weights change."""
    if world.has_chunks:
        merge(_agreed(_held(), "computing the other chunks"))


def settle(tag: str) -> None:
    """Checks that the workers are in step, and joins the small shares that the script holds."""
    _join_agreed([cell for cell in _held() if cell.spec.nbytes <= SMALL_BYTES], tag)


def holds_shares() -> bool:
    """Whether the script can reach a share here that is not joined. No collective."""
    return bool(_held()) or deferred.has_sums()


def join_held() -> None:
    """Joins every share that the script can reach, so that one worker may go on alone."""
    if workers() > 1 and not kept_apart_by():
        _join_agreed(_held(), "joining what the script holds")
        deferred.finish()
        owned.send_all()


def catch_up() -> None:
    """Puts the counts right after the workers were stopped at different points. A collective."""
    witness.take()
    made = peers.exchange(b"%d" % dispatcher.cells_made, "catching up")
    dispatcher.restart(max(map(int, made)))
    owned.claims.clear()
    owned.send_all()
