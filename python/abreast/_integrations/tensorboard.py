"""TensorBoard, which writes from a thread: only the actor's writer is ever started."""

from typing import Any

from abreast._compat import patched
from abreast._effects.actor import ledger
from abreast._runtime.place import rank


def prepare() -> None:
    for patch in patched.EVENTS_START:
        patch.around(_start)
    for patch in patched.EVENTS_FINISH:
        patch.around(_finish)


def _start(plain: Any, writer: Any, logdir: Any, *args: Any, **kwargs: Any) -> None:
    if (site := ledger.here()) is None:
        return plain(writer, logdir, *args, **kwargs)
    done = ledger.meet(site, str(logdir), lambda: plain(writer, logdir, *args, **kwargs))
    assert done
    done.result()
    writer.abreast_actor = done.actor
    if not done.is_own:
        writer.get_logdir = lambda: logdir
        writer.add_event = writer.reopen = lambda event=None: None


def _finish(plain: Any, writer: Any) -> None:
    actor = getattr(writer, "abreast_actor", None)
    if actor in (None, rank()):
        plain(writer)
    if actor is not None:
        ledger.wait_for(actor)
