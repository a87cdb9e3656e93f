"""`abreast.resume`: restores a run's newest checkpoint, and saves new ones between its batches."""

import atexit
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler

from abreast._cluster import enlist
from abreast._compat.cpython import frame_at
from abreast._errors import CheckpointError
from abreast._models import finding
from abreast._native.store import Schedule
from abreast._optim import wishes
from abreast._resume.parts import Part, part_for
from abreast._resume.run import Run
from abreast._runtime.place import is_alone
from abreast._runtime.report import note

_current: Run | None = None
_divert: Callable[[Path], Path] | None = None


def resume(
    folder: str | os.PathLike[str],
    /,
    *,
    every: int | str = "10min",
    keep: int | None = 3,
    **objects: Any,
) -> Run:
    """Restores the newest good checkpoint in `folder`, if there is one, and saves from then on.

        run = abreast.resume("checkpoints/", model=model, optimizer=optimizer, loader=loader)
        for epoch in run.epochs(20):
            for x, y in loader:
                ...

    A process has one run at a time: a second call ends the first.

    Args:
        folder: Where the checkpoints are. One run at a time may use it.
        every: The number of batches between saves, or a time such as `"10min"`.
        keep: How many checkpoints stay; None keeps all.
        **objects: What to save, under names of your choice: anything with `state_dict` and
            `load_state_dict`, plain dicts and lists, tensors, generators and loaders. None is
            ignored. Checkpoints are saved between the batches of the one named `loader`; if you
            use `abreast.loader`, pass what that returns.

    Raises:
        CheckpointError: The folder is in use, or its checkpoint does not fit these objects.
    """
    global _current
    schedule = Schedule(every)
    if keep is not None and (not isinstance(keep, Integral) or isinstance(keep, bool) or keep < 1):
        raise ValueError(f"`keep` must be at least 1, or None to keep all; got {keep!r}")
    if not os.fspath(folder):
        raise ValueError("`abreast.resume` needs a folder, and its name is empty")
    if is_alone():
        raise CheckpointError(
            "`abreast.resume` cannot be called inside `abreast.once`\n"
            "hint: call it on all workers; only one of them will write"
        )
    enlist()
    finding.is_on_for_loaders = False  # Their places are saved, so all workers must hold them.
    wishes.is_resumable = True
    parts, loaders = _sort(objects)

    path = Path(folder).expanduser().resolve()
    if _divert:
        path = _divert(path)
    finish()  # A notebook's cell may be run again, and a sweep has a run for each setting.
    keep = None if keep is None else int(keep)
    _current = Run(path, parts, loaders, schedule, keep, frame_at(1))
    return _current


def divert(stand_in: Callable[[Path], Path]) -> None:
    """From now on, `stand_in` gives the folder to use for each one that the script names."""
    global _divert
    _divert = stand_in


def finish(*, has_failed: bool = False) -> None:
    """Ends the current run, if there is one: waits for its last save, and unlocks its folder."""
    global _current
    run, _current = _current, None
    if run:
        run._close(has_failed=has_failed)


def rescue() -> Path | None:
    """After `WorkerLost`: saves the last boundary between steps, if this worker still holds it.

    Every survivor may call this; none waits for the lost worker. It returns the checkpoint that
    has that step or a later one, or None. The script's objects are of no use afterwards.
    """
    global _current
    run, _current = _current, None
    return run._rescue() if run else None


def _sort(objects: dict[str, Any]) -> tuple[dict[str, Part], dict[str, Any]]:
    parts, loaders = {}, {}
    for name, value in objects.items():
        if not (name.isascii() and name.isidentifier()) or name.startswith("_"):
            raise ValueError(
                f"{name!r} cannot name an object, as it will name a file; use ASCII letters, "
                "digits and `_`, and begin with a letter"
            )
        if value is None:  # As in `scaler=scaler if mixed_precision else None`.
            continue
        if isinstance(value, DataLoader) or (name == "loader" and _can_be_followed(value)):
            loaders[name] = value
        elif name == "loader":
            raise TypeError(
                f"cannot follow the position of `loader`, a {type(value).__name__}; pass the "
                "DataLoader itself, or leave it out and loop over `run.batches(loader)`"
            )
        elif part := part_for(value):
            parts[name] = part
        elif _can_be_followed(value) and not isinstance(value, Dataset | Sampler):
            loaders[name] = value
        else:
            raise TypeError(
                f"cannot restore `{name}`, a {type(value).__name__}: it has no `state_dict` and "
                f"`load_state_dict`. Keep plain values in a dict, as in `counters={{{name!r}: 0}}`"
            )
    return parts, loaders


def _can_be_followed(value: Any) -> bool:
    """An iterable that can be gone through again, of a class that is written in Python."""
    is_immutable_type = type(value).__flags__ & (1 << 8)
    return isinstance(value, Iterable) and not isinstance(value, Iterator) and not is_immutable_type


@atexit.register
def _finish_at_exit() -> None:
    """A script may end by an error, with a save still on its way."""
    if _current and isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        _current._tell_unsaved()
    try:
        finish(has_failed=hasattr(sys, "last_value"))
    except CheckpointError as error:
        note(f"error: {error}")
        sys.stdout.flush()
        os._exit(1)  # Nothing else that an exit handler can do changes the exit code.


def _abandon_in_child() -> None:
    if _current:
        _current._abandon()


os.register_at_fork(after_in_child=_abandon_in_child)
