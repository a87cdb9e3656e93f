"""Has one worker make a call for all who come to it. The meetings themselves are Rust's."""

import os
import pickle
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from abreast._effects.actor import callers
from abreast._errors import AbreastError, WorkerLost
from abreast._native import comm
from abreast._runtime.place import alone, alone_now, place

_PATIENCE_SECONDS = {False: (30.0, 120.0), True: (2.0, 5.0)}
"""The lead's and a follower's, by whether the script knows its rank and so may take any path."""


@dataclass
class _State:
    ledger: comm.Ledger | None = None
    is_spoilt: bool = False
    """Whether a file was left half written by a worker that has died."""


_state = _State()
on_straying: list[Callable[[], None]] = []
"""Each is called when a follower acts for itself, though the script doesn't know its rank."""


def open_in(group: comm.Group, book: comm.Book) -> comm.Ledger:
    _state.ledger = group.ledger(book, alone_now)
    os.register_at_fork(after_in_child=close)
    return _state.ledger


def close() -> None:
    """From now on every worker acts for itself."""
    if _state.ledger:
        _state.ledger.close()


def is_in_step() -> bool:
    """Whether this is the script's own thread, in the company of other workers."""
    return _state.ledger is not None and _state.ledger.is_in_step()


def here(for_abreast: bool = False) -> int | None:
    """The site of a meeting for the running call, or None if this worker is to make it itself."""
    return callers.site(for_abreast) if is_in_step() else None


@dataclass(frozen=True)
class Done:
    actor: int
    value: Any = None
    error: BaseException | None = None

    @property
    def is_own(self) -> bool:
        return self.actor == place().rank

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


def meet(
    site: int,
    job: Hashable,
    call: Callable[[], Any],
    actor: int | None = None,
    gathers: bool = True,
) -> Done | None:
    """None only if `actor` stays away. Unless it `gathers`, nobody is waited for but the actor."""
    assert _state.ledger
    ledger, rank, own = _state.ledger, place().rank, list[Done]()

    def work(_is_unanimous: bool) -> bytes:
        try:
            if rank and (_state.is_spoilt or not place().is_known) and ledger.has_ended(0):
                raise WorkerLost("worker 0 has ended, and what it has written may be incomplete")
            if rank and gathers and actor is None and not place().is_known:
                for hook in on_straying:
                    hook()
            with alone():
                own.append(Done(rank, call()))
        except Exception as error:
            own.append(Done(rank, error=error))
        return _pickled(own[0])

    found = ledger.meet(site, hash(job), _terms(actor, gathers), work)
    if found is None:
        _state.is_spoilt |= ledger.has_ended(actor or 0)
        return None
    return own.pop() if own else Done(found[0], *pickle.loads(found[1]))


def _terms(actor: int | None, gathers: bool) -> tuple[int | None, bool, float, bool]:
    is_known = place().is_known
    return actor, gathers, _PATIENCE_SECONDS[is_known][place().rank > 0], is_known


def _pickled(done: Done) -> bytes:
    try:
        pickle.loads(message := pickle.dumps((done.value, done.error)))
    except Exception:
        return pickle.dumps((None, done.error and AbreastError(f"on the lead: {done.error!r}")))
    return message


def act(site: int | None, job: Hashable, call: Callable[[], Any], gathers: bool = True) -> Any:
    """What `call` gives, or raises, on one of the workers that come with this job."""
    done = None if site is None else meet(site, job, call, gathers=gathers)
    return call() if done is None else done.result()


def wait_for(actor: int) -> None:
    """Waits until `actor` has reached the running call too."""
    if (site := here()) is not None:
        meet(site, 0, lambda: None, actor, gathers=False)


def all_come(job: int) -> bool:
    """Whether every worker is at the running call, with this same job."""
    if (site := here(for_abreast=True)) is None:
        return False
    assert _state.ledger
    found = _state.ledger.meet(site, job, _terms(None, True), lambda all_came: b"!" * all_came)
    return bool(found and found[1])
