"""Run a one-device PyTorch script on any number of devices, with the same result.

`abreast run train.py` needs none of these names. They are for options, and for other launchers.

Importing this package imports no torch and starts no thread: each name that needs torch is
loaded at its first use.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from abreast._errors import AbreastError, CheckpointError, OutOfStep, WorkerLost
from abreast._native import __version__

if sys.platform == "linux":
    from abreast import _cluster
    from abreast._runtime.place import device, workers
    from abreast._runtime.place import rank_for_the_script as rank

    _cluster.prepare()
else:
    from abreast._unsupported import device, loader, once, parallel, rank, resume, workers

if TYPE_CHECKING:
    from abreast._loader import loader
    from abreast._once import once
    from abreast._parallel import parallel
    from abreast._resume import resume

__all__ = [
    "AbreastError",
    "CheckpointError",
    "OutOfStep",
    "WorkerLost",
    "__version__",
    "device",
    "loader",
    "once",
    "parallel",
    "rank",
    "resume",
    "workers",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'abreast' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"abreast._{name}"), name)
    return value
