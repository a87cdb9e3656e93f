"""What tells one process from another is the lead's: its id, its entropy, its temporary names.

A script that has asked for its rank may well use these to tell its workers apart, and so gets each
worker's own.
"""

from typing import Any

from abreast._compat import patched
from abreast._compat.cpython import frame_at
from abreast._effects.actor import callers, ledger
from abreast._runtime.place import place

_leads_pid: list[int] = []


class _LeadsPid(int):
    """On a follower, it also equals that worker's own id, which its threads and `once` are told.

    Libraries notice a fork by comparing the ids that they got at two times.
    """

    def __eq__(self, other: object) -> bool:
        return (int(other) if type(other) is _LeadsPid else other) in (int(self), place().process)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(place().process)

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


def prepare() -> None:
    patched.GETPID.around(_getpid)
    patched.KILL.around(_kill)
    for patch in patched.OF_THE_LEAD:
        patch.around(_as_the_lead)


def learn() -> None:
    done = ledger.meet(0, 0, lambda: place().process, actor=0, gathers=False)
    _leads_pid[:] = [done.value] if done else []


def _getpid(plain: Any) -> int:
    is_shared = _leads_pid and ledger.is_in_step() and not place().is_known
    # Python's own library goes by it to notice a fork.
    if not (is_shared and callers.digest_of(code := frame_at(2).f_code)):
        return int(plain())
    return _LeadsPid(_leads_pid[0]) if place().rank and callers.is_library(code) else _leads_pid[0]


def _kill(plain: Any, pid: int, signal: int, /) -> None:
    """To the script, the lead's id is its own."""
    is_own = [pid] == _leads_pid and ledger.is_in_step() and not place().is_known
    plain(place().process if is_own else pid, signal)


def _as_the_lead(plain: Any, /, *args: Any, **kwargs: Any) -> Any:
    site = ledger.here() if ledger.is_in_step() and not place().is_known else None
    return ledger.act(site, plain.__name__, lambda: plain(*args, **kwargs), gathers=False)
