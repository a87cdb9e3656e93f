"""What `abreast run` does for a script that knows nothing of it, unless the run is `--explicit`."""

import os
from types import ModuleType
from typing import Any

from abreast import _integrations
from abreast._compat import patched
from abreast._compat.imports import after_import
from abreast._effects import actor
from abreast._effects.actor import ledger
from abreast._integrations import trainers
from abreast._native import comm
from abreast._runtime.place import place
from abreast._transport import connect
from abreast._transport.gpu import WithGpus
from abreast._transport.shared import SharedMemory


def prepare(workers: int) -> comm.Book | None:
    """Called before torch is imported. The book is for `start`."""
    if workers == 1 or os.environ.get("ABREAST_EXPLICIT") == "1":
        return None
    actor.prepare()
    _integrations.prepare()
    return comm.Book()


def start(book: comm.Book | None) -> None:
    """Workers that another launcher has started open the lead's book, if they share its machine."""
    if book is None:
        return
    link = connect()
    host = link.host if isinstance(link, WithGpus) else link
    if not isinstance(host, SharedMemory):
        return
    if place().job:
        book = comm.Book.open(
            link.exchange(book.ticket().encode(), "opening the ledger")[0].decode()
        )
        link.barrier("having opened the ledger")
    actor.start(host.group, book)
    trainers.install()
    after_import("torch", _adapt_torch)


def _adapt_torch(_torch: ModuleType) -> None:
    from abreast._unedited import loaders, models

    models.install()
    loaders.install()
    patched.PROCESS_GROUP.around(_start_own_group)


def _start_own_group(plain: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Such a script divides its work itself."""
    ledger.close()
    return plain(*args, **kwargs)
