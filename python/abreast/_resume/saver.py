"""Decides at each boundary, alike on all workers, whether to save and whether to stop."""

import os
from collections.abc import Callable
from pathlib import Path

from abreast import _board, _record
from abreast._native.store import Schedule
from abreast._report import note
from abreast._resume.folder import Contents, Folder
from abreast._resume.stop import StopRequest
from abreast._resume.team import Team


class Saver:
    def __init__(self, folder: Folder, schedule: Schedule, team: Team) -> None:
        self.folder, self.schedule, self.stop = folder, schedule, StopRequest()
        self._team = team
        self._staged_step: int | None = None
        self._stopping_for: str | None = None
        self._prepared = False
        self.saved_step = 0

    def stage_if_due(self, step: int, contents: Callable[[], Contents], *, insist: bool) -> None:
        """The clock is the lead's, and a signal may have reached any one worker."""

        def vote() -> str | None:
            self.folder.check()
            if self.stop.signal is not None:
                return self.stop.signal.name
            return "due" if self._team.leads and self.schedule.is_due(step) else None

        self._staged_step = None
        votes = self._team.together(vote, "deciding whether to save a checkpoint")
        self._stopping_for = next((vote for vote in votes if vote.startswith("SIG")), None)
        if insist or any(votes):
            with _board.showing(_board.Activity.SAVING), _record.Spending(_record.Phase.SAVING):
                self.folder.stage(contents)
            self._staged_step = step
        elif not self._prepared:  # After the first step, when the optimizer has its state.
            self.folder.prepare(contents)
        self._prepared = True

    def commit(self) -> None:
        """Writes what is staged. If that was to obey a signal, ends the script."""
        step, self._staged_step = self._staged_step, None
        if step is None:
            return
        self.folder.commit()
        self.count_from(step)
        _record.event("checkpoint", step=step, path=self.folder.path)
        if self._stopping_for:
            self.stop.ignore()
            self.wait()
            note(f"{self._stopping_for}: saved step {step}; start the script again to continue")
            raise SystemExit(os.EX_TEMPFAIL)

    def count_from(self, step: int) -> None:
        """`step` has just been saved or restored."""
        self.schedule.saved(step)
        self.saved_step = step

    def put_off(self) -> None:
        """Drops what is staged. The save is still due at the next boundary."""
        self._staged_step = None
        self.folder.unstage()

    def wait(self) -> None:
        with _board.showing(_board.Activity.SAVING):
            self.folder.wait()

    def rescue(self, contents: Contents) -> Path | None:
        with _board.showing(_board.Activity.SAVING):
            path = self.folder.rescue(contents)
        _record.event("checkpoint", step=contents.step, path=self.folder.path)
        return path

    def close(self) -> None:
        """Finishes the last save, even one that is only staged, and unlocks the folder."""
        self.stop.release()
        with _board.showing(_board.Activity.SAVING):
            self.folder.commit()
            self.folder.close()
