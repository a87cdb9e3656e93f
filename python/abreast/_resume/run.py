"""The object that `abreast.resume` returns."""

from collections.abc import Iterator, Mapping
from operator import index
from pathlib import Path
from types import FrameType
from typing import Any

from abreast import _record
from abreast._errors import AbreastError
from abreast._native.store import Schedule
from abreast._report import note
from abreast._resume.folder import Folder
from abreast._resume.loaders import Loaders
from abreast._resume.loop import Loop
from abreast._resume.objects import Objects
from abreast._resume.parts import Part
from abreast._resume.saver import Saver
from abreast._resume.state import RunState
from abreast._resume.team import Team


class Run:
    """A run that can stop between any two batches, and go on as if it had not."""

    def __init__(
        self,
        folder: Path,
        parts: Mapping[str, Part],
        loaders: Mapping[str, Any],
        schedule: Schedule,
        keep: int | None,
        frame: FrameType | None,
    ) -> None:
        team = Team()
        driver = "loader" if "loader" in loaders else next(iter(loaders), None)
        self._state = RunState(Objects(parts, frame), Loaders(team, frame))
        self._saver = Saver(Folder(folder, keep, team), schedule, team)
        self._loop = Loop(self._state, self._saver, team, driver)
        try:
            if driver:
                self._state.loaders.add(driver, loaders[driver], self._loop.drive)
            for name, loader in loaders.items():
                self._state.loaders.add(name, loader)
            self._state.loaders.adopt()
            self._resumed_from = self._restore(team)
        except BaseException:
            self._close()
            raise
        if driver:  # Otherwise only `epochs` has boundaries at which to obey.
            self._saver.stop.listen()

    @property
    def step(self) -> int:
        """How many batches have been trained on, over all starts. With no loader, epochs count."""
        return self._loop.step

    @property
    def resumed_from(self) -> Path | None:
        """The checkpoint that was restored, or None after a fresh start."""
        return self._resumed_from

    def epochs(self, count: int) -> Iterator[int]:
        """Like `range(count)`, from the epoch that the run is in. The last one ends with a save."""
        return self._loop.epochs(index(count))

    def _restore(self, team: Team) -> Path | None:
        saved = self._saver.folder.open()
        if saved is None:
            return None
        team.together(lambda: self._state.restore(saved), "restoring the checkpoint")
        self._loop.start_from(saved.step, saved.epoch)
        epoch = "" if saved.epoch is None else f", epoch {saved.epoch}"
        note(f"resumed from `{saved.path}` at step {saved.step}{epoch}")
        _record.event("resumed", step=saved.step, path=saved.path)
        return saved.path

    def _rescue(self) -> Path | None:
        self._saver.stop.ignore()
        try:
            contents = self._loop.held and self._loop.held()
            return self._saver.rescue(contents) if contents else None
        except AbreastError as error:  # The loss of a worker is what the user must hear of.
            note(f"the last step could not be saved: {error}")
            return None
        finally:
            self._close()

    def _tell_unsaved(self) -> None:
        if self.step > (saved := self._saver.saved_step):
            note(
                f"stopped at step {self.step}, and the next start goes on from step {saved}; "
                "unlike Ctrl-C, SIGTERM (`kill PID`) saves before it stops"
            )

    def _close(self) -> None:
        if self._state.objects.weights.updates and not self._loop.has_run:
            note("no checkpoint was saved, as training used neither `run.epochs` nor the `loader`")
        self._loop.closed, self._loop.held = True, None
        self._state.loaders.release()
        self._state.objects.release()
        self._saver.close()

    def _abandon(self) -> None:
        """In a forked child, which must neither save, nor hold the lock, nor swallow SIGTERM."""
        self._loop.closed = True
        self._saver.folder.abandon()
        self._saver.stop.release()
