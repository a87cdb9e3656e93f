"""Tells from the stack on whose behalf a call is made, and where in the script that is."""

import re
import sysconfig
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType

from abreast._compat.cpython import FINDS_TEMPORARY_FOLDER, frame_at, is_being_imported

_ABREAST = f"{Path(__file__).parents[2]}/"
_STAND_INS = "_effects/actor/", "_effects/shared_paths.py", "_integrations/", "_compat/patches.py"
_OWN = tuple(_ABREAST + path for path in _STAND_INS)
_STANDARD = (sysconfig.get_path("stdlib") + "/", "<frozen ")
_LIBRARY = re.compile(r".*/(?:site|dist)-packages/(.*)")

# These are built for several processes, or keep time and files for each process's own sake.
_LEFT_ALONE = re.compile(
    r"torch/(_inductor|_functorch/_?aot_|_native|distributed/(?!checkpoint)|utils/cpp_extension)"
    r"|(triton|numba|datasets|wandb|coverage|debugpy|psutil|zmq|matplotlib_inline)/"
    r"|huggingface_hub/(file_download|_snapshot_download)|matplotlib/font_manager"
    r"|transformers/dynamic_module_utils|tensorboardX?/(summary/writer/)?event_file_writer"
)
_PROCESSES = re.compile("/multiprocessing/|/concurrent/futures/process")
_SHELLS = re.compile(r"IPython/(?!core/magics/)|ipykernel/")
_CACHES = ("/__pycache__/", "/.cache/", "/.locks/", "/.triton/", "/torchinductor_")
_NOT_FILES = ("/dev/fd/", "/dev/std", "/dev/null", "/dev/tty", "/dev/pts/", "/proc/", "/sys/")


class Kind(Enum):
    SCRIPT = auto()
    LIBRARY = auto()
    """One that works for the script."""
    STANDARD = auto()
    """Python's library, which does as its caller says."""
    PASSING = auto()
    """The same for torch and the stand-ins, whose frames may differ between workers."""
    ABREAST = auto()
    SHELL = auto()
    """What runs a notebook's cells."""
    PROCESSES = auto()
    LEFT_ALONE = auto()


@lru_cache(maxsize=1 << 14)
def _kind(file: str, name: str) -> Kind:
    if file == f"{_ABREAST}_loader/spread.py":
        return Kind.LEFT_ALONE  # Each worker loads other samples.
    if file.startswith(_ABREAST):
        return Kind.PASSING if file.startswith(_OWN) else Kind.ABREAST
    if library := _LIBRARY.match(file):
        if _LEFT_ALONE.match(library[1]):
            return Kind.LEFT_ALONE
        if _SHELLS.match(library[1]):
            return Kind.PASSING if name == "_modified_open" else Kind.SHELL  # A cell's `open`.
        return Kind.PASSING if library[1].startswith("torch/") else Kind.LIBRARY
    if not file.startswith(_STANDARD):
        return Kind.SCRIPT
    # Whether these have anything to do depends on what a worker has done alone.
    if name == FINDS_TEMPORARY_FOLDER or file.endswith(("/platform.py", "/asyncio/unix_events.py")):
        return Kind.LEFT_ALONE
    return Kind.PROCESSES if _PROCESSES.search(file) else Kind.STANDARD


def site(for_abreast: bool = False) -> int | None:
    """The same number on all workers that make this call. None if it is each worker's own affair.

    So it is when abreast makes it, unless it asks `for_abreast`.
    """
    frame: FrameType | None = frame_at(1)
    digest, is_the_scripts = 0, for_abreast
    while frame:
        code = frame.f_code
        kind = _kind(code.co_filename, code.co_name)
        if kind is Kind.PROCESSES and is_the_scripts:
            break  # It is the script's code that a child process runs.
        if kind in (Kind.LEFT_ALONE, Kind.PROCESSES) or _imports_a_library(frame):
            return None
        if kind in (Kind.SCRIPT, Kind.LIBRARY, Kind.STANDARD):
            # A library's way there may depend on what it has cached, or on addresses.
            if kind is Kind.SCRIPT or not is_the_scripts or not digest:
                digest = hash((digest, code.co_name, frame.f_lineno or 0))
            is_the_scripts |= kind is not Kind.STANDARD
        elif kind is not Kind.PASSING and not is_the_scripts:
            return None
        elif kind is Kind.SHELL:
            break
        frame = frame.f_back
    return digest


def _imports_a_library(frame: FrameType) -> bool:
    """A worker that has imported it while alone won't do so again."""
    code = frame.f_code
    is_import = code.co_name == "<module>" and is_being_imported(frame.f_globals)
    return is_import and (
        code.co_filename.startswith(_STANDARD) or "-packages/" in code.co_filename
    )


def digest_of(code: CodeType) -> int:
    """For readers of the clock: 0 unless it is the script's code."""
    is_import = code.co_name == "<module>" and "-packages/" in code.co_filename
    is_the_scripts = code.co_filename.endswith("/logging/__init__.py") or (
        _kind(code.co_filename, code.co_name) in (Kind.SCRIPT, Kind.LIBRARY) and not is_import
    )
    return hash((code.co_name, code.co_firstlineno)) | 1 if is_the_scripts else 0


def is_library(code: CodeType) -> bool:
    return _kind(code.co_filename, code.co_name) is Kind.LIBRARY


def is_left_alone(path: str) -> bool:
    """Whether an absolute path is a device, or in a cache that its library shares safely."""
    if not any(cache in path for cache in _CACHES):
        return path.startswith(_NOT_FILES)
    frame: FrameType | None = frame_at(1)
    while frame and (
        frame.f_code.co_filename.startswith(_OWN)
        or _kind(frame.f_code.co_filename, "") is Kind.STANDARD
    ):
        frame = frame.f_back
    return frame is None or _kind(frame.f_code.co_filename, "") is not Kind.SCRIPT
