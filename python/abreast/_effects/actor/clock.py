"""The clock reads the same on all workers, so a script may act on it."""

import datetime
import time
from functools import update_wrapper
from typing import Any

from abreast._compat import patched
from abreast._compat.cpython import frame_at
from abreast._effects.actor import callers
from abreast._native import comm
from abreast._runtime.place import rank

_now = comm.Clock(time.time)
"""Takes the number of frames between its caller and the reader."""


def prepare() -> None:
    patched.CLOCKS.replace(lambda plain: update_wrapper(comm.Clock(plain), plain))
    patched.TIME_OF_SECONDS.around(_of_seconds)
    patched.ASCTIME.around(_asctime)
    patched.STRFTIME.around(_strftime)
    patched.NOW.put(classmethod(now))
    patched.UTCNOW.put(classmethod(utcnow))
    patched.TODAY.put(classmethod(today))


def share(own: comm.Ledger) -> None:
    comm.Clock.share(own, rank() == 0, frame_at, callers.digest_of)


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
