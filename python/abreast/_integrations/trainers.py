"""Has trainers see one process. They would take a launcher's variables for a job of their own."""

import os
import re
from typing import Any

from abreast._compat import patched
from abreast._compat.imports import after_import
from abreast._effects.actor import ledger

_OF_A_RANK = re.compile(
    r"(LOCAL_|GROUP_|NODE_|ROLE_)?(RANK|WORLD_SIZE)$|TORCHELASTIC_RUN_ID$|JSM_NAMESPACE_"
    r"|OMPI_|PMIX?_|MPI_LOCAL|MV2_COMM_WORLD_"
)
_OF_ONE_TASK = {
    **dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"], "0"),
    **dict.fromkeys(["SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_NNODES"], "1"),
}


def install() -> None:
    """Only when a trainer is about to look, since the script itself may read them."""
    after_import("lightning_utilities", lambda _: _hide_the_launcher())
    patched.ACCELERATE.around(_begin)


def _begin(plain: Any, /, *args: Any, **kwargs: Any) -> None:
    _hide_the_launcher()
    plain(*args, **kwargs)


def _hide_the_launcher() -> None:
    if ledger.is_in_step():
        for name in [*filter(_OF_A_RANK.match, os.environ)]:
            del os.environ[name]
        os.environ.update({name: one for name, one in _OF_ONE_TASK.items() if name in os.environ})
