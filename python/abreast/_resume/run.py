"""The object that `abreast.resume` returns."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from operator import index
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

from abreast._errors import AbreastError, WorkerLost
from abreast._native.store import PROGRESS, Schedule
from abreast._resume import source
from abreast._resume.checks import intent, origin
from abreast._resume.checks.overruns import Overruns
from abreast._resume.checks.receipt import Receipt, checks_a_step
from abreast._resume.epochs import Epochs
from abreast._resume.folder import Folder
from abreast._resume.loaders import Loaders
from abreast._resume.loop import Loop
from abreast._resume.objects import Objects
from abreast._resume.parts import Part
from abreast._resume.saver import Saver
from abreast._resume.state import RunState
from abreast._resume.team import Team
from abreast._resume.values import lift
from abreast._resume.winding import Wrapped
from abreast._runtime import record
from abreast._runtime.place import place
from abreast._runtime.report import note

T = TypeVar("T")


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
        source.read_anew()
        driver = "loader" if "loader" in loaders else next(iter(loaders), None)
        fronts = {name: getattr(each, "_abreast_original", each) for name, each in loaders.items()}
        settings, began = intent.settings(frame, fronts), origin.take(frame, fronts)
        objects = Objects(parts, frame)
        self._state = RunState(objects, Loaders(team, frame, objects.weights.activity), began)
        files = Folder(folder, keep, team)
        self._receipt = Receipt(self._state, settings, files.note if team.leads else None)
        self._saver = Saver(files, schedule, team, self._receipt)
        overruns = Overruns([self, *(part.value for part in parts.values())], frame)
        self._loop = Loop(self._state, self._saver, team, driver, self._receipt, overruns)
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
        """Like `range(count)`, from the epoch that the run is in.

        The last epoch ends with a save, and so does a `break`. With no loader each epoch is a
        step, so `for step in run.epochs(100_000)` is a loop over steps.
        """
        return Epochs(self._loop, index(count))

    def batches(self, iterable: Iterable[T]) -> Wrapped[T]:
        """The items of `iterable`, from where the run is. Each is a step, and saves come between.

        It winds anything to its place: `zip`, `islice`, `cycle`, a generator that counts or reads
        ahead. Make all of that inside the call, at each pass.
        """
        if not (isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__")):
            raise TypeError(
                f"`run.batches` needs something to loop over, and got a {type(iterable).__name__}; "
                "write `for batch in run.batches(loader)`"
            )
        return Wrapped(iterable, self._loop.follow)

    def _restore(self, team: Team) -> Path | None:
        # The launcher may start the script again only while it has trained nothing.
        request, place().seed_request = place().seed_request, None
        saved = self._saver.folder.open()
        if saved is None:
            return None
        team.together(lambda: self._state.restore(saved, request), "restoring the checkpoint")
        entries = lift(saved.receipt)
        self._receipt.expect(entries)
        self._loop.start_from(saved.step, saved.epoch)
        epoch = "" if saved.epoch is None else f", epoch {saved.epoch}"
        is_checked = checks_a_step(entries) or PROGRESS not in saved.objects
        unchecked = "" if is_checked else "; unchecked, as it has no receipt of the steps after it"
        note(f"resumed from `{saved.path}` at step {saved.step}{epoch}{unchecked}")
        record.event("resumed", step=saved.step, path=saved.path)
        return saved.path

    def _rescue(self) -> Path | None:
        self._saver.stop.ignore()
        try:
            with suppress(WorkerLost):  # The lost worker owned some of an optimizer's state.
                if contents := self._loop.held and self._loop.held():
                    return self._saver.rescue(contents) if contents.step else None
            spare = self._saver.folder.spare
            return self._saver.rescue(spare) if spare and spare.step else None
        except AbreastError as error:  # The loss of a worker is what the user must hear of.
            note(f"the last step could not be saved: {error}")
            return None
        finally:
            self._close(has_failed=True)

    def _tell_unsaved(self) -> None:
        if self.step > (saved := self._saver.saved_step):
            note(
                f"stopped at step {self.step}, and the next start goes on from step {saved}; "
                "unlike Ctrl-C, SIGTERM (`kill PID`) saves before it stops"
            )

    def _close(self, *, has_failed: bool = False) -> None:
        if self._state.objects.weights.updates and not self._loop.has_run:
            note(
                "no checkpoint was saved, as training used neither `run.epochs`, `run.batches` nor "
                "the `loader`"
            )
        self._loop.closed, self._loop.held = True, None
        self._state.loaders.release()
        self._state.objects.release()
        self._saver.close(has_failed=has_failed)

    def _abandon(self) -> None:
        """In a forked child, which must neither save, nor hold the lock, nor swallow SIGTERM."""
        self._loop.closed = True
        self._saver.folder.abandon()
        self._saver.stop.release()
