"""Follows a script through its epochs and batches, and finds the boundaries between its steps.

At a *boundary* no step is under way: the script asks for the next batch, or `epochs` for the next
epoch. A run goes on only from there, and never from behind the last batch of a pass, where a
resumed script would meet an empty loop. So a save that falls due there waits for the next boundary.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from abreast._errors import CheckpointError
from abreast._resume import counters
from abreast._resume.checks import WRAP_IT, warn
from abreast._resume.checks.overruns import Limits, Overruns
from abreast._resume.checks.reading import Reading
from abreast._resume.checks.receipt import Receipt
from abreast._resume.folder import Contents
from abreast._resume.loaders import Batches
from abreast._resume.saver import Saver, Spare
from abreast._resume.state import MidPass, Place, RunState
from abreast._resume.team import Team
from abreast._resume.winding import Winder
from abreast._runtime import board
from abreast._runtime.place import is_alone
from abreast._runtime.report import note

Held = Callable[[], Contents | None]


@dataclass(eq=False)
class Lap:
    """One pass over the run's loader, or over `run.batches`, as the script goes through it."""

    skip_before: list[bool]
    batches: int = 0
    steps: int = 0
    in_step: bool = False
    started: bool = False
    ended: bool = False
    is_part_of_next: bool = False
    activity: object = None
    length: int | None = None
    iterator: weakref.ref[Batches] | None = None
    winder: weakref.ref[Winder] | None = None
    limits: Limits = field(default_factory=dict)

    def is_under_way(self) -> bool:
        return self.batches > 1 and not self.ended and bool(self.iterator and self.iterator())


class Loop:
    def __init__(
        self,
        state: RunState,
        saver: Saver,
        team: Team,
        loader: str | None,
        receipt: Receipt,
        overruns: Overruns,
    ) -> None:
        self.step = self.epoch = 0
        self.held: Held | None = None
        """The last boundary, for a worker that has lost another."""
        self.closed = self.has_run = False
        self._state, self._saver, self._team, self._loader = state, saver, team, loader
        self._receipt, self._overruns, self._passes = receipt, overruns, overruns.passes
        self._reading = Reading(state.objects.weights)
        self._thread = threading.get_ident()
        self._set_up = self._counts_epochs = self._in_epoch = self._passes_span_epochs = False
        self._may_leave = False
        self._laps: list[Lap] = []
        self._held_if_more: Held | None = None
        self._last_length: int | None = None
        self._updates_at_batch = self._updates_at_save = 0

    def start_from(self, step: int, epoch: int | None) -> None:
        self.step, self.epoch, self._counts_epochs = step, epoch or 0, epoch is not None
        self._saver.count_from(step)
        if not (place := self._state.awaited):
            return
        self._passes_span_epochs = place["passes_span_epochs"]
        if epoch is None and not place["mid_pass"]:
            self._enter()  # There is no loop to wait for.
        elif epoch is None:
            self._state.keep_objects()  # Nothing will tell where the script's own epoch begins.

    def epochs(self, count: int) -> Iterator[int]:
        self._check_open()
        if not self._set_up:
            self._set_up = True
            self._state.end_set_up()
        if back := self._state.way_back:
            if (back.epoch or 0) >= count:
                return
            self._state.go_back()
            self.start_from(back.step, back.epoch)
        place = self._state.awaited
        if place and self.epoch + bool(place["mid_pass"]) > count:
            self._state.keep_objects()  # The checkpoint is from a later loop of the script.
            return
        self._counts_epochs = self.has_run = True
        try:
            self._saver.stop.listen()
            self._state.loaders.set_epoch(self.epoch)
            self._enter()
            if self._may_leave and not self.step and self.epoch < count:
                self._saver.keep_spare(partial(self._state.gather, *self._where(None)))
            while self.epoch < count:
                self._laps, self._in_epoch = [], True
                self._state.begin_epoch(self._loader)
                yield self.epoch
                self._end_epoch(last=self.epoch + 1 == count)
        finally:
            self.pause()

    def expect_loop(self, *, may_leave: bool) -> None:
        """A loop over `epochs` asks for its first."""
        self._may_leave = may_leave

    def pause(self) -> None:
        """The script has left its loop over the epochs."""
        if not self.closed:
            self._in_epoch = False
            self._saver.stop.release()

    def leave(self) -> None:
        """The script leaves an epoch by `break` or `return`.

        Only the script knows whether it would again. So beside the state as it is, the checkpoint
        holds a recent boundary, from which a new start comes to the same decision.
        """
        if self.closed or not self._in_epoch or is_alone() or self._state.awaited:
            return
        updates = self._state.objects.weights.updates
        for lap in self._laps:
            if updates != self._updates_at_batch:
                self._finish_step(lap)
        if not self._laps and updates != self._updates_at_batch:
            self.step += 1
        self._passes.judge(is_last=True)
        is_mid_pass = any(lap.in_step for lap in self._laps)
        if (
            self.step > self._saver.saved_step
            or updates != self._updates_at_save
            or not is_mid_pass
        ):
            self._saver.save_on_leaving(partial(self._state.gather, *self._where(None)))

    def _enter(self) -> None:
        place = self._state.awaited
        self._state.enter()
        if place and not self._state.awaited:
            self._rejoined(place)

    def _rejoined(self, place: Place, batches: Batches | None = None) -> None:
        mid_pass = place["mid_pass"]
        skipped = mid_pass["batches"] if mid_pass and not mid_pass.get("wound") else 0
        self._passes.rejoin(
            place.get("pass_lengths", []), 0 if self._receipt.meant else skipped, batches
        )
        self._overruns.rejoin(mid_pass.get("limits", {}) if mid_pass else {}, skipped)
        self._receipt.rejoin(self.step)

    def _check_open(self) -> None:
        if self.closed:
            raise CheckpointError(
                "a later call of `abreast.resume` has ended this run\n"
                "hint: pass all objects to one call, and use the run that it returns"
            )

    def _end_epoch(self, last: bool) -> None:
        self._check_open()
        self._in_epoch = False
        self._saver.stop.listen()
        self._state.give_up_waiting()
        self._leave(self._laps)
        trained = [lap for lap in self._laps if lap.steps]
        if not trained:
            self.step += 1
        self._overruns.end_epoch()
        self._passes.judge(is_last=last)
        self.epoch += 1
        self._updates_at_batch = self._state.objects.weights.updates
        self._state.loaders.set_epoch(self.epoch)
        self._receipt.see("boundary", self.step)
        self._saver.stop_if_asked(self.step, at_once=last or bool(trained))
        self.held = self._hold(None)
        if self._state.loaders.share():
            self.held = self._hold(None)
        is_one_step = self._team.has_others and self._last_length == 1
        self._stage_if_due(None, Spare.IF_CHEAP if self._may_leave or is_one_step else None, last)
        self._saver.commit(is_last=last)
        if last:
            self._saver.wait()

    def _is_outside(self) -> bool:
        """Whether a pass that begins here is none of the loop's steps."""
        is_evaluation = not torch.is_grad_enabled()
        outside_the_loop = self._counts_epochs and not self._in_epoch
        if outside_the_loop or is_evaluation or self._passes_span_epochs or self.closed:
            return True
        return is_alone() or self._state.loaders.is_read_through

    def _new_lap(self) -> tuple[Lap, bool | None]:
        """Also says, of a pass before the checkpoint's, whether it is skipped or else repeated."""
        if not self._counts_epochs:
            # Of its earlier passes, a script repeats only those from before training began.
            self._leave([lap for lap in self._laps if not lap.is_under_way()])
            self._laps = [lap for lap in self._laps if not lap.steps or lap.is_under_way()]
        earlier = [lap for lap in self._laps if self._counts_epochs or not lap.steps]
        lap = Lap(skip_before=[each.ended and each.steps > 0 for each in earlier])
        self._laps.append(lap)
        mid_pass = self._state.awaited_pass
        if not mid_pass or len(earlier) >= len(mid_pass["skip_before"]):
            if self._state.awaited:
                self._enter()
            self._state.loaders.adopt()
            self._state.find_generators()
            return lap, None
        if is_skipped := mid_pass["skip_before"][len(earlier)]:
            lap.ended, lap.steps = True, 1
        return lap, is_skipped

    def drive(self, begin: Callable[[], Batches]) -> Iterator[Any]:
        """Stands in for `iter(loader)`."""
        is_wound = any(lap.winder and lap.winder() and not lap.ended for lap in self._laps)
        if self._is_outside() or (is_wound and threading.get_ident() != self._thread):
            return begin()
        assert self._loader is not None
        lap, is_skipped = self._new_lap()
        if is_skipped is not None:
            batches = Batches("", (), iter(())) if is_skipped else begin()
            batches.before = partial(setattr, lap, "started", True)
            return batches
        if (mid_pass := self._state.awaited_pass) and not mid_pass.get("wound"):
            self._state.reopen_pass(self._loader)
            lap.batches = lap.steps = mid_pass["batches"]

        batches = begin()
        lap.iterator, lap.length = weakref.ref(batches), self._state.loaders.length(self._loader)
        self._state.loaders.first_zipped_with(batches).before = partial(self._arrive, lap)
        batches.after = partial(self._depart, lap)
        return batches

    def follow(self, source: Iterator[Any]) -> Iterator[Any]:
        """Begins a pass of `run.batches`."""
        mid_pass = self._state.awaited_pass
        is_bare = mid_pass and not mid_pass.get("wound")  # Saved before the script was wrapped.
        if self._is_outside() or is_bare:
            return source
        # What `source` has read while it was made, as a prefetcher does, were no steps.
        activity = self._state.objects.weights.activity()
        read = [
            lap for lap in self._laps if activity and lap.activity == activity and not lap.winder
        ]
        if any(lap.is_under_way() for lap in self._laps if lap not in read):
            return source
        # Nor is a pass a lap of its own that was only begun for it.
        kept = (lap for lap in self._laps if self._counts_epochs or not lap.is_part_of_next)
        self._laps = [lap for lap in kept if lap.started]
        for lap in read:
            self.step, lap.steps = self.step - lap.steps, 0
            lap.in_step, lap.ended, lap.is_part_of_next = False, True, True
        lap, is_skipped = self._new_lap()
        if is_skipped:
            lap.started = True
            return iter(())
        names = {self._loader} if self._loader and read else set()
        winder = Winder(source, self._state.loaders, self._state.generators, names)
        batches = Batches("", (), winder)
        if is_skipped is not None:
            lap.started = True
            return batches
        self._saver.stop.listen()
        lap.iterator, lap.winder = weakref.ref(batches), weakref.ref(winder)
        if type(source) is Batches and source.name:
            lap.length = self._state.loaders.length(source.name) if source.is_new else None
        batches.before, batches.after = partial(self._arrive, lap), partial(self._depart, lap)
        return batches

    def _start(self, lap: Lap) -> None:
        lap.started = self.has_run = True
        self._leave([other for other in self._laps if other is not lap])
        place, mid_pass = self._state.awaited, self._state.awaited_pass
        if mid_pass and (wound := mid_pass.get("wound")):
            lap.batches = lap.steps = mid_pass["batches"]
            winder = lap.winder and lap.winder()
            if winder and (found := winder.wind(wound, lap.batches)) < lap.batches:
                warn(f"`run.batches` had given {lap.batches} items, and now ends after {found}")
            self._state.catch_up(wound["replayed"] if winder else ())
        self._state.rejoin()
        self._reading.begin_pass(mid_pass and mid_pass.get("reading"))
        if place:
            batches = lap.iterator() if lap.iterator else None
            if batches and lap.batches:
                counters.wind_forward(batches, lap.batches)
            self._rejoined(place, batches)
        self._overruns.begin_pass()
        lap.limits, lap.activity = self._overruns.limits(), self._state.objects.weights.activity()

    def _arrive(self, lap: Lap) -> None:
        """The script asks for a batch."""
        if not self._is_followed(lap):
            return
        if not lap.started:
            if any(other.is_under_way() for other in self._laps if other is not lap):
                self._laps.remove(lap)  # A pass inside a step of another.
                return
            self._start(lap)
        self._finish_step(lap)
        self._reading.ask()
        if not (lap.batches if self._counts_epochs else self.step):
            return  # The epoch's own boundary has only just passed, or training has not begun.

        self._receipt.see("boundary", self.step)
        self._saver.stop_if_asked(self.step, at_once=lap.batches == lap.length)
        winder = lap.winder and lap.winder()
        mid_pass = MidPass(
            loader=self._loader or "",
            batches=lap.batches,
            skip_before=lap.skip_before,
            limits={**lap.limits, **self._overruns.limits()} if lap.limits else {},
            reading=self._reading.state(),
            wound=winder.state() if winder else None,
        )
        if lap.batches == lap.length:
            board.show_step(self.step)
            self.held = self._held_if_more = None
        else:
            self._held_if_more = self._hold(mid_pass)
            if self._reading.is_inside_step:
                self._held_if_more = None
            goes_on = lap.length or lap.batches < (self._last_length or 0)
            self.held = self._held_if_more if goes_on else None
        if not (self._counts_epochs and lap.batches == lap.length):
            self._stage_if_due(mid_pass, self._spare_for(lap))
        if (
            lap.length is not None and lap.batches < lap.length
        ):  # A stream must show that it goes on.
            self._saver.commit()

    def _spare_for(self, lap: Lap) -> Spare | None:
        """After the last step of a pass, the boundary before it is the one to go on from."""
        if not (self._may_leave or self._team.has_others) or lap.batches == lap.length:
            return None
        usual = self._last_length or (self._loader and self._state.loaders.length(self._loader))
        if lap.batches + 1 in (lap.length, usual):
            return Spare.BEFORE_LAST_STEP
        may_be_over = lap.length is None and lap.batches == usual
        return Spare.IF_CHEAP if (self._may_leave or not usual) and not may_be_over else None

    def _depart(self, lap: Lap, ended: bool, batch: Any) -> None:
        """The script gets its batch, or learns that there are no more."""
        if not self._is_followed(lap):
            return
        held, self._held_if_more = self._held_if_more, None
        if ended:
            lap.ended, self.held, self._last_length = True, None, lap.batches
            if lap.steps:
                self._passes.end(lap.batches, was_cut=False)
            self._saver.stop_if_asked(self.step, at_once=True)
            # Without epochs no boundary may follow, and then the exit commits the save.
            self._saver.put_off(unless_last=not self._counts_epochs)
            return
        self.held = held or self.held
        self._saver.commit()
        self._receipt.see("batch", self.step, self.epoch, batch)
        self._overruns.see_batch()
        self._passes.see_batch(lap.batches + 1)
        self._state.objects.schedulers.warn_if_stepped()
        self._updates_at_batch = self._state.objects.weights.updates
        if not lap.winder:
            self._reading.give()
        lap.batches, lap.in_step = lap.batches + 1, True

    def _is_followed(self, lap: Lap) -> bool:
        if self.closed or lap.ended or is_alone() or self._state.loaders.is_read_through:
            return False
        if lap not in self._laps:
            if self._in_epoch and lap.started and not self._passes_span_epochs:
                # The script counts an epoch's batches itself, and would begin again at zero.
                self._passes_span_epochs, self._laps = True, []
                note("a pass over the loader spans epochs, so saves come only between epochs")
            return False
        if threading.get_ident() != self._thread:
            note(f"another thread reads the loader, so saves come only between epochs; {WRAP_IT}")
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
            if lap.batches > 1 and lap.in_step:
                self._last_length = lap.batches
                self._finish_step(lap)
                self._passes.end(lap.batches, was_cut=True)

    def _where(self, mid_pass: MidPass | None) -> tuple[int, int | None, Place]:
        place = Place(
            mid_pass=mid_pass,
            passes_span_epochs=self._passes_span_epochs,
            pass_lengths=self._passes.lengths,
        )
        return self.step, self.epoch if self._counts_epochs else None, place

    def _hold(self, mid_pass: MidPass | None) -> Held | None:
        board.show_step(self.step)
        return self._state.hold(*self._where(mid_pass)) if self._team.has_others else None

    def _stage_if_due(
        self, mid_pass: MidPass | None, spare: Spare | None, insist: bool = False
    ) -> None:
        contents = partial(self._state.gather, *self._where(mid_pass))
        waits = bool(mid_pass) and self._reading.is_inside_step
        if self._saver.stage_if_due(
            self.step, contents, self._vet, spare, insist=insist, waits=waits
        ):
            self._updates_at_save = self._state.objects.weights.updates

    def _vet(self) -> None:
        self._state.objects.copies.refuse_stale()
        if not self._counts_epochs:
            self._overruns.refuse_epochs_from_zero()
