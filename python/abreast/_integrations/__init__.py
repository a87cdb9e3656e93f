"""A file for each library that the one actor can't see into: it writes from native code, from a
thread or to a service. None is imported here; each is adapted when the script imports it."""

from importlib import import_module

from abreast._compat.imports import after_import
from abreast._integrations import filelock, h5py, log_files, mlflow, tensorboard, wandb, writers
from abreast._runtime.place import rank


def install() -> None:
    """Called once by each worker, before the script."""
    if rank() > 0:
        wandb.disable()


def prepare() -> None:
    """Called with the actor's own `prepare`."""
    for library in (filelock, h5py, log_files, mlflow, tensorboard, wandb, writers):
        library.prepare()
    after_import("sqlite3", lambda _: import_module("abreast._integrations.sqlite").adapt())
