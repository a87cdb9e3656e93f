"""Notes the steps that follow a checkpoint, and compares a resumed run's with them.

It knows nothing of the script's loop, only what came of it: batches, rates, draws and weights. The
lead alone keeps it, and none of it depends on the number of workers, but for rounding.
"""

import inspect
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from abreast._native.store import Drift
from abreast._resume import generators
from abreast._resume.checks import WRAP_IT, intent, samples, warn
from abreast._resume.state import RunState
from abreast._runtime.report import note, script_frames, script_line

Entry = dict[str, Any]

_STEPS_IN_A_ROW = 6
_STEPS = {*range(_STEPS_IN_A_ROW + 1), 8, 12, 16, 32, 64}
"""How long after a checkpoint the steps that are noted come."""
_MOST_COUNTS = 32
_ROUNDING_ON_A_GPU = 0.25

_CAUSES = {
    "epoch": "something between the loader and the loop counts its batches",
    "updates": "something between the loader and the loop reads ahead or counts",
    "batch": "the order of the samples rests on something that is not saved, such as a list that "
    "is shuffled in place, or the data has changed",
    "rates": "a scheduler, or a count that sets the rate, is not saved",
    "generators": "the script draws where it did not before, or the other way round",
    "weights": "the step uses something that is not saved: a count, an optimizer, or batches that "
    "were read ahead or kept",
    "start": "the script changes the weights after `abreast.resume`, at every start",
}


class _Stretch:
    """The steps after one checkpoint. Of each, the first boundary and the first batch count."""

    def __init__(self, step: int, updates: int) -> None:
        self.step, self.updates = step, updates
        self._seen: set[tuple[str, int]] = set()

    def takes(self, kind: str, step: int) -> bool:
        if step - self.step not in _STEPS or (kind, step) in self._seen:
            return False
        self._seen.add((kind, step))
        return True


class Receipt:
    def __init__(
        self, state: RunState, settings: intent.Settings, write: Callable[[Entry], None] | None
    ) -> None:
        self.meant: str | None = None
        """What the user has changed since the checkpoint."""
        self._state, self._settings, self._write = state, settings, write
        self._noting: _Stretch | None = None
        self._staged: tuple[_Stretch, Entry] | None = None
        self._comparing: _Stretch | None = None
        self._expected: dict[tuple[str, int], Entry] = {}
        self._old_settings, self._has_doubted = settings, False
        self._drifts: dict[str, Drift] = defaultdict(Drift)
        self._accelerator: set[int | None] = set()

    def stage(self, step: int) -> None:
        if self._write:
            stretch = _Stretch(step, self._state.objects.weights.updates)
            stretch.takes("boundary", step)
            entry = self._entry("boundary", step, None, None, stretch)
            self._staged = stretch, {**entry, "settings": self._settings}

    def commit(self) -> None:
        """The checkpoint that was staged last is on its way."""
        if self._write and self._staged:
            (self._noting, entry), self._staged = self._staged, None
            self._write(entry)

    def stop_noting(self) -> None:
        self._noting = self._staged = None

    def expect(self, entries: list[Entry]) -> None:
        if self._write and entries:
            self._expected = {(entry["kind"], entry["step"]): entry for entry in entries}
            self._old_settings = entries[0]["settings"]
            self.meant = intent.change(self._old_settings, self._settings)

    def rejoin(self, step: int) -> None:
        """The script is back at the checkpoint's boundary."""
        if self._expected:
            self._comparing = _Stretch(step, self._state.objects.weights.updates)
            self.see("boundary", step)

    def see(self, kind: str, step: int, epoch: int | None = None, batch: Any = None) -> None:
        """The script is at a `boundary`, or is given a `batch`."""
        if self._write and self._noting and self._noting.takes(kind, step):
            self._write(self._entry(kind, step, epoch, batch, self._noting))
        stretch, old = self._comparing, self._expected.get((kind, step))
        if stretch and old and stretch.takes(kind, step):
            new = self._entry(kind, step, epoch, batch, stretch)
            if found := self._difference(
                old, new, is_start=kind == "boundary" and step == stretch.step
            ):
                self._tell(*found, old, new)
                self._comparing, self._expected = None, {}
            elif step > stretch.step and not self._has_doubted:
                self._doubt(old, new)

    def _doubt(self, old: Entry, new: Entry) -> None:
        """A reader's count may be for a log, or may matter only after the receipt's last step."""
        for name, now, was in self._restarted(old, new):
            if name in new["readers"]:
                self._has_doubted = True
                note(
                    f"{name} is {now}, and was {was} before the stop; it is unchecked whether that "
                    f"matters later. If training depends on it, {WRAP_IT}",
                    key=object(),
                )
                return

    def _restarted(self, old: Entry, new: Entry) -> Iterator[tuple[str, int, int]]:
        """The variables that counted along with the steps, and have other values now."""
        for name, now in new["counts"].items():
            course = {entry["counts"].get(name) for entry in self._expected.values()} - {None}
            if len(course) > 1 and (was := old["counts"].get(name, now)) != now:
                yield name, now, was

    def _entry(self, kind: str, step: int, epoch: int | None, batch: Any, of: _Stretch) -> Entry:
        weights = self._state.objects.weights
        entry: Entry = {
            "kind": kind,
            "step": step,
            "epoch": epoch,
            "updates": weights.updates - of.updates,
            "rates": weights.rates(),
            "generators": {
                name: zlib.crc32(s) for name, s in self._state.generators.states().items()
            },
            **_counts(),
        }
        if kind == "boundary" and step == of.step:
            trained = [weight.requires_grad for weight in weights.named().values()]
            options = [{**group, "lr": None} for group in weights.settings()]
            entry["options"] = zlib.crc32(
                repr((trained, [sorted(o.items()) for o in options])).encode()
            )
        if kind == "batch":
            entry["batch"] = samples.digest(batch)
        elif step - of.step <= _STEPS_IN_A_ROW:
            entry["weights"] = samples.of_weights(weights.named())
        return entry

    def _difference(self, old: Entry, new: Entry, *, is_start: bool) -> tuple[str, str] | None:
        """Which field differs, and how. Those that explain the others come first."""
        if old.get("options") != new.get("options"):
            self.meant = self.meant or "the optimizer's options, or of what it trains"
        if old["epoch"] != new["epoch"]:
            return "epoch", f"it is in epoch {new['epoch']}, and was in epoch {old['epoch']}"
        if old["updates"] != new["updates"]:
            counts = f"{new['updates']} times since the checkpoint, and had {old['updates']} times"
            return "updates", f"the optimizer has stepped {counts}"
        if not samples.is_alike(old.get("batch", []), new.get("batch", [])):
            return "batch", "the next batch is another"
        for name, rate in new["rates"].items():
            if abs((was := old["rates"].get(name, rate)) - rate) > 1e-5 * abs(rate):
                self.meant = self.meant or ("the rate" if is_start else None)
                return "rates", f"the rate {name} is {rate:.6g}, and was {was:.6g}"
        if self._settings["is_approximate"] or self._old_settings["is_approximate"]:
            return None
        for name, state in new["generators"].items():
            # Fused kernels draw by each worker's own rows.
            if name != "accelerator" and old["generators"].get(name, state) != state:
                return "generators", f"the generator `{name}` has made other draws"
        self._accelerator.add(new["generators"].get("accelerator"))
        for group, now in new.get("weights", {}).items():
            name, dtype = group.split()
            was = old["weights"].get(group, now)
            if is_start and len(was) == len(now) and repr(was) != repr(now):
                return "start", f"the weights of `{name}` are not those that were saved"
            apart = self._drifts[group].parted(was, now, torch.finfo(getattr(torch, dtype)).eps)
            least = 0.0 if self._accelerator == {None} else _ROUNDING_ON_A_GPU
            if apart and apart > least and len(self._accelerator) == 1:
                return (
                    "weights",
                    f"the weights of `{name}` have moved otherwise, by {apart:.2g} of a step",
                )
        return None

    def _tell(self, field: str, difference: str, old: Entry, new: Entry) -> None:
        what = f"after step {new['step']}, {difference}"
        if self.meant:
            note(f"the run goes on with a change of {self.meant}: {what}", key=object())
            return
        causes = [f"likely, {_CAUSES[field]}"]
        for name, now, was in self._restarted(old, new):
            causes.append(f"{name} is {now}, and was {was}: ordinary variables start afresh")
        if self._old_settings["arguments"] != self._settings["arguments"]:
            causes.append("the command line has changed too; if that explains it, all is well")
        warn(
            f"the resumed run differs from the one that was stopped: {what}\n"
            f"  at {script_line()}\n"
            + "".join(f"  cause: {cause}\n" for cause in causes[:4])
            + f"hint: pass all that training changes to `abreast.resume`, and {WRAP_IT}"
        )


def checks_a_step(entries: list[Entry]) -> bool:
    """Whether it shows any training. A step may take several batches, and be cut short."""
    weights = {repr(entry["weights"]) for entry in entries if "weights" in entry}
    return len(weights) > 1 or any(entry["updates"] for entry in entries)


def _counts() -> Entry:
    """The script's whole numbers, and which of them are between its loop and the loader."""
    found: dict[str, int] = {}
    readers: list[str] = []
    for frame in script_frames()[:6]:
        function, variables = frame.f_code.co_name, generators.own_variables(frame)
        where = "" if function == "<module>" else f" in `{function}`"
        is_reader = function == "__next__" or frame.f_code.co_flags & inspect.CO_GENERATOR
        if is_reader:
            attributes = generators.attributes_of(variables.get("self"))
            variables.update((f"self.{name}", value) for name, value in attributes.items())
        for name, value in variables.items():
            if type(value) is int and abs(value) < 2**63 and len(found) < _MOST_COUNTS:
                found[f"`{name}`{where}"] = value
                readers += [f"`{name}`{where}"] if is_reader else []
    return {"counts": found, "readers": readers}
