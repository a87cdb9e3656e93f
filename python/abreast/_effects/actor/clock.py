"""The clock reads the same on all workers, so a script may act on it."""

import datetime
import sys
import time
from functools import update_wrapper
from typing import Any

from abreast._compat.cpython import set_on_builtin_type
from abreast._effects.actor import callers, ledger
from abreast._native import comm
from abreast._place import rank

_CLOCKS = "time", "monotonic", "perf_counter", "process_time"
_now = comm.Clock(time.time)
"""Takes the number of frames between its caller and the reader."""


def prepare() -> None:
    for name in (*_CLOCKS, *(f"{clock}_ns" for clock in _CLOCKS)):
        plain = getattr(time, name)
        setattr(time, name, update_wrapper(comm.Clock(plain), plain))
    for name in ("localtime", "gmtime", "ctime"):
        ledger.replace(time, name, _of_seconds)
    ledger.replace(time, "asctime", _asctime)
    ledger.replace(time, "strftime", _strftime)
    set_on_builtin_type(datetime.datetime, "now", classmethod(now))
    set_on_builtin_type(datetime.datetime, "utcnow", classmethod(utcnow))
    set_on_builtin_type(datetime.date, "today", classmethod(today))


def share(own: comm.Ledger) -> None:
    comm.Clock.share(own, rank() == 0, sys._getframe, callers.digest_of)


def _of_seconds(plain: Any, seconds: float | None = None, /) -> Any:
    return plain(_now(2) if seconds is None else seconds)


def _asctime(plain: Any, /, *when: Any) -> str:
    return plain(*when or [time.localtime(_now(2))])


def _strftime(plain: Any, format: str, /, *when: Any) -> str:
    return plain(format, *when or [time.localtime(_now(2))])


def now(cls: Any, tz: datetime.tzinfo | None = None) -> Any:
    return cls.fromtimestamp(_now(1), tz)


def utcnow(cls: Any) -> Any:
    return cls.fromtimestamp(_now(1), datetime.timezone.utc).replace(tzinfo=None)


def today(cls: Any) -> Any:
    return cls.fromtimestamp(_now(1))
