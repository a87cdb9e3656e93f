"""`torch.save`, written once and atomically.

The workers that reach a save meet, and one writes for all who name the same file. Nobody writes
before the others have arrived, so they have finished reading the old file; nobody leaves before it
is written, so they can read the new one.
"""

import hashlib
import io
import os
import stat
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from abreast._compat import patched
from abreast._effects import atomic
from abreast._effects.meeting import Meeting
from abreast._runtime.board import Activity, showing
from abreast._runtime.place import is_alone, machine, script_thread, workers
from abreast._runtime.report import script_line

_FAILED = "failed"


def install() -> None:
    worker_pid = os.getpid()

    def save(plain_save: Any, /, obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        @showing(Activity.SAVING)
        def write() -> None:
            path = _resolved(f)
            if path and atomic.can_replace(path):
                with atomic.replacing(path) as file:
                    plain_save(obj, file, *args, **kwargs)
            else:
                plain_save(obj, f, *args, **kwargs)

        # Other threads and loader processes reach their saves in no fixed order.
        in_step = os.getpid() == worker_pid and threading.current_thread() is script_thread()
        if workers() > 1 and in_step and not is_alone() and (name := _shared_name(f)):
            _write_once(name, f, write)
        else:
            write()

    patched.SAVE.around(save)


def _resolved(f: Any) -> Path | None:
    return Path(os.path.realpath(os.fsdecode(f))) if isinstance(f, str | os.PathLike) else None


def _shared_name(f: Any) -> str | None:
    """One word for the file, the same on every worker. None for memory, pipes and compressors."""
    if path := _resolved(f):
        return hashlib.sha256(bytes(path)).hexdigest()
    if isinstance(getattr(f, "raw", f), io.FileIO) and not f.closed and f.writable():
        status = os.fstat(f.fileno())
        if stat.S_ISREG(status.st_mode):
            f.flush()
            return f"{status.st_dev}:{status.st_ino}"
    return None


def _write_once(name: str, f: Any, write: Callable[[], None]) -> None:
    from abreast._engine import holds_shares, join_held
    from abreast._transport import connect

    # Each machine has a meeting of its own, and so cannot know whether all would join the shares.
    if len(machine().ranks) < workers() and holds_shares():
        write()
        return
    is_open_file = _resolved(f) is None
    with Meeting(name, script_line(), connect().waiting) as meeting:
        turn = meeting.settle()
        if turn.relies_on_all:
            join_held()  # Pickling a share needs every worker, and only one will pickle.
        end = _FAILED
        try:
            if turn.does_job:
                write()
                end = str(f.tell() if is_open_file else 0)
        except Exception:
            meeting.conclude(_FAILED)
            raise
        end = meeting.conclude(end)
    if turn.does_job:
        return
    if not end.isdigit():
        write()  # Meets the same error, so that the script's own `except` fires everywhere.
    elif is_open_file:
        f.seek(int(end))
