"""A script as one rank of a job that torchrun, MPI, Slurm or Ray has started.

What `abreast run` does before a script, such a rank does at its first abreast call. Until then it
may be any distributed program that happens to import this package, and is left alone.
"""

import atexit
import os
import sys
import threading
import traceback

from abreast._errors import AbreastError
from abreast._native import cluster
from abreast._runtime.place import place

_is_enlisted = False


def prepare() -> None:
    """Called as the package is imported, since a script moves its model before it calls abreast."""
    if job := cluster.current():
        from abreast._runtime.own_card import make_current

        make_current(job.local_rank)


def enlist() -> None:
    """Meets the other ranks and agrees on the generators. Only a rank's first call acts."""
    if place().job and not _is_enlisted:
        from abreast._cluster.seeds import take_generators

        settle_in()
        take_generators()
        # In another thread the script is a function of Ray's, whose process it does not end.
        if threading.current_thread() is threading.main_thread():
            atexit.register(_finish_at_exit)


def settle_in() -> None:
    global _is_enlisted
    from abreast import _effects, _integrations, _transport
    from abreast._runtime import report

    place().thread = threading.current_thread()
    _transport.connect()
    _is_enlisted = True
    os.environ[cluster.JOINED_VARIABLE] = "1"
    if place().rank > 0:
        # Standard error is left for this rank's own failure.
        report.fall_silent()
        sys.stdout.flush()
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), 1)
    _effects.install()
    _integrations.install()


def _finish_at_exit() -> None:
    from abreast._compat.cpython import run_exit_handlers
    from abreast._transport import finish

    # After an error, the others learn of it from this process's end.
    if os.getpid() != place().process or hasattr(sys, "last_value"):
        return
    try:
        finish()
    except AbreastError as error:
        # An error in an exit handler would leave the exit code at 0.
        sys.stderr.write("".join(traceback.format_exception_only(error)))
        atexit.unregister(_finish_at_exit)
        run_exit_handlers()
        sys.stdout.flush()
        os._exit(1)
