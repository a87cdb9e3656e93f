"""A run's folder of checkpoints. The lead holds its lock and writes; all learn the result."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, strided
from torch.nn.parameter import is_lazy

from abreast._native import store
from abreast._resume.staging import Staging
from abreast._resume.team import Team
from abreast._resume.values import lower
from abreast._runtime.report import note
from abreast._values.nested import leaves

_RESCUE_PATIENCE_SECONDS = 600.0
_WORTH_RESERVING_BYTES = 64 << 20


class Contents(NamedTuple):
    step: int
    epoch: int | None
    objects: dict[str, Any]


class Folder:
    def __init__(self, path: Path, keep: int | None, team: Team) -> None:
        self.path, self._keep, self._team = path, keep, team
        self._writer: store.Writer | None = None
        self._staging = Staging()
        self._staged: Contents | None = None
        self._newest: Path | None = None
        self.spare: Contents | None = None
        """A copy of a boundary that is later than the newest checkpoint."""
        self._spare_staging = Staging()
        self._staged_spare: Contents | None = None

    @property
    def spare_bytes(self) -> int:
        return self._spare_staging.bytes

    def open(self) -> store.Saved | None:
        """The newest good checkpoint, the same on all workers."""
        saved = None

        def find() -> str | None:
            nonlocal saved
            if self._team.leads:
                self._writer, saved, notes = store.open(self.path, self._keep)
                for line in notes:
                    note(line)
            return str(saved.path) if saved else None

        def read() -> None:
            nonlocal saved
            saved = saved or store.load(Path(found))

        if found := self._team.together(find, "opening the checkpoints")[0]:
            self._team.together(read, "reading the checkpoint")
            self._newest = Path(found)
        return saved

    def check(self) -> None:
        """Raises, on this worker only, if the save in the background has failed."""
        if self._writer:
            self._newest = self._writer.poll() or self._newest

    def note(self, entry: dict[str, Any]) -> None:
        """Adds to the receipt of the last save."""
        if self._writer:
            self._writer.note(lower(entry, "the receipt", lambda _: None))

    def _finish(self) -> None:
        if self._writer:
            self._newest = self._writer.wait() or self._newest

    def prepare(self, contents: Callable[[], Contents]) -> None:
        """Spares the first save the wait for fresh memory. It reads sizes, and no values."""
        if self._writer:
            tensors = (leaf for leaf in leaves(contents().objects) if isinstance(leaf, Tensor))
            sizes = [t.nbytes for t in tensors if not is_lazy(t) and t.layout is strided]
            if sum(sizes) >= _WORTH_RESERVING_BYTES:
                self._staging.reserve(sizes)

    def stage(self, contents: Callable[[], Contents]) -> None:
        """Copies the state, which is the only part of a save that training waits for."""

        def copy() -> None:
            self._staged = None
            self._finish()
            if self._writer:
                self._staged = _copy(contents(), self._staging)

        self._together(copy, "saving a checkpoint")

    def stage_spare(self, contents: Callable[[], Contents]) -> None:
        """Copies the state to keep it. Of two workers, one outlives the loss of any."""

        def copy() -> None:
            self.spare = None
            if self._team.is_among_first(2):
                self._staged_spare = _copy(contents(), self._spare_staging)

        self._together(copy, "keeping a copy of the state")

    def _together(self, copy: Callable[[], None], tag: str) -> None:
        # Not all workers read the state, and reading a tensor that is split takes them all.
        if self._team.has_others:
            from abreast._engine import join_held  # One worker never pays for this import.

            join_held()
        self._team.together(copy, tag)

    def with_way_back(self, contents: Contents) -> Contents:
        """Adds the last boundary that is known, to a state that is not at one."""
        back = self.spare._asdict() if self.spare else None
        if back is None and self._newest:
            saved = store.load(self._newest)
            whole = Contents(saved.step, saved.epoch, saved.objects)._asdict()
            back = saved.objects.get(store.PROGRESS, {}).get("back", whole)
        progress = {**contents.objects[store.PROGRESS], "back": back}
        return contents._replace(objects={**contents.objects, store.PROGRESS: progress})

    def unstage(self) -> None:
        self._staged = self._staged_spare = None

    def commit(self) -> None:
        """Starts to write what was staged."""
        staged, self.spare = self._staged, self._staged_spare or self.spare
        self.unstage()
        if self._writer and staged:
            self._writer.save(*staged)
            self.spare = None

    def wait(self) -> None:
        """Returns once all that was committed is on the disk."""
        self._team.together(self._finish, "finishing a checkpoint")

    def rescue(self, contents: Contents) -> Path | None:
        """Saves with no help from the others, unless one of them has got further.

        The survivors take the lock in turn, so it does not matter which worker was lost.
        """
        self.close()
        self._writer, newest, _ = store.open(self.path, self._keep, _RESCUE_PATIENCE_SECONDS)
        try:
            if newest and (newest.step, newest.epoch or 0) >= (contents.step, contents.epoch or 0):
                return newest.path
            self._writer.save(*_copy(contents, self._staging))
            return self._writer.wait()
        finally:
            self.close()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def abandon(self) -> None:
        """Lets go of the lock in a forked child, which could otherwise hold it past the run."""
        writer, self._writer = self._writer, None
        if writer and (lock := writer.abandon()) is not None:
            os.close(lock)


def _copy(contents: Contents, staging: Staging) -> Contents:
    staging.reset()
    copies = {name: lower(state, name, staging.copy) for name, state in contents.objects.items()}
    return contents._replace(objects=copies)
