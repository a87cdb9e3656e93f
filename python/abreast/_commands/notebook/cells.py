"""Keeps the workers in step from one cell to the next, through errors and interrupts.

An interrupt is raised where all workers are at one line: on entering a model, or in `time.sleep`.
If they come to neither within a moment, it is a signal after all, and the others take the lead's
state afterwards.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from abreast._compat import patched
from abreast._compat.imports import after_import
from abreast._effects.actor import ledger
from abreast._errors import OutOfStep
from abreast._runtime.place import place, workers
from abreast._runtime.report import note
from abreast._transport import connect

_SECONDS_TO_STOP_TOGETHER = 1.5
_LONGEST_NAP = 0.05
_SCALARS = (bool, int, float, complex, str, bytes, type(None))


class Cells:
    def __init__(self) -> None:
        own = b"%d" % place().process
        self.pids = [
            *map(int, connect().exchange(own, "starting a kernel") if workers() > 1 else [own])
        ]
        self.is_running = self.was_signalled = False
        self.interrupt: threading.Timer | None = None
        """The lead's, from the request until it is raised."""
        signal.signal(signal.SIGINT, self._on_signal)
        patched.SLEEP.around(self._sleep)
        after_import("abreast._engine", lambda engine: engine.on_entry.append(self._look))

    def ask_to_stop(self) -> None:
        """Called on the lead, from another thread."""
        if self.is_running and self.interrupt is None:
            wait = _SECONDS_TO_STOP_TOGETHER if len(self.pids) > 1 else 0
            self.interrupt = threading.Timer(wait, self._signal_all)
            self.interrupt.start()

    def _signal_all(self) -> None:
        if self._take_interrupt():
            for pid in self.pids:
                os.kill(pid, signal.SIGINT)

    def _take_interrupt(self) -> bool:
        timer, self.interrupt = self.interrupt, None
        if timer:
            timer.cancel()
            self.was_signalled |= threading.current_thread() is timer
        return timer is not None

    def _on_signal(self, *_: object) -> None:
        if self.is_running:
            raise KeyboardInterrupt

    def _look(self) -> None:
        if (site := ledger.here(for_abreast=True)) is not None:
            done = ledger.meet(site, 0, self._take_interrupt, actor=0)
            if done and done.value:
                raise KeyboardInterrupt

    def _sleep(self, plain: Any, seconds: float, /) -> None:
        is_the_scripts = ledger.here(for_abreast=True) is not None and not place().is_known
        while is_the_scripts and seconds > _LONGEST_NAP:
            plain(_LONGEST_NAP)
            seconds -= _LONGEST_NAP
            self._look()
        plain(seconds)

    @contextmanager
    def running(self, names: dict[str, Any]) -> Iterator[None]:
        """Around a cell, whose variables are `names`."""
        self.is_running, self.was_signalled = True, False
        try:
            yield
        finally:
            self.is_running = False
            self._take_interrupt()
            if workers() > 1 and self._regroup():
                _take_the_leads(names)

    def _regroup(self) -> bool:
        """Whether the workers have left the cell at different points."""
        are_apart = self.was_signalled
        while True:
            try:
                said = connect().exchange(b"!" * are_apart, "the end of a cell")
            except OutOfStep:
                are_apart = True  # Another worker is still in it, and now gets the same error.
            else:
                return any(said)


def _is_plain_data(value: Any) -> bool:
    items = (
        value.values()
        if type(value) is dict
        else value
        if type(value) in (list, tuple)
        else [value]
    )
    return all(type(item) in _SCALARS for item in items)


def _take_the_leads(names: dict[str, Any]) -> None:
    from abreast._engine import catch_up
    from abreast._once import once

    def has_state(value: Any) -> bool:
        return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")

    def read() -> tuple[dict[str, Any], dict[str, Any]]:
        own = {
            name: value
            for name, value in names.items()
            if name[0] != "_" and name not in ("In", "Out")
        }
        states = {name: value.state_dict() for name, value in own.items() if has_state(value)}
        return {name: value for name, value in own.items() if _is_plain_data(value)}, states

    catch_up()
    values, states = once(read)
    if place().rank:
        names.update(values)
        for name, state in states.items():
            with suppress(KeyError):
                names[name].load_state_dict(state)
    note(
        "the workers left that cell at different points, so all have taken the lead's models, "
        "optimizers and plain variables; make anything else that it changed again",
        key=object(),
    )
