"""What a Python worker does before and after its script.

The launcher starts one interpreter, the lead. It imports torch where that changes nothing, and then
forks the other workers, so that a machine pays for the import once. Each worker takes its seeds and
runs the script as `python` would. An error is not printed here but sent to the launcher, which
shows one copy of the first.
"""

import os
import sys
import threading

from abreast import _effects, _integrations, _optim, _transport, _unedited
from abreast._commands import check
from abreast._commands.worker import forking, launcher, preload, seeds, terminal
from abreast._commands.worker.program import Program
from abreast._compat.cpython import wait_for_threads
from abreast._compat.imports import after_import
from abreast._native import cli
from abreast._runtime import board, own_card, record
from abreast._runtime.place import place
from abreast._runtime.report import advise_on_memory


def main() -> int:
    """Runs the program that the command line names, and returns the exit code."""
    program = Program.from_words(sys.argv[1:])
    worker = os.getpid()
    try:
        program.take_over_paths()
        book = _unedited.prepare(int(os.environ["ABREAST_WORKERS"]))
        preload.import_torch(program.source_files())
        typed = terminal.Channels.open(int(os.environ["ABREAST_WORKERS"]))
        forking.fork_followers()
        worker = os.getpid()
        _settle_in(typed)
        _unedited.start(book)
        run_to_end(program, worker)
    except BaseException as error:
        if os.getpid() != worker:
            raise  # In a process that the script has forked, which is no worker.
        sys.last_value = error  # As Python leaves it for exit handlers.
        advise_on_memory(error)
        code = launcher.report(error)
        if launcher.is_echo(error) and (checkpoints := sys.modules.get("abreast._resume")):
            checkpoints.rescue()
        return code
    # The lead exits in full, for the sake of profilers and drivers that write as they unload.
    if os.getpid() == worker and place().rank > 0 and place().device == "cpu":
        cli.skip_native_exit_handlers()
    return 0


def _settle_in(typed: terminal.Channels) -> None:
    rank = place().rank
    if record.start():
        after_import("torch", record.hook)
    # The place is remembered from here on. A program that the script starts is no worker.
    del os.environ["ABREAST_RANK"], os.environ["ABREAST_WORKERS"]
    board.attach(rank)
    launcher.offer_stack()
    terminal.share(typed, rank)
    seeds.sow(int(os.environ["ABREAST_SEED"]))
    own_card.keep_own_card()
    _effects.install()
    _integrations.install()
    after_import("torch", _optim.install)
    check.install()


def run_to_end(program: Program, worker: int) -> None:
    """Runs the program and, in the process `worker`, meets the others a last time."""
    try:
        program.run()
    except SystemExit as stop:
        if not (stop.code is None or (isinstance(stop.code, int) and stop.code % 256 == 0)):
            raise
    if os.getpid() == worker:
        if sum(not thread.daemon for thread in threading.enumerate()) > 1:
            # The script is not over while its threads run. This is how Python itself waits.
            wait_for_threads()
        _transport.finish()
