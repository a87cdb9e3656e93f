"""h5py: the others write to a private copy, so the script can read back what it has written."""

import os
import tempfile
from pathlib import Path
from typing import Any

from abreast._compat import patched
from abreast._effects.actor import ledger, paths
from abreast._runtime.place import alone


def prepare() -> None:
    patched.H5PY_OPEN.around(_open_file)
    patched.H5PY_CLOSE.around(_close_file)


def _open_file(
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


def _close_file(plain: Any, file: Any) -> None:
    plain(file)
    if (actor := vars(file).pop("abreast_actor", None)) is not None:
        ledger.wait_for(actor)
