"""Keeps the results of a real run from a check of its script.

Under a check `abreast.resume` starts afresh. So a script that would have added to its log, or kept
its best model, now writes over them.
"""

import os
import shutil
import sys
from itertools import count
from pathlib import Path
from typing import Any


def keep_what_is_overwritten(checkpoints: Path, listing: Path) -> None:
    """If a run has saved in `checkpoints`, copies each file before it is emptied or replaced."""
    if not any(checkpoints.glob("step-*")):
        return
    last_saved, met = checkpoints.stat().st_mtime, set[Path]()

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if (path := _overwritten(event, args)) is None or path in met:
            return
        met.add(path)
        if path.is_file() and path.stat().st_size and (copy := _free_name(path, last_saved)):
            met.add(copy)
            shutil.copyfile(path, copy)
            with listing.open("ab") as file:
                file.write(bytes(copy) + b"\n")

    sys.addaudithook(audit)


def _overwritten(event: str, args: tuple[Any, ...]) -> Path | None:
    if event == "open" and args[2] & os.O_TRUNC and not isinstance(args[0], int):
        path = Path(os.fsdecode(args[0]))
    elif event == "os.rename":
        _, target, _, folder = args
        path = Path("" if folder < 0 else f"/proc/self/fd/{folder}", os.fsdecode(target))
    else:
        return None
    path = path.resolve()
    is_cache = {"__pycache__", ".cache"} & set(path.parts)
    return None if is_cache or path.parts[1:2] in (("dev",), ("proc",), ("sys",)) else path


def _free_name(path: Path, last_saved: float) -> Path | None:
    """None if an earlier check has made a copy since the run last saved."""
    for number in count(1):
        copy = path.with_name(f"{path.name}.before-check" + (f"-{number}" if number > 1 else ""))
        if not copy.exists():
            return copy
        if copy.stat().st_mtime > last_saved:
            break
    return None
