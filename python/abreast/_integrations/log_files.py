"""`logging`: the lead says when a log is rotated, as the others' lines may have other lengths."""

from typing import Any

from abreast._compat import patched
from abreast._compat.cpython import open_log
from abreast._effects.actor import ledger
from abreast._runtime.place import alone, rank


def prepare() -> None:
    for patch in patched.LOG_ROTATIONS:
        patch.around(_should_roll_over)
    patched.LOG_REOPEN.around(_reopen)


def _should_roll_over(plain: Any, handler: Any, record: Any) -> Any:
    if handler.stream is None and ledger.is_in_step():
        open_log(handler)
    site = ledger.here()
    return ledger.act(site, handler.baseFilename, lambda: plain(handler, record), gathers=False)


def _reopen(plain: Any, handler: Any) -> None:
    if not (ledger.is_in_step() and rank()):
        with alone():
            plain(handler)
