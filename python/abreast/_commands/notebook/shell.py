"""An IPython shell with no front end: the followers', and all workers' for a notebook's file."""

import json
from pathlib import Path
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from abreast._compat.patches import StandIn
from abreast._effects.actor import ledger
from abreast._errors import AbreastError

_SCRIPT_MAGICS = {"script", "bash", "sh", "perl", "ruby", "python", "python3", "pypy"}


class Shell(InteractiveShell):
    def enable_gui(self, gui: str | None = None) -> None:
        """`%matplotlib` asks for an event loop, and there is no window."""

    def showtraceback(self, *args: Any, **kwargs: Any) -> None:
        """The lead's kernel shows an error, or else the launcher."""

    showsyntaxerror = showtraceback

    def ask_exit(self) -> None:
        """The lead says when it is over."""


def make() -> Shell:
    shell = Shell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    run_commands_once(shell)
    return shell


def run_commands_once(shell: Any) -> None:
    """For `!command`, `%%bash` and their like."""

    def run(plain: Any, command: str, /, *args: Any, **kwargs: Any) -> Any:
        command = shell.var_expand(command, depth=2)

        def call() -> tuple[Any, Any]:
            literal = command.replace("{", "{{").replace("}", "}}").replace("$", "$$")
            return plain(literal, *args, **kwargs), shell.user_ns.get("_exit_code")

        output, shell.user_ns["_exit_code"] = ledger.act(
            ledger.here(for_abreast=True), command, call
        )
        return output

    for name in ("system", "getoutput"):
        setattr(shell, name, StandIn(getattr(shell, name), run))

    def run_magic(plain: Any, name: str, /, *args: Any) -> Any:
        site = ledger.here(for_abreast=True) if name in _SCRIPT_MAGICS else None
        return ledger.act(site, args, lambda: plain(name, *args))

    shell.run_cell_magic = StandIn(shell.run_cell_magic, run_magic)


def run_file(path: Path) -> None:
    """Runs the cells in order, up to the first error."""
    try:
        cells = json.loads(path.read_bytes())["cells"]
        sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    except (ValueError, KeyError, TypeError) as error:
        raise AbreastError(
            f"cannot run `{path.name}`\n  cause: it is not a notebook of format 4 ({error!r})\n"
            "hint: open it in Jupyter, and save it again"
        ) from None
    shell = make()
    for source in sources:
        shell.run_cell(source, store_history=True).raise_error()
