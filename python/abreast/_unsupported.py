"""The package on a system other than Linux, where a script runs on one device.

Nothing here may import the rest of the package, whose native parts are built only for Linux.
"""

import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from abreast._errors import AbreastError, CheckpointError

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

_SYSTEM = {"darwin": "macOS", "win32": "Windows"}.get(sys.platform, sys.platform)
_EXIT_UNAVAILABLE = 69


def refuse_command() -> int:
    print(
        f"error: the abreast command needs Linux, and this is {_SYSTEM}\n"
        "  cause: its workers meet and are supervised through memfd and futex\n"
        "hint: `python SCRIPT` runs the same script on one device; for more, use a Linux "
        "machine, a container or WSL 2",
        file=sys.stderr,
    )
    return _EXIT_UNAVAILABLE


@cache
def _lacks(feature: str, instead: str) -> None:
    print(f"abreast: warning: {feature} needs Linux; on {_SYSTEM}, {instead}", file=sys.stderr)


def rank() -> int:
    return 0


def workers() -> int:
    return 1


def device() -> "torch.device":
    import torch

    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def parallel(
    model: T,
    *,
    split: Mapping[str, int] | None = None,
    whole: Collection[str] = (),
    max_rows: int | None = None,
    accumulate: int = 1,
) -> T:
    # Each rank would train on its own, and all would write the same files.
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise AbreastError(
            f"abreast cannot join {os.environ['WORLD_SIZE']} ranks on {_SYSTEM}: that needs Linux\n"
            "hint: `python SCRIPT` runs the same script on one device"
        )
    if max_rows is not None:
        _lacks("`max_rows`", "each batch runs at once")
    return model


def loader(loader: T, *, spread: bool = False) -> T:
    if spread:
        _lacks("`spread=True`", "augmentation is what the loader alone would draw")
    return loader


def once(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    return fn(*args, **kwargs)


def resume(folder: str | os.PathLike[str], /, **objects: Any) -> "UnsavedRun":
    if any(Path(folder).expanduser().glob("step-*")):
        raise CheckpointError(
            f"cannot restore the checkpoints in `{folder}` on {_SYSTEM}: that needs Linux\n"
            "hint: name another folder to start afresh; a checkpoint's weights are in its "
            ".safetensors files, which load anywhere"
        )
    _lacks("`abreast.resume`", "no checkpoint is saved")
    return UnsavedRun(objects.get("loader"))


class UnsavedRun:
    """Counts epochs and steps, as a script may depend on them, and saves nothing."""

    resumed_from = None

    def __init__(self, loader: Iterable[Any] | None) -> None:
        self.step = 0
        self._counts_epochs = loader is None
        if loader is not None:
            self._count_batches_of(loader)

    def epochs(self, count: int) -> Iterator[int]:
        for epoch in range(count):
            yield epoch
            self.step += self._counts_epochs

    def batches(self, iterable: Iterable[T]) -> Iterator[T]:
        self._counts_epochs = False
        step = self.step
        for item in iterable:
            self.step = step  # Items are steps, however many of the loader's batches each takes.
            yield item
            self.step = step = step + 1

    def _count_batches_of(self, loader: Iterable[Any]) -> None:
        kind = type(loader)

        def batches(source: Iterable[Any]) -> Iterator[Any]:
            for batch in kind.__iter__(source):
                yield batch
                self.step += 1

        # The script goes on using its own loader, and Python looks `__iter__` up on the class.
        loader.__class__ = type(kind.__name__, (kind,), {"__iter__": batches})
