"""A run's folder of checkpoints. The lead holds its lock and writes; all learn the result."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, strided
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

from abreast._native import store
from abreast._report import note
from abreast._resume.staging import Staging
from abreast._resume.team import Team
from abreast._resume.values import lower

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
        return saved

    def check(self) -> None:
        """Raises, on this worker only, if the save in the background has failed."""
        if self._writer:
            self._writer.poll()

    def prepare(self, contents: Callable[[], Contents]) -> None:
        """Spares the first save the wait for fresh memory. It reads sizes, and no values."""
        if self._writer:
            tensors = (leaf for leaf in tree_leaves(contents().objects) if isinstance(leaf, Tensor))
            sizes = [t.nbytes for t in tensors if not is_lazy(t) and t.layout is strided]
            if sum(sizes) >= _WORTH_RESERVING_BYTES:
                self._staging.reserve(sizes)

    def stage(self, contents: Callable[[], Contents]) -> None:
        """Copies the state, which is the only part of a save that training waits for."""
        # Only the lead reads the state, and reading a tensor that is split takes all workers.
        if self._team.has_others:
            from abreast._engine import join_held  # One worker never pays for this import.

            join_held()

        def copy() -> None:
            if self._writer:
                self._staged = None
                self._writer.wait()
                self._staged = self._copy(contents())

        self._team.together(copy, "saving a checkpoint")

    def _copy(self, contents: Contents) -> Contents:
        self._staging.reset()
        objects = contents.objects.items()
        copies = {name: lower(state, name, self._staging.copy) for name, state in objects}
        return contents._replace(objects=copies)

    def unstage(self) -> None:
        self._staged = None

    def commit(self) -> None:
        """Starts to write what was staged."""
        staged, self._staged = self._staged, None
        if self._writer and staged:
            self._writer.save(*staged)

    def wait(self) -> None:
        """Returns once all that was committed is on the disk."""

        def finish() -> None:
            if self._writer:
                self._writer.wait()

        self._team.together(finish, "finishing a checkpoint")

    def rescue(self, contents: Contents) -> Path | None:
        """Saves with no help from the others, unless one of them has got further.

        The survivors take the lock in turn, so it does not matter which worker was lost.
        """
        self.close()
        self._writer, newest, _ = store.open(self.path, self._keep, _RESCUE_PATIENCE_SECONDS)
        try:
            if newest and (newest.step, newest.epoch or 0) >= (contents.step, contents.epoch or 0):
                return newest.path
            self._writer.save(*self._copy(contents))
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
