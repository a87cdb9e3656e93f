"""Hears a scheduler's request to stop, which the run obeys at its next boundary."""

import signal
import threading
from types import FrameType
from typing import Any

from abreast._compat.cpython import import_in_fork_server

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class StopRequest:
    """Turns SIGTERM and SIGUSR1 into a flag. A handler of the script's own is called as well."""

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self._replaced: dict[int, Any] = {}
        import_in_fork_server("abreast._runtime.fork_server")

    def listen(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for number in STOP_SIGNALS:
            if number not in self._replaced:
                self._replaced[number] = signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.signal = signal.Signals(number)
        if callable(replaced := self._replaced.get(number)):
            replaced(number, frame)

    def ignore(self) -> None:
        """For a run that is saving its last checkpoint: schedulers repeat their signals."""
        for number in self._replaced:
            signal.signal(number, signal.SIG_IGN)

    def release(self) -> None:
        """Gives the signals back, as no boundary will come at which to act on them."""
        if threading.current_thread() is not threading.main_thread():
            return
        while self._replaced:
            number, replaced = self._replaced.popitem()
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL if replaced is None else replaced)
