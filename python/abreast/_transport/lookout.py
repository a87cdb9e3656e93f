"""Shows the launcher a collective that is stuck on a GPU.

The hosts only enqueue it, and go on until the script reads a value. So they never wait for one
another, and the hang would look like a long step.
"""

import threading
from typing import Any

from abreast._runtime.board import Activity, showing

_SECONDS_BETWEEN_LOOKS = 0.25


class Lookout:
    def __init__(self) -> None:
        self._latest: list[Any] = []
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def wait(self, work: Any) -> None:
        """Has the device wait for a collective. They end in order, so the latest tells of all."""
        self._latest[:] = [work]
        if self._thread is None:
            self._stopping.clear()
            self._thread = threading.Thread(target=self._look, name="abreast-lookout", daemon=True)
            self._thread.start()
        work.wait()

    def stop(self) -> None:
        if self._thread:
            self._stopping.set()
            self._thread.join()
            self._thread = None

    def _look(self) -> None:
        while not self._stopping.wait(_SECONDS_BETWEEN_LOOKS):
            if self._latest and not (work := self._latest.pop()).is_completed():
                with showing(Activity.ON_DEVICE):
                    while not (work.is_completed() or self._stopping.wait(_SECONDS_BETWEEN_LOOKS)):
                        pass
            work = None  # It holds the collective's tensors.
