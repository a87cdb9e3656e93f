"""Names at which the workers of one run reach each other outside the order of collectives.

They are abstract Unix sockets, which have no file and vanish with their last user.
"""

import os
from functools import cache

from abreast._runtime.place import machine


@cache
def run_name() -> str:
    """A name that all workers of this run on this machine compute alike, and no other run does."""
    if descriptor := os.environ.get("ABREAST_GROUP_FD"):
        return f"group{os.fstat(int(descriptor)).st_ino}"
    return machine().name


def address(purpose: str) -> str:
    return f"\0abreast-{os.getuid()}-{run_name()}-{purpose}"
