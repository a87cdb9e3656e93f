"""Functions of any library that write a whole file, at a path among their arguments."""

import os
from typing import Any

from abreast._compat import patched
from abreast._effects.actor import paths


def prepare() -> None:
    for patch in patched.WRITERS:
        patch.around(_write)


def _write(plain: Any, /, *args: Any, **kwargs: Any) -> Any:
    has_path = any(isinstance(value, str | os.PathLike) for value in (*args, *kwargs.values()))
    return paths.on_paths(plain, *args, **kwargs) if has_path else plain(*args, **kwargs)
