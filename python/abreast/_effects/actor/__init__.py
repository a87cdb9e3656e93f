"""One actor: the world outside sees one process, and all workers learn the same from it.

A call that changes the world is a meeting, at which the lead makes it for all. What the script
learns, such as the time, is what the lead has learnt. docs/side-effects.md lists the calls.
"""

from abreast._compat.cpython import follow_patched_files
from abreast._effects.actor import clock, commands, files, identity, ledger, paths
from abreast._native import comm


def prepare() -> None:
    """Puts stand-ins in place before a library keeps a plain function. They wait for `start`."""
    for part in (clock, commands, files, identity, paths):
        part.prepare()
    follow_patched_files()


def start(group: comm.Group, book: comm.Book) -> None:
    clock.share(ledger.open_in(group, book))
    identity.learn()
