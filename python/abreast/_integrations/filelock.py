"""filelock: the lead holds a lock for all."""

import sys
from typing import Any

from abreast._compat import patched
from abreast._effects.actor import callers, ledger, paths
from abreast._runtime.place import rank


def prepare() -> None:
    patched.FILELOCK.around(_hold)


def _hold(plain: Any, lock: Any, /, *args: Any, **kwargs: Any) -> Any:
    path = paths.absolute(lock.lock_file)
    site = None if callers.is_left_alone(path) else ledger.here()
    if site is None or (plain.__name__ == "release" and rank() and lock.is_locked):
        return plain(lock, *args, **kwargs)
    own = []
    done = ledger.meet(site, path, lambda: own.append(plain(lock, *args, **kwargs)), actor=0)
    if done is None:
        return plain(lock, *args, **kwargs)
    done.result()
    return own[0] if own else sys.modules["filelock"].AcquireReturnProxy(lock=lock)
