"""Warns when several workers change one path, start one command or connect to one service.

That is what the one actor does not cover, such as a thread's work. An audit hook sees each such
call, and posts the first few of each script line to the lead. No worker waits for another, so code
that only some of them run is safe.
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

from abreast._effects.actor import callers, files, ledger
from abreast._effects.address import address
from abreast._runtime.place import is_alone, machine, rank
from abreast._runtime.report import describe, note, script_frame

_PATHS_PER_LINE = 8
_LARGEST_MESSAGE = 16384
_LEAD_START_SECONDS = 5.0
# Such a file is one worker's own. `O_TMPFILE` includes `O_DIRECTORY`.
_NEW_FILE = os.O_EXCL | os.O_DIRECTORY
_VERBS = {
    **dict.fromkeys(["os.remove", "os.rename", "os.rmdir"], "remove"),
    **dict.fromkeys(["os.system", "subprocess.Popen"], "run"),
    **dict.fromkeys(["http.client.connect", "smtplib.connect"], "connect to"),
}


def watch() -> None:
    if rank() == machine().ranks[0]:
        _Listener()
    reporter = _Reporter()
    ledger.on_straying.append(lambda: reporter.report(""))

    # Python calls it for each `id()` too. A function costs it far less than a method does.
    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            reporter.opens(*args)
        elif event == "mmap.__new__":
            files.note_mapping(args[0])
        elif verb := _VERBS.get(event):
            reporter.does(verb, args[event.endswith(".connect")])

    sys.addaudithook(audit)


class _Reporter:
    def __init__(self) -> None:
        self.reported: defaultdict[tuple[str, int], set[str]] = defaultdict(set)
        self.lead_starts_by = time.monotonic() + _LEAD_START_SECONDS

    def opens(self, file: Any, _mode: object, flags: int) -> None:
        writes = flags & (os.O_WRONLY | os.O_RDWR) and not flags & _NEW_FILE
        if writes and not isinstance(file, int) and ledger.here() is None:
            self.does("write", file)

    def does(self, verb: str, target: Any) -> None:
        # An error here would become an error of the script's own call.
        with suppress(OSError, ValueError, TypeError):
            if is_alone() or callers.site() is None:
                return
            is_path, name = verb in ("write", "remove"), os.fsdecode(target)
            name = os.path.realpath(name) if is_path else name
            if not (is_path and (callers.is_left_alone(name) or name.endswith(".lock"))):
                self.report(f"{verb} {name!r}")

    def report(self, deed: str) -> None:
        if (frame := script_frame()) is None:
            return
        reported = self.reported[frame.f_code.co_filename, frame.f_lineno]
        if deed not in reported and len(reported) < _PATHS_PER_LINE:
            reported.add(deed)
            self.post(os.fsencode(f"{rank()}\0{deed}\0{describe(frame)}"))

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
                writer, deed, line = os.fsdecode(message).split("\0")
                if not deed:
                    note(
                        f"warning: worker {writer} acts without the lead at {line}, "
                        "so something that the script has read differs by worker",
                        key=("straying", line),
                    )
                elif first_writer.setdefault(deed, writer) != writer:
                    note(
                        f"warning: several workers {deed} at {line}; "
                        "have the script's main thread do that, in `abreast.once` if need be",
                        key=("shared path", line),
                    )

    def drain(self) -> None:
        """Lets the listener read all that was posted, up to an empty message."""
        if os.getpid() == self.owner:
            with suppress(OSError):
                self.socket.sendto(b"", address("paths"))
                self.thread.join(1)
