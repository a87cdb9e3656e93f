"""Follows a script through its epochs and batches, and finds the boundaries between its steps.

At a *boundary* no step is under way: the script asks its loader for the next batch, or `epochs` for
the next epoch. State is saved only there. A save that falls due after the last batch of a pass
waits for the next boundary, so that a resumed script does not meet an empty loop.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from abreast import _board
from abreast._errors import CheckpointError
from abreast._place import is_alone
from abreast._report import note
from abreast._resume import counters
from abreast._resume.folder import Contents
from abreast._resume.loaders import Batches
from abreast._resume.saver import Saver
from abreast._resume.state import MidPass, Place, RunState
from abreast._resume.team import Team


@dataclass(eq=False)
class Lap:
    """One pass over the run's loader, as the script goes through it."""

    skip_before: list[bool]
    batches: int = 0
    steps: int = 0
    in_step: bool = False
    started: bool = False
    ended: bool = False
    iterator: weakref.ref[Batches] | None = None

    def is_under_way(self) -> bool:
        return self.batches > 1 and not self.ended and bool(self.iterator and self.iterator())


class Loop:
    def __init__(self, state: RunState, saver: Saver, team: Team, loader: str | None) -> None:
        self.step = self.epoch = 0
        self.held: Callable[[], Contents | None] | None = None
        """The last boundary, for a worker that has lost another."""
        self.closed = self.has_run = False
        self._state, self._saver, self._team, self._loader = state, saver, team, loader
        self._thread = threading.get_ident()
        self._set_up = self._counts_epochs = self._in_epoch = self._passes_span_epochs = False
        self._laps: list[Lap] = []

    def start_from(self, step: int, epoch: int | None) -> None:
        self.step, self.epoch, self._counts_epochs = step, epoch or 0, epoch is not None
        self._saver.count_from(step)
        if not (place := self._state.awaited):
            return
        self._passes_span_epochs = place["passes_span_epochs"]
        if epoch is None and self._loader is None:
            self._state.enter()  # There is no loop to wait for.
        elif epoch is None:
            self._state.keep_objects()  # Nothing will tell where the script's own epoch begins.

    def epochs(self, count: int) -> Iterator[int]:
        self._check_open()
        if not self._set_up:
            self._set_up = True
            self._state.objects.weights.note_switches()
        place = self._state.awaited
        if place and self.epoch + bool(place["mid_pass"]) > count:
            self._state.keep_objects()  # The checkpoint is from a later loop of the script.
            return
        self._counts_epochs = self.has_run = True
        self._saver.stop.listen()
        try:
            self._state.loaders.set_epoch(self.epoch)
            self._state.enter()
            while self.epoch < count:
                self._laps, self._in_epoch = [], True
                self._state.begin_epoch(self._loader)
                yield self.epoch
                self._end_epoch(last=self.epoch + 1 == count)
        finally:
            self._in_epoch = False
            self._saver.stop.release()

    def _check_open(self) -> None:
        if self.closed:
            raise CheckpointError(
                "a later call of `abreast.resume` has ended this run\n"
                "hint: pass all objects to one call, and use the run that it returns"
            )

    def _end_epoch(self, last: bool) -> None:
        self._check_open()
        self._in_epoch = False
        self._state.give_up_waiting()
        self._leave(self._laps)
        if not any(lap.steps for lap in self._laps):
            self.step += 1
        self.epoch += 1
        self._state.loaders.set_epoch(self.epoch)
        self._hold(None)
        if self._state.loaders.share():
            self._hold(None)
        self._stage_if_due(None, insist=last)
        self._saver.commit()
        if last:
            self._saver.wait()

    def drive(self, begin: Callable[[], Batches]) -> Iterator[Any]:
        """Stands in for `iter(loader)`."""
        outside_the_loop = self._counts_epochs and not self._in_epoch
        if outside_the_loop or self._passes_span_epochs or is_alone():
            return begin()
        if not torch.is_grad_enabled():  # An evaluation on the training data.
            return begin()
        if not self._counts_epochs:
            # Of its earlier passes, a script repeats only those from before training began.
            self._leave([lap for lap in self._laps if not lap.is_under_way()])
            self._laps = [lap for lap in self._laps if not lap.steps or lap.is_under_way()]
        earlier = [lap for lap in self._laps if self._counts_epochs or not lap.steps]
        lap = Lap(skip_before=[each.ended and each.steps > 0 for each in earlier])
        self._laps.append(lap)

        place = self._state.awaited
        mid_pass = place["mid_pass"] if place else None
        if mid_pass and len(earlier) < len(mid_pass["skip_before"]):
            if not mid_pass["skip_before"][len(earlier)]:
                return begin()
            lap.ended, lap.steps = True, 1
            return iter(())
        if place:
            self._state.enter()
        if mid_pass and self._loader:
            self._state.reopen_pass(self._loader)
            lap.batches = lap.steps = mid_pass["batches"]

        self._state.loaders.adopt()
        self._state.find_generators()
        batches = begin()
        lap.iterator = weakref.ref(batches)
        self._state.loaders.first_zipped_with(batches).before = partial(self._arrive, lap)
        batches.after = partial(self._depart, lap)
        counters.warn_of_cycle()
        return batches

    def _arrive(self, lap: Lap) -> None:
        """The script asks for a batch."""
        if not self._is_followed(lap):
            return
        if not lap.started:
            others = [other for other in self._laps if other is not lap]
            if any(other.is_under_way() for other in others):
                self._laps.remove(lap)  # A pass inside a step of another.
                return
            lap.started = self.has_run = True
            self._leave(others)
            self._state.rejoin()
            if lap.batches and lap.iterator:
                counters.wind_forward(lap.iterator(), lap.batches)
        self._finish_step(lap)
        if not (lap.batches if self._counts_epochs else self.step):
            return  # The epoch's own boundary has only just passed, or training has not begun.

        assert self._loader is not None
        mid_pass = MidPass(loader=self._loader, batches=lap.batches, skip_before=lap.skip_before)
        self._hold(mid_pass)
        length = self._state.loaders.length(self._loader)
        if not (self._counts_epochs and lap.batches == length):
            self._stage_if_due(mid_pass)
        if length is not None and lap.batches < length:  # A stream must first show that it goes on.
            self._saver.commit()

    def _depart(self, lap: Lap, ended: bool) -> None:
        """The script gets its batch, or learns that there are no more."""
        if not self._is_followed(lap):
            return
        if ended:
            lap.ended = True
            if self._counts_epochs:  # Otherwise no boundary may follow, and the exit commits it.
                self._saver.put_off()
        else:
            self._saver.commit()
            lap.batches, lap.in_step = lap.batches + 1, True

    def _is_followed(self, lap: Lap) -> bool:
        if self.closed or lap.ended or is_alone():
            return False
        if lap not in self._laps:
            if self._in_epoch and lap.started and not self._passes_span_epochs:
                # The script counts an epoch's batches itself, and would begin again at zero.
                self._passes_span_epochs, self._laps = True, []
                note("a pass over the loader spans epochs, so saves come only between epochs")
            return False
        if threading.get_ident() != self._thread:
            note("another thread reads the loader, so saves come only between epochs")
            return False
        return self._in_epoch or not self._counts_epochs

    def _finish_step(self, lap: Lap) -> None:
        # With no epochs to mark the start of training, a pass may be for the data's mean and scale.
        if lap.in_step and (
            self._counts_epochs or self.step or not self._state.objects.weights.untrained()
        ):
            self.step += 1
            lap.steps += 1
        lap.in_step = False

    def _leave(self, laps: list[Lap]) -> None:
        """The script has gone on without asking for more. A look at one batch was no step."""
        for lap in laps:
            if lap.batches > 1:
                self._finish_step(lap)

    def _where(self, mid_pass: MidPass | None) -> tuple[int, int | None, Place]:
        place = Place(mid_pass=mid_pass, passes_span_epochs=self._passes_span_epochs)
        return self.step, self.epoch if self._counts_epochs else None, place

    def _hold(self, mid_pass: MidPass | None) -> None:
        _board.show_step(self.step)
        if self._team.has_others:
            self.held = self._state.hold(*self._where(mid_pass))

    def _stage_if_due(self, mid_pass: MidPass | None, *, insist: bool = False) -> None:
        contents = partial(self._state.gather, *self._where(mid_pass))
        self._saver.stage_if_due(self.step, contents, insist=insist)
