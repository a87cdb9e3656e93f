"""This worker's row on the launcher's board, which shows what it is doing.

With no launcher, and in a forked process, nothing is shown.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from abreast._native.board import Activity, Row

__all__ = ["Activity", "attach", "show_step", "showing"]

_row = Row()


def attach(rank: int) -> None:
    global _row
    descriptor = int(os.environ.pop("ABREAST_BOARD_FD"))
    _row = Row.open(descriptor, rank)
    os.close(descriptor)
    os.register_at_fork(after_in_child=_detach)


def _detach() -> None:
    global _row
    _row = Row()


def show_step(finished: int) -> None:
    """Shows how many steps this worker has finished."""
    _row.show_step(finished)


@contextmanager
def showing(activity: Activity) -> Iterator[None]:
    _row.begin(activity)
    try:
        yield
    finally:
        _row.end(activity)
