"""Joins the shares that outlive a call in the script's hands: in an attribute, a hook's list.

Such a share would give right results as it is. But reading it would be a collective, and a script
may read small things on one worker only, in a log line gated by the clock.
"""

import marshal
import sys
from collections.abc import Callable, Collection
from weakref import ref

from abreast._place import is_alone, workers
from abreast._split import agreement, chunks, peers, witness
from abreast._split.share import Cell, Share, unjoined
from abreast._split.state import SMALL_BYTES, in_backward, state


def _is_held(pointer: "ref[Share]") -> bool:
    """Whether Python code refers to the share, and not only autograd's saved tensors."""
    share = pointer()
    # The references that don't count: `share`, the argument, and one for all of torch's own.
    return share is not None and sys.getrefcount(share) > 2 + (share._use_count() > 1)


def _cells_where(wanted: Callable[["ref[Share]", Cell], bool]) -> dict[int, Cell]:
    """The cells for which `wanted` holds, by number. Forgets the shares that are gone or joined."""
    alive, cells = [], {}
    for pointer in unjoined:
        cell = getattr(pointer(), "cell", None)
        if cell is not None and cell.is_local:
            alive.append(pointer)
            if wanted(pointer, cell):
                cells[cell.number] = cell
    unjoined[:] = alive
    return cells


def _agreed(cells: dict[int, Cell], tag: str) -> list[Cell]:
    """The cells that every worker names. Garbage is not collected everywhere at once."""
    mine = marshal.dumps((state.trail, witness.take(), list(cells)))
    votes = peers.exchange(mine, tag)
    if votes.count(mine) == len(votes):
        return [cells[number] for number in sorted(cells)]
    trails, seen, named = zip(*map(marshal.loads, votes), strict=True)
    if len(set(trails)) > 1:
        agreement.stop(f"the operations that they ran before {tag}")
    if not all(witness.agree(seen[0], others) for others in seen[1:]):
        agreement.stop("the loss, or the targets that it was computed from")
    return [cells[number] for number in sorted(set(cells).intersection(*named))]


def _join_agreed(cells: dict[int, Cell], tag: str) -> None:
    agreed = _agreed(cells, tag)
    chunks.store(agreed)
    for cell in agreed:
        cell.join()


def store_held() -> None:
    """Computes all chunks of the gradients and of what the script holds, before weights change."""
    if state.has_chunks:
        cells = _cells_where(lambda pointer, cell: cell.is_summand or _is_held(pointer))
        chunks.store(_agreed(cells, "computing the other chunks"))


def settle(tag: str, spared: Collection[int] = ()) -> None:
    """Joins the small shares that the script holds and, after backward, every sum left open."""
    sums_are_due = in_backward()

    def wanted(pointer: "ref[Share]", cell: Cell) -> bool:
        if cell.is_summand:
            return sums_are_due and cell.number not in spared
        return cell.spec.nbytes <= SMALL_BYTES and _is_held(pointer)

    _join_agreed(_cells_where(wanted), tag)


def holds_shares() -> bool:
    """Whether the script can reach a share here that is not joined. No collective."""
    return bool(_cells_where(lambda pointer, cell: cell.is_summand or _is_held(pointer)))


def join_held() -> None:
    """Joins every share that the script can reach, so that one worker may go on alone."""
    if workers() > 1 and not is_alone():
        cells = _cells_where(lambda pointer, cell: cell.is_summand or _is_held(pointer))
        _join_agreed(cells, "joining what the script holds")


def join_all() -> None:
    """Joins every share, those saved for backward too, so that the other workers may leave."""
    _join_agreed(_cells_where(lambda pointer, cell: True), "joining all shares")
