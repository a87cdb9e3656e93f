"""Forks the followers from the lead, and gives each its own descriptors and environment."""

import atexit
import gc
import json
import os
import sys
from contextlib import suppress
from typing import TypedDict

from abreast._commands.worker import launcher
from abreast._native import cli


class WorkerPlan(TypedDict):
    """One worker's part of the launcher's plan."""

    environment: dict[str, str]
    streams: list[int | None]
    kept: list[int]


def fork_followers() -> None:
    """Returns once in every worker."""
    plans: list[WorkerPlan] = json.loads(os.environ.pop("ABREAST_FORKS"))
    # A collection writes to every object that it visits, which would copy all the shared pages.
    gc.freeze()
    rank = _fork(plans) if len(plans) > 1 else 0
    atexit.register(_quieten_triton, rank)
    if rank > 0:
        for name in plans[0]["environment"]:
            os.environ.pop(name, None)
        os.environ.update(plans[rank]["environment"])
        for stream, descriptor in enumerate(plans[rank]["streams"]):
            if descriptor is not None:
                os.dup2(descriptor, stream)

    kept = set(plans[rank]["kept"])
    inherited = {n for plan in plans for n in (*plan["streams"], *plan["kept"]) if n is not None}
    for descriptor in inherited - kept:
        os.close(descriptor)
    for descriptor in kept:
        os.set_inheritable(descriptor, False)


def _quieten_triton(rank: int) -> None:
    """As Python ends, its bindings report every object that was never collected as a leak.

    Collecting them all takes a second. A follower, whose script and exit handlers have had their
    say by now, closes its log instead.
    """
    if "triton" not in sys.modules:
        return
    if rank == 0:
        return gc.unfreeze()
    with suppress(AttributeError, OSError, ValueError):
        sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _fork(plans: list[WorkerPlan]) -> int:
    """Forks by way of a process that exits at once, so that the lead's parent adopts the followers.

    The lead's parent is the keeper, which reports their exits. The lead is left with no child that
    its script does not know of.
    """
    keeper = os.getppid()
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    adopted, announce_adopted = os.pipe()
    if go_between := os.fork():
        _, status = os.waitpid(go_between, 0)
        os.close(adopted)
        os.close(announce_adopted)
        if status != 0:
            raise OSError(f"cannot fork {len(plans) - 1} more workers: too many processes?")
        return 0

    try:
        os.close(announce_adopted)
        for rank, plan in enumerate(plans[1:], start=1):
            if follower := os.fork():
                descriptor = int(plan["environment"]["ABREAST_MESSAGES_FD"])
                launcher.send({"forked": {"pid": follower}}, descriptor)
            else:
                os.read(adopted, 1)
                os.close(adopted)
                cli.die_with(keeper)
                return rank
    except BaseException:
        os._exit(1)
    os._exit(0)
