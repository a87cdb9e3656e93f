"""Compares the pass that was interrupted with those before and after it.

Whatever ends passes early by a count of its own lets that one run on, by as many batches as were
skipped.
"""

import itertools
from dataclasses import dataclass

from abreast._resume.checks import WRAP_IT, warn
from abreast._resume.checks.readers import is_read_by
from abreast._runtime.report import script_line


@dataclass
class _Interrupted:
    skipped: int
    line: str
    is_sliced: bool
    neighbours: list[int | None]
    has_earlier: bool
    length: int = 0
    is_over: bool = False


class Passes:
    def __init__(self) -> None:
        self.lengths: list[int | None] = []
        """Of the last two; None for one that the loader ended."""
        self._interrupted: _Interrupted | None = None

    def rejoin(self, lengths: list[int | None], skipped: int, batches: object) -> None:
        self.lengths, self._interrupted = lengths, None
        if skipped and None not in lengths:
            is_sliced = is_read_by(itertools.islice, batches)
            self._interrupted = _Interrupted(
                skipped, script_line(), is_sliced, lengths, bool(lengths)
            )

    def see_batch(self, count: int) -> None:
        if self._interrupted and not self._interrupted.is_over:
            self._interrupted.length = count
            self.judge()

    def end(self, length: int, *, was_cut: bool) -> None:
        self.lengths = [*self.lengths[-1:], length if was_cut else None]
        if interrupted := self._interrupted:
            if interrupted.is_over:
                interrupted.neighbours = [*interrupted.neighbours, self.lengths[-1]]
            interrupted.is_over = True
            self.judge()

    def judge(self, *, is_last: bool = False) -> None:
        """One neighbour is seldom enough: passes may grow by design, or a last one be cut short."""
        if not (it := self._interrupted) or len(set(it.neighbours)) != 1:
            return
        usual = it.neighbours[0] or 0
        is_likely = is_last and (it.has_earlier or it.length == usual + it.skipped)
        is_sure = len(it.neighbours) > 1 or it.is_sliced or is_likely
        if is_sure and it.skipped <= usual < it.length <= usual + it.skipped:
            self._interrupted = None
            warn(
                f"the resumed pass runs on to batch {it.length}, where others end at {usual}\n"
                f"  at {it.line}\n"
                f"  cause: likely, its own count starts again\nhint: {WRAP_IT}"
            )

    def excuse(self) -> None:
        self._interrupted = None
