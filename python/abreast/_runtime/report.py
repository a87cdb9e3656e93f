"""How abreast speaks from inside a script: short notes, and the script's own line."""

import linecache
import sys
import sysconfig
from pathlib import Path
from types import FrameType

from abreast._compat.cpython import frame_at, frames_of_threads
from abreast._errors import is_out_of_memory
from abreast._runtime import record
from abreast._runtime.place import script_thread

_PACKAGE = str(Path(__file__).parents[1]) + "/"
_INSTALLED = (_PACKAGE, "<", *(sysconfig.get_path(k) for k in ("stdlib", "purelib", "platlib")))
_said: set[object] = set()
_is_silent = False


def note(message: str, *, key: object = None) -> None:
    """Prints one line to standard error, once for each `key` (by default, the message)."""
    key = message if key is None else key
    if key not in _said and not _is_silent:
        _said.add(key)
        record.event("note", message=message)
        print(f"abreast: {message}", file=sys.stderr, flush=True)


def advise_on_memory(error: BaseException) -> None:
    if is_out_of_memory(error):
        note(
            "a worker's share of the batch doesn't fit in its memory; "
            "`abreast.parallel(model, max_rows=k)` runs it k rows at a time, with the same result, "
            "and `--optimizer-state divided` gives it only its part of the optimizer's state"
        )


def fall_silent() -> None:
    """For a worker that shares its standard error with the lead, which says the same."""
    global _is_silent
    _is_silent = True


def script_frame() -> FrameType | None:
    """The innermost frame of the user's own code."""
    return _innermost_own(frame_at(1))


def script_frames() -> list[FrameType]:
    """All frames of the user's own code, the innermost first."""
    frames, frame = [], script_frame()
    while frame:
        frames.append(frame)
        frame = _innermost_own(frame.f_back)
    return frames


def is_in_package(file: str) -> bool:
    return file.startswith(_PACKAGE)


def is_own(file: str) -> bool:
    return not file.startswith(_INSTALLED)


def _innermost_own(frame: FrameType | None) -> FrameType | None:
    while frame and frame.f_code.co_filename.startswith(_INSTALLED):
        frame = frame.f_back
    return frame


def describe(frame: FrameType | None) -> str:
    """A frame as ``train.py:12 `loss.backward()` ``."""
    if frame is None:
        return "outside the script"
    file, line = frame.f_code.co_filename, frame.f_lineno
    source = linecache.getline(file, line).strip()
    return f"{Path(file).name}:{line}" + (f" `{source}`" if source else "")


def script_line() -> str:
    """Where the user's own code is now."""
    # A GPU's backward runs on a thread of autograd's, while the script waits in its own.
    script = script_thread().ident or 0
    return describe(script_frame() or _innermost_own(frames_of_threads().get(script)))
