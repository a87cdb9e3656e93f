"""The kernel. The lead is an ordinary IPython kernel, and hands each cell to the other workers."""

import os
import pickle
import signal
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any

from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelapp import IPKernelApp

from abreast._commands.notebook import shell
from abreast._commands.notebook.cells import Cells
from abreast._compat import patched
from abreast._effects.actor import ledger
from abreast._runtime.place import alone, rank, workers
from abreast._transport import connect

Cell = tuple[str, bool, bool]
"""Its code, whether it is silent, and whether it goes into the history."""


def _hand_out(cell: Cell | None) -> Cell | None:
    if workers() == 1:
        return cell
    return pickle.loads(connect().exchange(pickle.dumps(cell), "waiting for a cell")[0])


def _typed(ask: Any = None, *args: Any, **kwargs: Any) -> str:
    done = ledger.meet(0, 0, lambda: ask(*args, **kwargs), actor=0) if ledger.is_in_step() else None
    return done.result() if done else ask(*args, **kwargs)


class Kernel(IPythonKernel):
    cells: Cells
    between_cells = ExitStack()
    """Whatever else the lead does, such as completing a name, it does alone."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        shell.run_commands_once(self.shell)

    async def do_execute(
        self, code: str, silent: bool, store_history: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        executing = super().do_execute(code, silent, store_history, *args, **kwargs)
        if threading.current_thread() is not threading.main_thread():
            return await executing
        self.between_cells.close()
        try:
            _hand_out((code, silent, store_history))
            with self.cells.running(self.shell.user_ns):  # type: ignore[union-attr]
                return await executing
        finally:
            self.between_cells.enter_context(alone())

    def pre_handler_hook(self) -> None:
        """`Cells` handles the signal."""

    post_handler_hook = pre_handler_hook

    def _send_interrupt_children(self) -> None:
        self.cells.ask_to_stop()

    def raw_input(self, prompt: str = "") -> str:
        return _typed(super().raw_input, prompt)

    def getpass(self, *args: Any, **kwargs: Any) -> str:
        return _typed(super().getpass, *args, **kwargs)


class App(IPKernelApp):
    def init_signal(self) -> None:
        """`Cells` handles the signal."""

    def init_poller(self) -> None:
        """Jupyter is not this process's parent, so it is watched by its id."""
        if self.parent_handle:
            threading.Thread(target=_end_with, args=[self.parent_handle], daemon=True).start()


def _end_with(process: int) -> None:
    """It polls, as ipykernel does: conda's builds of Python may have no `os.pidfd_open`."""
    with suppress(ProcessLookupError):
        while True:
            os.kill(process, 0)
            time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL)


def _lead(cells: Cells) -> None:
    Kernel.cells = cells
    with Kernel.between_cells as stack:
        stack.enter_context(alone())
        App.launch_instance(kernel_class=Kernel)
    _hand_out(None)


def _follow(cells: Cells) -> None:
    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    for patch in (patched.INPUT, patched.PASSWORD):
        patch.put(lambda *_, **__: _typed())
    own = shell.make()
    while cell := _hand_out(None):
        code, silent, store_history = cell
        with cells.running(own.user_ns):
            own.run_cell(code, store_history, silent)


if __name__ == "__main__":
    # The next cell may train a larger model, and workers that were shed don't come back.
    os.environ.pop("ABREAST_AUTO", None)
    (_follow if rank() else _lead)(Cells())
