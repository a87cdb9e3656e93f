"""A meeting that a worker may stay away from, to settle which of those present does a job.

A collective needs every worker, but a script may save on only some: behind `if rank == 0`, a clock
or a file lock. So the first worker to arrive hosts, and waits until each of the others has either
come or gone on to the next collective. Its patience is limited, since one may be waiting for a lock
that the host holds. Whoever misses a meeting hosts its own, and so does the job again.
"""

import errno
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import TextIO

from abreast._effects.address import address
from abreast._runtime.place import machine, rank, workers

_PATIENCE_SECONDS = 5.0
_GLANCE_SECONDS = 0.002

_waited_in_vain: set[str] = set()


@dataclass(frozen=True)
class Turn:
    """What a meeting means for one worker."""

    does_job: bool
    """Whether it has the lowest rank among those who came for the same job."""
    relies_on_all: bool
    """Whether every worker came, and some leave their job to another."""


class Meeting(ExitStack):
    """Attended with `with`; `settle` comes first, and `conclude` after the job."""

    def __init__(self, job: str, line: str, gone_on: Callable[[], int]) -> None:
        """`job` is one word. `gone_on` counts the workers that are known not to come."""
        super().__init__()
        self._job = job
        self._line = line
        self._gone_on = gone_on
        self._host: TextIO | None = None
        self._guests: dict[int, TextIO] = {}
        self._jobs = {rank(): job}

    def settle(self) -> Turn:
        while True:
            with socket.socket(socket.AF_UNIX) as door:
                try:
                    door.bind(address("meeting"))
                except OSError as error:
                    if error.errno != errno.EADDRINUSE:
                        raise
                else:
                    door.listen(workers())
                    self._admit(door)
                    break
            if turn := self._visit():
                return turn
            time.sleep(_GLANCE_SECONDS)
        relies_on_all = len(set(self._jobs.values())) < len(self._jobs) == workers()
        for guest, link in self._guests.items():
            _tell(link, f"{self._doer(guest) == guest:d} {relies_on_all:d}")
        return Turn(self._doer(rank()) == rank(), relies_on_all)

    def conclude(self, outcome: str) -> str:
        """Passes each doer's outcome, one word, to those who rely on it. Empty if it was lost."""
        if self._host:
            _tell(self._host, outcome)
            return _hear(self._host)
        outcomes = {rank(): outcome} | {g: _hear(link) for g, link in self._guests.items()}
        for guest, link in self._guests.items():
            _tell(link, outcomes[self._doer(guest)])
        return outcomes[self._doer(rank())]

    def _doer(self, worker: int) -> int:
        return min(other for other, job in self._jobs.items() if job == self._jobs[worker])

    def _admit(self, door: socket.socket) -> None:
        patience = 0.1 if self._line in _waited_in_vain else _PATIENCE_SECONDS
        deadline = time.monotonic() + patience
        door.settimeout(_GLANCE_SECONDS)
        while len(self._jobs) + self._gone_on() < len(machine().ranks):
            if time.monotonic() > deadline:
                _waited_in_vain.add(self._line)
                return
            with suppress(TimeoutError, ValueError):
                link = self._link(door.accept()[0])
                guest, job = _hear(link).split()
                self._guests[int(guest)], self._jobs[int(guest)] = link, job
        _waited_in_vain.discard(self._line)

    def _visit(self) -> Turn | None:
        """None if the host's door was not yet open, or has closed."""
        with socket.socket(socket.AF_UNIX) as connection:
            if connection.connect_ex(address("meeting")):
                return None
            link = self._link(connection)
        _tell(link, f"{rank()} {self._job}")
        if not (words := _hear(link).split()):
            return None
        self._host = link
        return Turn(*(word == "1" for word in words))

    def _link(self, connection: socket.socket) -> TextIO:
        with connection:  # It stays open for as long as the file does.
            connection.settimeout(None)
            link = connection.makefile("rw")
        self.callback(_hang_up, link)
        return link


def _tell(link: TextIO, words: str) -> None:
    with suppress(OSError):
        print(words, file=link, flush=True)


def _hear(link: TextIO) -> str:
    with suppress(OSError):
        return link.readline().strip()
    return ""


def _hang_up(link: TextIO) -> None:
    with suppress(OSError):
        link.close()
