"""Warns when several workers open one path for writing.

An audit hook sees each `open`, and posts the first few paths of each script line to the lead. No
worker waits for another to open anything, so code that only some of them run is safe.
"""

import atexit
import os
import socket
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress
from typing import Any

from abreast._effects.address import address
from abreast._place import is_alone, machine, rank
from abreast._report import describe, note, script_frame

_PATHS_PER_LINE = 8
_LARGEST_MESSAGE = 16384
_LEAD_START_SECONDS = 5.0
# Such a file is one worker's own. `O_TMPFILE` includes `O_DIRECTORY`.
_NEW_FILE = os.O_EXCL | os.O_DIRECTORY
_NOT_FILES = ("/dev/", "/proc/", "/sys/")
# Caches that their libraries already share safely among processes.
_CACHES = ("/__pycache__/", "/.cache/", "/.locks/", "/.triton/", "/torchinductor_")


def watch() -> None:
    if rank() == machine().ranks[0]:
        _Listener()
    reporter = _Reporter()

    # Python calls it for each `id()` too. A function costs it far less than a method does.
    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            reporter.opens(*args)

    sys.addaudithook(audit)


class _Reporter:
    def __init__(self) -> None:
        self.reported: defaultdict[tuple[str, int], set[str]] = defaultdict(set)
        self.lead_starts_by = time.monotonic() + _LEAD_START_SECONDS

    def opens(self, file: Any, _mode: object, flags: int) -> None:
        writes = flags & (os.O_WRONLY | os.O_RDWR) and not flags & _NEW_FILE
        if writes and not isinstance(file, int) and not is_alone():
            # An error here would become an error of the script's `open`.
            with suppress(OSError, ValueError):
                self.report(os.path.realpath(os.fsdecode(file)))

    def report(self, path: str) -> None:
        if path.startswith(_NOT_FILES) or path.endswith(".lock") or any(c in path for c in _CACHES):
            return
        if (frame := script_frame()) is None:
            return
        reported = self.reported[frame.f_code.co_filename, frame.f_lineno]
        if path not in reported and len(reported) < _PATHS_PER_LINE:
            reported.add(path)
            self.post(os.fsencode(f"{rank()}\0{path}\0{describe(frame)}"))

    def post(self, message: bytes) -> None:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(1)
            while True:
                try:
                    sender.sendto(message[:_LARGEST_MESSAGE], address("paths"))
                    return
                except ConnectionRefusedError:
                    if time.monotonic() > self.lead_starts_by:
                        return
                    time.sleep(0.01)


class _Listener:
    """Runs on the lead, whose output is the one shown."""

    def __init__(self) -> None:
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(address("paths"))
        self.owner = os.getpid()
        self.thread = threading.Thread(target=self.listen, name="abreast-paths", daemon=True)
        self.thread.start()
        atexit.register(self.drain)

    def listen(self) -> None:
        first_writer: dict[str, str] = {}
        while message := self.socket.recv(_LARGEST_MESSAGE):
            with suppress(ValueError):
                writer, path, line = os.fsdecode(message).split("\0")
                if first_writer.setdefault(path, writer) != writer:
                    note(
                        f"warning: several workers write {path!r} at {line}; "
                        "put the writing in a function and call it with `abreast.once`",
                        key=("shared path", line),
                    )

    def drain(self) -> None:
        """Lets the listener read all that was posted, up to an empty message."""
        if os.getpid() == self.owner:
            with suppress(OSError):
                self.socket.sendto(b"", address("paths"))
                self.thread.join(1)
