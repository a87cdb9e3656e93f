"""Makes a script that every worker runs act on the outside world as one process would.

`install` imports no torch, which is adapted when the script imports it.
"""

from types import ModuleType

from abreast._compat.imports import after_import
from abreast._effects import shared_paths
from abreast._effects.address import run_name
from abreast._runtime.place import workers


def install() -> None:
    """Called once by each worker, before the script."""
    after_import("torch", _adapt_torch)
    if workers() > 1:
        run_name()  # Read now, before the transport takes over the descriptor that it comes from.
        shared_paths.watch()


def _adapt_torch(_torch: ModuleType) -> None:
    from abreast._effects import data_parallel, save

    save.install()
    data_parallel.install()
