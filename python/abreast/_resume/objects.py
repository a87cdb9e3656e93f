"""All the objects that a script has named, as one state."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from types import FrameType
from typing import Any

from abreast._errors import CheckpointError
from abreast._native.store import PROGRESS, Saved
from abreast._resume import generators
from abreast._resume.checks.copies import Copies
from abreast._resume.checks.forgotten import Forgotten, Schedulers
from abreast._resume.history import Rewritten, snapshot
from abreast._resume.parts import Part
from abreast._resume.staging import Staging
from abreast._resume.values import lift, lower
from abreast._resume.weights import Weights
from abreast._runtime.report import note

_DIFFERENCES_SHOWN = 5


class Objects:
    def __init__(self, parts: Mapping[str, Part], frame: FrameType | None) -> None:
        self._parts, self._frame = parts, frame
        self.weights = Weights(parts)
        named = {name: part.value for name, part in parts.items()}
        self._forgotten, self.schedulers = Forgotten(named.values()), Schedulers(named.values())
        self.copies = Copies(named)
        # State that cannot be stored is refused now, and not after hours of training.
        for name, state in self.states().items():
            lower(state, name, lambda tensor: None)

    def release(self) -> None:
        self.weights.release()
        self._frame = None

    def states(self) -> dict[str, Any]:
        return {name: part.state() for name, part in self._parts.items()}

    def kinds(self) -> dict[str, str]:
        return {name: kind for name, part in self._parts.items() if (kind := part.kind())}

    def generators(self) -> generators.Generators:
        found = generators.of_script(self._frame)
        for name, module in self.weights.modules.items():
            found.update(generators.of_module(name, module))
        return found

    def warn_of_forgotten(self) -> None:
        self._forgotten.look_among(generators.variables(self._frame))

    def restore(self, saved: Saved) -> dict[str, Any] | None:
        """Loads the objects if they all fit, and returns the checkpoint's progress."""
        progress = lift(saved.objects.get(PROGRESS))
        states = {name: lift(saved.objects[name]) for name in self._parts if name in saved.objects}
        if progress is None and states:  # Imported weights: the rest starts afresh.
            absent = []
        else:
            absent = [name for name in self._parts if name not in states]
        others = [name for name in saved.objects if name not in (*self._parts, PROGRESS)]

        held = ", ".join(f"`{name}`" for name in saved.objects if name != PROGRESS)
        found = [f"`{name}` is not in the checkpoint, which holds {held}" for name in absent]
        for name, state in states.items():
            part = self._parts[name]
            old, new = (progress["kinds"].get(name) if progress else None), part.kind()
            if old and new and old != new:
                found.append(f"`{name}` was {old} and is now {new}")
            differences = part.differences(state, imported=progress is None)
            found += [f"in `{name}`, {difference}" for difference in differences]
        if found:
            raise _misfit(saved, found)
        try:
            self.load(states)
        except (RuntimeError, ValueError, KeyError, TypeError) as error:
            raise _misfit(saved, [f"{type(error).__name__}: {error}"]) from error
        for name in others:
            note(f"the checkpoint also holds `{name}`, which this run neither restores nor saves")
        return progress

    def load(self, states: dict[str, Any]) -> None:
        # Models come first, as loading gives lazy layers the shapes that optimizers rely on.
        names = (name for name in self._parts if name in states)
        for name in sorted(names, key=lambda name: name not in self.weights.modules):
            self._parts[name].load(states[name])

    def keep(self) -> Callable[[], None]:
        """Copies the whole state. The returned function puts it back."""
        staging = Staging()
        kept = {name: lower(state, name, staging.copy) for name, state in self.states().items()}
        return lambda: self.load(lift(kept))

    def hold(self) -> Callable[[], tuple[dict[str, Any], dict[str, Any]] | None]:
        """Copies only what is small. For as long as no weight changes, the returned function gives
        today's states of the objects and of the weights; it winds the objects back to do so."""
        weights = self.weights.named()
        unchanged = self.weights.watch(weights)
        of_weights = snapshot(self.weights.state(weights))
        held = {name: part.hold() for name, part in self._parts.items()}

        def states() -> tuple[dict[str, Any], dict[str, Any]] | None:
            if unchanged():
                with suppress(Rewritten):
                    return {name: state() for name, state in held.items()}, of_weights
            return None

        return states


def _misfit(saved: Saved, differences: list[str]) -> CheckpointError:
    shown, more = differences[:_DIFFERENCES_SHOWN], differences[_DIFFERENCES_SHOWN:]
    return CheckpointError(
        f"checkpoint `{saved.path}` does not fit this script, whose model or state has changed\n"
        + "".join(f"  cause: {difference}\n" for difference in shown)
        + (f"  and {len(more)} more\n" if more else "")
        + "hint: undo the change, or name another folder to start afresh; this one is untouched"
    )
