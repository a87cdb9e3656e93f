"""What a worker tells the launcher: how its script ended, and on request where it is."""

import faulthandler
import io
import json
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import redirect_stderr, suppress
from pathlib import Path
from types import TracebackType

from abreast._errors import OutOfStep, WorkerLost

_BOOTSTRAP = f"{Path(__file__).parent}/"


def send(message: object, descriptor: int) -> None:
    with open(descriptor, "w", closefd=False) as pipe:
        pipe.write(json.dumps(message) + "\n")


def offer_stack() -> None:
    """Writes every thread's stack when the launcher signals, which needs no GIL."""
    descriptor = int(os.environ.pop("ABREAST_STACK_FD"))
    # A worker has no controlling terminal, so nothing else sends these. The second is for one that
    # was found stopped: after the stack comes the signal's usual effect, which stops it again.
    faulthandler.register(signal.SIGTTIN, descriptor)
    faulthandler.register(signal.SIGTTOU, descriptor, chain=True)


def report(error: BaseException) -> int:
    """Hands over what Python would print for an uncaught `error`. Returns the exit code."""
    error.__traceback__ = _without_bootstrap(error.__traceback__)
    _uncover_context(error)
    kind, code = _kind(error), _code(error)
    text = _text(error, kind).encode(errors="backslashreplace").decode()
    lines = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    signature = ascii((type(error).__qualname__, lines))
    failing = {"kind": kind, "code": code, "text": text, "signature": signature}
    try:
        send({"failing": failing}, int(os.environ["ABREAST_MESSAGES_FD"]))
    except (KeyError, OSError):
        # The script has closed the descriptor, or cleared the environment.
        with suppress(Exception):
            sys.stderr.write(text)
    return code


def _without_bootstrap(trace: TracebackType | None) -> TracebackType | None:
    entries = []
    while trace is not None:
        if not trace.tb_frame.f_code.co_filename.startswith(_BOOTSTRAP):
            entries.append(trace)
        trace = trace.tb_next
    for entry in reversed(entries):
        entry.tb_next, trace = trace, entry
    return trace


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _uncover_context(error: BaseException) -> None:
    """`OutOfStep` hides the native error behind it, and with it any of the script's own."""
    for link in list(_chain(error)):
        if isinstance(link, OutOfStep) and link.__suppress_context__ and not link.__cause__:
            link.__context__ = link.__context__ and link.__context__.__context__
            link.__suppress_context__ = False


def is_echo(error: BaseException) -> bool:
    """Whether the loss of another worker led to `error`."""
    return any(isinstance(link, WorkerLost) for link in _chain(error))


def _kind(error: BaseException) -> str:
    if isinstance(error, SystemExit) and error.code == os.EX_TEMPFAIL:
        return "exit"
    if is_echo(error):
        return "echo"
    if isinstance(error, SystemExit):
        return "exit"
    # A worker that cleans up after its own error falls out of step, and must be heard first.
    return "out_of_step" if isinstance([*_chain(error)][-1], OutOfStep) else "error"


def _code(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code % 256
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def _text(error: BaseException, kind: str) -> str:
    if isinstance(error, SystemExit):
        return "" if isinstance(error.code, int) else f"{error.code}\n"
    if kind != "echo":
        # The script may have a hook of its own, which formats errors or records them.
        with suppress(BaseException), redirect_stderr(io.StringIO()) as printed:
            sys.excepthook(type(error), error, error.__traceback__)
            return printed.getvalue()
    return "".join(traceback.format_exception(error))
