"""Decides at each boundary, alike on all workers, whether to save and whether to stop."""

import os
from collections.abc import Callable
from enum import Enum, auto
from pathlib import Path
from time import perf_counter

from abreast._errors import AbreastError, CheckpointError
from abreast._native.store import Schedule
from abreast._resume.checks.receipt import Receipt
from abreast._resume.folder import Contents, Folder
from abreast._resume.stop import StopRequest
from abreast._resume.team import Team
from abreast._runtime import board, record
from abreast._runtime.report import note

_STEPS_FOR_A_RECEIPT = 2
_LONGEST_STEP_FOR_A_RECEIPT_SECONDS = 5.0
_TRAINING_PER_SPARE = 200
"""How many times as long as the last spare copy took must pass before the next."""
_SMALL_SPARE_BYTES = 16 << 20


class Spare(Enum):
    """When to keep a copy of a boundary in memory, for a lost worker or a `break`."""

    IF_CHEAP = auto()
    BEFORE_LAST_STEP = auto()


class Saver:
    def __init__(self, folder: Folder, schedule: Schedule, team: Team, receipt: Receipt) -> None:
        self.folder, self.schedule, self.stop = folder, schedule, StopRequest()
        self._team, self._receipt = team, receipt
        self._staged_step: int | None = None
        self._stopping_for: str | None = None
        self._is_saved_to_stop = self._is_slow = self._prepared = self._ends_pass = False
        self._voted_at = perf_counter()
        self._next_spare_at = 0.0
        self._failure: CheckpointError | None = None
        self.saved_step = 0

    def stage_if_due(
        self,
        step: int,
        contents: Callable[[], Contents],
        vet: Callable[[], None],
        spare: Spare | None,
        *,
        insist: bool,
        waits: bool,
    ) -> bool:
        """The clock is the lead's, and a signal may have reached any one worker."""

        def vote() -> str:
            self.folder.check()
            last, self._voted_at = self._voted_at, perf_counter()
            is_small = (
                spare is Spare.BEFORE_LAST_STEP and self.folder.spare_bytes <= _SMALL_SPARE_BYTES
            )
            leads = {
                "wait": waits,
                "due": self.schedule.is_due(step),
                "slow": self._voted_at - last > _LONGEST_STEP_FOR_A_RECEIPT_SECONDS,
                "spare": spare and (is_small or self._voted_at >= self._next_spare_at),
            }
            words = [word for word, holds in leads.items() if holds and self._team.leads]
            return " ".join([*words, self.stop.signal.name if self.stop.signal else ""])

        def vetted() -> Contents:
            vet()
            return contents()

        if self._is_saved_to_stop:
            return False
        self._staged_step, self._ends_pass = None, False
        votes = " ".join(self._team.together(vote, "deciding whether to save a checkpoint")).split()
        if "wait" in votes:
            return False
        self._stopping_for = next((vote for vote in votes if vote.startswith("SIG")), None)
        self._is_slow, is_first, self._prepared = "slow" in votes, not self._prepared, True
        if insist or self._stopping_for or "due" in votes:
            with board.showing(board.Activity.SAVING), record.Spending(record.Phase.SAVING):
                self.folder.stage(vetted)
                self._receipt.stage(step)
            self._staged_step = step
            return True
        if is_first:  # After the first step, when the optimizer has its state.
            self.folder.prepare(contents)
        if "spare" in votes:
            self.keep_spare(contents, is_sure=False)
        return False

    def keep_spare(self, contents: Callable[[], Contents], *, is_sure: bool = True) -> None:
        started = perf_counter()
        with board.showing(board.Activity.SAVING), record.Spending(record.Phase.SAVING):
            self.folder.stage_spare(contents)
        self._next_spare_at = started + _TRAINING_PER_SPARE * (perf_counter() - started)
        if is_sure:
            self.folder.commit()

    def commit(self, *, is_last: bool = False) -> None:
        """Writes what is staged. If that was to obey a signal, the script ends soon."""
        step, self._staged_step = self._staged_step, None
        self.folder.commit()
        if step is None:
            return
        self._receipt.commit()
        self.count_from(step)
        record.event("checkpoint", step=step, path=self.folder.path)
        self._is_saved_to_stop = bool(self._stopping_for)
        if is_last or self._is_slow:
            self.stop_if_asked(step, at_once=True)

    def stop_if_asked(self, step: int, *, at_once: bool) -> None:
        """Ends a script that has saved for a signal, once the checkpoint has a receipt."""
        if self._is_saved_to_stop and (at_once or step >= self.saved_step + _STEPS_FOR_A_RECEIPT):
            self.stop.ignore()
            self.wait()
            saved = f"saved step {self.saved_step}"
            note(f"{self._stopping_for}: {saved}; start the script again to continue")
            raise SystemExit(os.EX_TEMPFAIL)

    def save_on_leaving(self, contents: Callable[[], Contents]) -> None:
        """Runs as an iterator is dropped, where Python ignores errors. They wait for `close`."""
        self._receipt.stop_noting()
        try:
            self.put_off()
            with board.showing(board.Activity.SAVING), record.Spending(record.Phase.SAVING):
                self.folder.stage(lambda: self.folder.with_way_back(contents()))
            self.folder.commit()
            self.wait()
        except AbreastError as error:  # A lost worker is met again at the next exchange.
            self._failure = error if isinstance(error, CheckpointError) else None
        else:
            self.count_from(contents().step)
            record.event("checkpoint", step=self.saved_step, path=self.folder.path)

    def count_from(self, step: int) -> None:
        """`step` has just been saved or restored."""
        self.schedule.saved(step)
        self.saved_step = step

    def put_off(self, *, unless_last: bool = False) -> None:
        """Drops what is staged. The save is still due at the next boundary."""
        self._ends_pass = unless_last and self._staged_step is not None
        if not self._ends_pass:
            self._staged_step = None
            self.folder.unstage()

    def wait(self) -> None:
        with board.showing(board.Activity.SAVING):
            self.folder.wait()

    def rescue(self, contents: Contents) -> Path | None:
        with board.showing(board.Activity.SAVING):
            path = self.folder.rescue(contents)
        record.event("checkpoint", step=contents.step, path=self.folder.path)
        return path

    def close(self, *, has_failed: bool) -> None:
        """Finishes the last save, even one that is only staged, and unlocks the folder."""
        self.stop.release()
        if has_failed and self._ends_pass:
            self.put_off()
        with board.showing(board.Activity.SAVING):
            self.folder.commit()
            self.folder.close()
        failure, self._failure = self._failure, None
        if failure:
            raise failure
