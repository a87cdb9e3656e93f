"""How this worker reaches the others. Importing it imports no torch.

Host messages and CPU tensors go through `shared` memory on one machine, and through the `network`
across several. `gpu` adds NCCL to either.
"""

import os
import sys
from functools import cache

from abreast._errors import AbreastError
from abreast._native import comm
from abreast._runtime.place import place
from abreast._transport.base import END_OF_SCRIPT, Pending, Transport
from abreast._transport.gpu import WithGpus
from abreast._transport.shared import SharedMemory

__all__ = ["Pending", "Transport", "connect", "finish"]


@cache
def connect() -> Transport:
    """This worker's transport. Only a run with more than one worker has one."""
    if _is_helper_process():
        raise AbreastError(
            f"a process started by worker {place().rank}, such as a DataLoader's, cannot take part "
            "in collectives\nhint: call parallel models and `abreast.once` from the script itself"
        )
    if job := place().job:
        from abreast._transport.rendezvous import assemble

        host, address = assemble(job)
    else:
        host, address = _inherited(), "127.0.0.1"
    return host if place().device == "cpu" else WithGpus(host, address)


def finish() -> None:
    """Meets the others a last time, so that a worker whose script ended early is named."""
    if place().workers > 1:
        link = connect()
        link.barrier(END_OF_SCRIPT)
        if isinstance(link, WithGpus):
            link.close()


def _inherited() -> Transport:
    fd = os.environ.get("ABREAST_GROUP_FD", "")
    if not fd.isdecimal():
        raise AbreastError(
            f"worker {place().rank} of {place().workers} cannot reach the others\n"
            f"  cause: ABREAST_GROUP_FD is {fd!r}, not a file descriptor\n"
            "hint: start the script with `abreast run`"
        )
    return SharedMemory(comm.Group(int(fd), place().rank))


def _is_helper_process() -> bool:
    # Such a process may be a rank in its own right, as those of `torch.multiprocessing.spawn` are.
    if place().job:
        return os.getpid() != place().process
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None
