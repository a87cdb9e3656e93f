"""Says what runs whole, where and why; and, for `--explain`, how each call is treated."""

from collections.abc import Collection, Sequence
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

from abreast._compat.cpython import frame_at
from abreast._engine.explain import survey
from abreast._engine.tensor.share import Origin, Share
from abreast._engine.world import world
from abreast._runtime.report import describe, note

_NOT_THE_MODEL = (
    str(Path(torch.__file__).parent) + "/",
    str(Path(__file__).parents[2]) + "/",
    "<",
)

_REASONS = {
    "unknown": (
        "abreast has no rule for it",
        "the same thing written with common torch operations would split",
    ),
    "mixes rows": (
        "it combines or selects rows of the batch",
        "row-wise operations, `torch.where`, and sums, means and extremes over the batch split",
    ),
    "picks rows": (
        "it picks single rows or regroups the batch",
        "work on the whole batch at once, with the batch along one dimension, would split",
    ),
    "writes whole": (
        "it writes the batch into a tensor that every worker holds whole",
        "an out-of-place operation, or a target from `x.new_zeros` or `zeros_like`, would split",
    ),
    "other axis": (
        "its operands are divided along different axes",
        "if the wrong axis was cut, name the right one with `parallel(model, split={...})`",
    ),
}


class _Join(NamedTuple):
    place: tuple[object, int]
    message: str
    origin: Origin | None


_told: set[object] = set()
_waiting: list[_Join] = []
"""Joins of the running call. Those that a better cut will avoid are not worth a line."""


def size_in_words(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.3g} {unit}" if nbytes < 999 else f"{nbytes:.0f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.3g} GiB"


def joined(operation: str, reason: str, shares: Sequence[Share]) -> None:
    """Records that `shares` are being joined for an operation. One line is told per source line."""
    if reason not in _REASONS:
        return
    why, remedy = _REASONS[reason]
    survey.runs_whole(f"`{operation}` runs whole because {why}; {remedy}")
    frame: FrameType | None = frame_at(1)
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_MODEL):
        frame = frame.f_back
    place = (frame.f_code, frame.f_lineno) if frame else (None, 0)
    if place in _told or any(join.place == place for join in _waiting):
        return
    where, nbytes = f"at {describe(frame)}", sum(share._spec.nbytes for share in shares)
    size = size_in_words(nbytes)
    what = "needs all rows of an operand" if reason == "other axis" else "runs whole"
    message = f"`{operation}` {what} {where}, after a join of {size}, because {why}; {remedy}"
    _waiting.append(
        _Join(place, message, shares[0]._cell.origin if reason == "other axis" else None)
    )
    if world.call is None:
        tell_joins(())


def tell_joins(recut: Collection[object]) -> None:
    """Tells the joins recorded, except those caused by sites that will cut differently now."""
    for place, message, origin in _waiting:
        if origin is None or origin.site not in recut:
            _told.add(place)
            note(message)
    _waiting.clear()
