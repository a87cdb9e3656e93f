"""The lead keeps the terminal, and the other workers get a copy of what is typed at it.

So `input()`, `getpass()` and a debugger prompt once, and leave all workers in the same state.
Other kinds of standard input are copied by the launcher.
"""

import builtins
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from abreast._compat import patched
from abreast._errors import WorkerLost
from abreast._runtime.board import Activity, showing
from abreast._runtime.place import is_alone

_LENGTH_BYTES = 4


@dataclass(frozen=True)
class Channels:
    """A pipe from the lead to each follower, made before they are forked."""

    pipes: list[tuple[int, int]]

    @classmethod
    def open(cls, workers: int) -> "Channels":
        return cls([os.pipe() for _ in range(1, workers if os.isatty(0) else 1)])


def share(channels: Channels, rank: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        # So that a worker which is killed has lost no line that it printed.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)
    for follower, (reader, writer) in enumerate(channels.pipes, start=1):
        if rank > 0:
            os.close(writer)
        if rank != follower:
            os.close(reader)

    if channels.pipes:
        # From Python 3.15 on, pdb would read the terminal itself, where the followers can't.
        os.environ["PYTHON_BASIC_REPL"] = "1"
    if rank == 0:
        keyboard = _Keyboard([writer for _, writer in channels.pipes])
        patched.INPUT.put(keyboard.input)
        if channels.pipes:
            _read_from(keyboard)
    elif channels.pipes:
        _read_from(_Copy(channels.pipes[rank - 1][0]))


def _read_from(raw: io.RawIOBase) -> None:
    sys.stdin = io.TextIOWrapper(io.BufferedReader(raw), sys.stdin.encoding, sys.stdin.errors)


class _Terminal(io.RawIOBase):
    name = "<stdin>"

    def readable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return True

    def fileno(self) -> int:
        return 0


class _Keyboard(_Terminal):
    """The lead's standard input. Each read is sent on with its length, so Ctrl-D is too."""

    def __init__(self, followers: list[int]) -> None:
        self._followers = followers
        self._input = builtins.input
        self._is_private = False

    def readinto(self, buffer: Any) -> int:
        with showing(Activity.PROMPTING):
            count = os.readv(0, [buffer])
        self._pass_on(bytes(buffer[:count]))
        return count

    def input(self, prompt: object = "", /) -> str:
        """Python's `input`, which reads a terminal through readline and not through `sys.stdin`."""
        # The script may have put another stream in its place.
        followers_read_too = getattr(getattr(sys.stdin, "buffer", None), "raw", None) is self
        try:
            with showing(Activity.PROMPTING), self._privately():
                line = self._input(prompt)
        except EOFError:
            if followers_read_too:
                self._pass_on(b"")
            raise
        if followers_read_too:
            self._pass_on(f"{line}\n".encode(sys.stdin.encoding, sys.stdin.errors or "strict"))
        return line

    @contextmanager
    def _privately(self) -> Iterator[None]:
        self._is_private = True
        try:
            yield
        finally:
            self._is_private = False

    def _pass_on(self, typed: bytes) -> None:
        if not (self._is_private or is_alone()):
            for follower in self._followers:
                with suppress(BrokenPipeError):
                    os.write(follower, len(typed).to_bytes(_LENGTH_BYTES, "little") + typed)


class _Copy(_Terminal):
    """A follower's standard input."""

    def __init__(self, pipe: int) -> None:
        self._pipe = os.fdopen(pipe, "rb")
        self._left = 0

    def readinto(self, buffer: Any) -> int:
        if self._left == 0:
            length = self._pipe.read(_LENGTH_BYTES)
            if not length:
                raise WorkerLost("worker 0 ended while this one waited for what is typed at it")
            self._left = int.from_bytes(length, "little")
        typed = self._pipe.read(min(self._left, len(buffer)))
        self._left -= len(typed)
        buffer[: len(typed)] = typed
        return len(typed)
