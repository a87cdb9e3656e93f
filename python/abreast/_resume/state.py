"""The whole state of a run: how it is gathered at a boundary, and how it is put back.

Started again, a script passes through its set-up and the top of the interrupted epoch once more.
So a checkpoint is put back in three stages:

1. `restore`, in `abreast.resume`: the named objects, for the script to see.
2. `enter`, where its loop begins: the generators as they were at the top of the epoch, so that the
   code there draws the same. Any sooner, and the set-up would draw otherwise than it first did.
3. `rejoin`, at the first batch: everything, which undoes whatever has now been done twice, such as
   a sum set to zero or a scheduler's step.
"""

from collections.abc import Callable, Container
from typing import Any, TypedDict

from abreast._native.store import PROGRESS, Saved
from abreast._resume.checks import origin
from abreast._resume.checks.overruns import Limits
from abreast._resume.folder import Contents
from abreast._resume.generators import Generators, States
from abreast._resume.loaders import Loaders
from abreast._resume.objects import Objects
from abreast._resume.values import lift
from abreast._resume.winding import Wound


class MidPass(TypedDict):
    """Where in its loop over the batches a script is."""

    loader: str
    batches: int
    skip_before: list[bool]
    """For each earlier pass of the epoch: whether a resumed run skips it, or else repeats it."""
    limits: Limits
    reading: dict[str, Any]
    wound: Wound | None
    """Set if the loop is over `run.batches`."""


class Place(TypedDict):
    """Where a script is. The fields are part of the format; old checkpoints lack some."""

    mid_pass: MidPass | None
    passes_span_epochs: bool
    pass_lengths: list[int | None]


class RunState:
    def __init__(self, objects: Objects, loaders: Loaders, began: origin.Origin) -> None:
        self.objects, self.loaders, self._origin = objects, loaders, began
        self.way_back: Contents | None = None
        """After a `break`: the boundary that the restored checkpoint goes on from."""
        self._settings: list[dict[str, Any]] = []
        self.generators = Generators()
        self._at_epoch_start: dict[str, States] = {}
        self._progress: dict[str, Any] | None = None
        self._put_back: Callable[[], None] | None = None
        self._entered = False

    @property
    def awaited(self) -> Place | None:
        """The place of the restored checkpoint, until the script has come back to it."""
        return self._progress["place"] if self._progress else None

    @property
    def awaited_pass(self) -> MidPass | None:
        return self._progress["place"]["mid_pass"] if self._progress else None

    def restore(self, saved: Saved, seed_request: str | None) -> None:
        if first := lift(saved.objects.get(PROGRESS, {}).get("origin")):
            self._origin = origin.go_on_from(first, self._origin, seed_request)
        self._progress = self.objects.restore(saved)
        if self._progress and (back := self._progress.get("back")):
            self.way_back, self._settings = Contents(**back), self.objects.weights.settings()

    def end_set_up(self) -> None:
        self.objects.weights.note_switches()
        if self.way_back:  # Only what the script has changed stays, such as a new rate.
            self._settings = [
                {key: value for key, value in new.items() if repr(old.get(key)) != repr(value)}
                for old, new in zip(self._settings, self.objects.weights.settings(), strict=False)
            ]

    def go_back(self) -> None:
        assert self.way_back is not None
        states, self.way_back, self._put_back = self.way_back.objects, None, None
        self.objects.load(states)
        self._progress = states.get(PROGRESS)
        for group, changed in zip(self.objects.weights.groups(), self._settings, strict=False):
            group.update(changed)

    def keep_objects(self) -> None:
        """From here on, what the script does to its objects is something it has done before."""
        self._put_back = self._put_back or self.objects.keep()

    def enter(self) -> None:
        if self._entered:
            return
        self._entered = True
        self.loaders.adopt()
        self.find_generators()
        if not (progress := self._progress):
            return
        mid_pass = progress["place"]["mid_pass"]
        for name, state in progress["loaders"].items():
            if name not in _read_by_loop(mid_pass):
                self.loaders.load(name, state)
        if mid_pass:
            self.objects.weights.load_switches(progress["weights"])
            self.generators.restore(progress["at_epoch_start"].get("script", {}))
            if cursor := self.loaders.cursors.get(mid_pass["loader"]):
                cursor.generators.restore(progress["at_epoch_start"].get("loader", {}))
            self.keep_objects()
        else:
            self.rejoin()

    def reopen_pass(self, loader: str) -> None:
        """Makes the next pass over `loader` go on from the checkpoint's position."""
        assert self._progress is not None
        saved_as = self._progress["place"]["mid_pass"]["loader"]
        self.loaders.load(loader, self._progress["loaders"][saved_as], next_pass=True)

    def catch_up(self, replayed: Container[str]) -> None:
        """Puts the loaders behind `run.batches` in their places, unless winding has done so."""
        assert self._progress is not None
        for name in _read_by_loop(self.awaited_pass):
            if name not in replayed:
                self.loaders.load(name, self._progress["loaders"][name])
            elif cursor := self.loaders.cursors.get(name):
                cursor.generators.restore(self._progress["loaders"][name]["generators"])

    def rejoin(self) -> None:
        if not (progress := self._progress):
            return
        if self._put_back:
            self._put_back()
        self.objects.weights.load_switches(progress["weights"])
        self.objects.weights.load_gradients(progress["weights"])
        self.find_generators()
        self.generators.restore(progress["generators"])
        self.objects.schedulers.expect(progress.get("unsaved_schedulers", {}))
        self.give_up_waiting()

    def give_up_waiting(self) -> None:
        self._progress = self._put_back = None

    def find_generators(self) -> None:
        """Those that a loader holds are left to its cursor, as only the lead's may have moved."""
        cursors = self.loaders.cursors.values()
        theirs = {id(generator) for cursor in cursors for generator in cursor.generators.values()}
        found = self.objects.generators().items()
        self.generators = Generators((name, g) for name, g in found if id(g) not in theirs)

    def begin_epoch(self, loader: str | None) -> None:
        self._at_epoch_start = {"script": self.generators.states()}
        if loader:
            self._at_epoch_start["loader"] = self.loaders.generator_states(loader)

    def gather(self, step: int, epoch: int | None, place: Place) -> Contents:
        """The state as it is now, with the live tensors."""
        self.find_generators()
        self.objects.warn_of_forgotten()
        weights = self.objects.weights
        progress = {**self._small_state(place), "weights": weights.state(weights.named())}
        return Contents(step, epoch, {**self.objects.states(), PROGRESS: progress})

    def hold(self, step: int, epoch: int | None, place: Place) -> Callable[[], Contents | None]:
        """Like `gather`, but for later, and only if no weight has changed by then."""
        small, objects = self._small_state(place), self.objects.hold()

        def contents() -> Contents | None:
            if (held := objects()) is None:
                return None
            states, weights = held
            return Contents(step, epoch, {**states, PROGRESS: {**small, "weights": weights}})

        return contents

    def _small_state(self, place: Place) -> dict[str, Any]:
        return {
            "place": place,
            "kinds": self.objects.kinds(),
            "generators": self.generators.states(),
            "at_epoch_start": self._at_epoch_start if place["mid_pass"] else {},
            "loaders": self.loaders.states(),
            "unsaved_schedulers": self.objects.schedulers.counts(),
            "origin": self._origin,
        }


def _read_by_loop(mid_pass: MidPass | None) -> list[str]:
    if not mid_pass:
        return []
    wound = mid_pass.get("wound")
    return [*{**wound["replayed"], **wound["skipped"]}] if wound else [mid_pass["loader"]]
