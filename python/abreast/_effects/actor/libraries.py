"""Adapters for the libraries that write from native code, from a thread or to a service."""

import inspect
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from abreast._effects.actor import callers, ledger, paths
from abreast._imports import after_import
from abreast._place import alone, place, rank

_WRITERS = {
    "safetensors": "serialize_file",
    "cv2": "imwrite",
    "pyarrow.parquet": "write_table",
    "urllib.request": "urlretrieve",
    "torch.hub": "download_url_to_file",
    "torch.jit": "save",
}
"""Functions that write a whole file, at a path among their arguments."""


def prepare() -> None:
    for module, name in _WRITERS.items():
        after_import(module, partial(_adapt_writer, name))
    for module, adapt in _ADAPTERS.items():
        after_import(module, adapt)


def _adapt_writer(name: str, module: Any) -> None:
    if hasattr(module, name):  # The script's own module may have that name.
        ledger.replace(module, name, _write)


def _write(plain: Any, /, *args: Any, **kwargs: Any) -> Any:
    has_path = any(isinstance(value, str | os.PathLike) for value in (*args, *kwargs.values()))
    return paths.on_paths(plain, *args, **kwargs) if has_path else plain(*args, **kwargs)


def _sqlite(_module: Any) -> None:
    from abreast._effects.actor import sqlite

    sqlite.adapt()


def _h5py(h5py: Any) -> None:
    """The others write to a private copy, so the script can read back what it has written."""

    def open_file(
        plain: Any, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> None:
        is_written = isinstance(name, str | os.PathLike) and mode != "r"
        if not is_written or (site := ledger.here()) is None:
            return plain(file, name, mode, *args, **kwargs)
        path = Path(name)

        def open_for_all() -> bytes:
            contents = path.read_bytes() if mode in ("a", "r+") and path.exists() else b""
            plain(file, name, mode, *args, **kwargs)
            return contents

        done = ledger.meet(site, paths.absolute(path), open_for_all)
        assert done
        contents, file.abreast_actor = done.result(), done.actor
        if not done.is_own:
            with alone(), tempfile.NamedTemporaryFile() as own:
                Path(own.name).write_bytes(contents)
                plain(file, own.name, "r+" if contents else "w", *args, **kwargs)

    def close_file(plain: Any, file: Any) -> None:
        plain(file)
        if (actor := vars(file).pop("abreast_actor", None)) is not None:
            _await(actor)

    ledger.replace(h5py.File, "__init__", open_file)
    ledger.replace(h5py.File, "close", close_file)


def _await(actor: int) -> None:
    if (site := ledger.here()) is not None:
        ledger.meet(site, 0, lambda: None, actor, gathers=False)


def _event_files(module: Any) -> None:
    """TensorBoard writes from a thread. Only the actor's writer is ever started."""

    def start(plain: Any, writer: Any, logdir: Any, *args: Any, **kwargs: Any) -> None:
        if (site := ledger.here()) is None:
            return plain(writer, logdir, *args, **kwargs)
        done = ledger.meet(site, str(logdir), lambda: plain(writer, logdir, *args, **kwargs))
        assert done
        done.result()
        writer.abreast_actor = done.actor
        if not done.is_own:
            writer._logdir, writer.add_event, writer.reopen = (
                logdir,
                lambda event: None,
                lambda: None,
            )

    def finish(plain: Any, writer: Any) -> None:
        actor = getattr(writer, "abreast_actor", None)
        if actor in (None, rank()):
            plain(writer)
        if actor is not None:
            _await(actor)

    ledger.replace(module.EventFileWriter, "__init__", start)
    for name in ("flush", "close"):
        ledger.replace(module.EventFileWriter, name, finish)


def _mlflow(module: Any) -> None:
    """Every call of the tracking service, whether its store is a folder, a database or a server."""

    def call(plain: Any, /, *args: Any, **kwargs: Any) -> Any:
        job = repr((args[1:], kwargs)) if place().is_known and "log" in plain.__name__ else 0
        return ledger.act(ledger.here(), job, lambda: plain(*args, **kwargs))

    client = module.TrackingServiceClient
    for name, member in list(vars(client).items()):
        if inspect.isfunction(member) and not name.startswith("_"):
            ledger.replace(client, name, call)


def _wandb(wandb: Any) -> None:
    """The others' runs are disabled, and take the name and the settings that the service gave."""

    def init(plain: Any, /, *args: Any, **kwargs: Any) -> Any:
        runs = []

        def start() -> dict[str, Any]:
            runs.append(run := plain(*args, **kwargs))
            return {"id": run.id, "name": run.name, "config": dict(run.config)}

        done = None if (site := ledger.here()) is None else ledger.meet(site, 0, start, actor=0)
        facts = done.result() if done else {}
        if runs:
            return runs[0]
        run = plain(*args, **kwargs | facts)
        if facts and run.name != facts["name"]:
            run._settings.run_name = facts["name"]  # A disabled run makes up its own.
        return run

    if hasattr(wandb, "sdk"):
        ledger.replace(wandb, "init", init)


def _log_handlers(handlers: Any) -> None:
    """The lead says when a log is to be rotated, as the others' lines may have other lengths."""

    def should_roll_over(plain: Any, handler: Any, record: Any) -> Any:
        if handler.stream is None and ledger.is_in_step():
            handler.stream = handler._open()
        site = ledger.here()
        return ledger.act(site, handler.baseFilename, lambda: plain(handler, record), gathers=False)

    def reopen(plain: Any, handler: Any) -> None:
        if not (ledger.is_in_step() and rank()):
            with alone():
                plain(handler)

    for kind in (handlers.RotatingFileHandler, handlers.TimedRotatingFileHandler):
        ledger.replace(kind, "shouldRollover", should_roll_over)
    ledger.replace(handlers.WatchedFileHandler, "reopenIfNeeded", reopen)


def _filelock(filelock: Any) -> None:
    """The lead holds a lock for all."""

    def hold(plain: Any, lock: Any, /, *args: Any, **kwargs: Any) -> Any:
        path = paths.absolute(lock.lock_file)
        site = None if callers.is_left_alone(path) else ledger.here()
        if site is None or (plain.__name__ == "release" and rank() and lock.is_locked):
            return plain(lock, *args, **kwargs)
        own = []
        done = ledger.meet(site, path, lambda: own.append(plain(lock, *args, **kwargs)), actor=0)
        if done is None:
            return plain(lock, *args, **kwargs)
        done.result()
        return own[0] if own else filelock.AcquireReturnProxy(lock=lock)

    for name in ("acquire", "release"):
        ledger.replace(filelock.BaseFileLock, name, hold)


_ADAPTERS: dict[str, Callable[[Any], None]] = {
    "sqlite3": _sqlite,
    "logging.handlers": _log_handlers,
    "h5py": _h5py,
    "filelock": _filelock,
    "wandb": _wandb,
    "mlflow.tracking._tracking_service.client": _mlflow,
    "tensorboard.summary.writer.event_file_writer": _event_files,
    "tensorboardX.event_file_writer": _event_files,
}
