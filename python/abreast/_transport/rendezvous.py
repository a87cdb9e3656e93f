"""Brings together the ranks that another launcher has started.

They meet in one of torch.distributed's stores and tell each other where they are. Ranks of a single
machine go on through shared memory, and others through the network.
"""

import json
import os
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from abreast._errors import AbreastError
from abreast._native import cli, cluster, comm
from abreast._place import settle_among
from abreast._report import note
from abreast._transport.base import Transport
from abreast._transport.network import Network
from abreast._transport.shared import SharedMemory

_LOOPBACK = "127.0.0.1"
_SECONDS_BEFORE_TELLING = 15.0
_DEADLINE = "ABREAST_JOIN_TIMEOUT"

# A script that makes its own process group later shares the server, which must not go meanwhile.
_served: list[dist.Store] = []


class Arrival(NamedTuple):
    """What a rank tells the others of itself."""

    host: str
    machine: str
    address: str
    offer: str
    """The lead's ticket to its shared memory."""
    token: str


def assemble(job: cluster.Rank) -> tuple[Transport, str]:
    """The transport among all ranks, and the lead's address."""
    hall = _Hall(job)
    is_one_machine = job.local_size in (None, job.size)
    segment = None
    if job.rank == 0 and is_one_machine:
        with suppress(OSError, ValueError):
            segment = comm.Segment(job.size)
    own = Arrival(
        socket.gethostname(),
        cluster.machine_identity(),
        cluster.address_towards(job.address[0] if job.address else _LOOPBACK),
        segment.ticket() if segment else "",
        secrets.token_hex(8),
    )
    arrivals = [Arrival(*json.loads(said)) for said in hall.tell("arrival", json.dumps(own))]
    neighbours = [rank for rank, other in enumerate(arrivals) if other.machine == own.machine]
    settle_among(neighbours, arrivals[neighbours[0]].token)

    link: Transport | None = None
    if arrivals[0].offer and len(neighbours) == job.size:
        with suppress(OSError):  # Each rank may be in a container of its own.
            link = SharedMemory(comm.Group.open(arrivals[0].offer, job.rank))
        link = link if all(hall.tell("mapped", "yes" if link else "")) else None
    address = cluster.address_among(own.address, [other.address for other in arrivals])
    if link is None:
        link = Network(hall.store, job.rank, [other.host for other in arrivals], address)
    # This also keeps the lead, which may serve the store, until nobody reads from that.
    return link, link.exchange(address.encode(), "joining the job")[0].decode()


class _Hall:
    """The store in which one job's ranks meet, and the deadline for that."""

    def __init__(self, job: cluster.Rank) -> None:
        self._job, self._start = job, time.monotonic()
        self._patience = cli.time_limit(_DEADLINE, 600)
        self._where = "{}:{}".format(*job.address) if job.address else "this machine"
        # A launcher's store may outlive an attempt at the job, or a script among several.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"abreast/job/{attempt}", self._open())
        self.store = dist.PrefixStore(str(store.add(f"scripts/{job.rank}", 1)), store)

    def tell(self, topic: str, words: str) -> list[str]:
        """Every rank's words."""
        keys = [f"{topic}/{rank}" for rank in range(self._job.size)]

        def absent() -> str:
            ranks = [str(rank) for rank, key in enumerate(keys) if not self.store.check([key])]
            return f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}"

        try:
            self.store.set(keys[self._job.rank], words)
            self._wait_until(lambda: self.store.check(keys), absent)
            return [self.store.get(key).decode() for key in keys]
        except dist.DistError as error:
            raise self._failure(f"the store at {self._where} has gone: {error}") from None

    def _open(self) -> dist.Store:
        job, timeout = self._job, timedelta(seconds=self._patience)
        if dist.is_initialized() and dist.get_world_size() == job.size:
            return dist.distributed_c10d._get_default_store()
        if job.address is None:
            return self._open_file(timeout)
        host, port = job.address
        serves = job.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        if not serves:
            self._wait_until(lambda: _answers(host, port), lambda: "rank 0")
        try:
            store = dist.TCPStore(host, port, None, serves, timeout, False, multi_tenant=True)
        except dist.DistError as error:
            raise self._failure(
                f"cannot {'listen at' if serves else 'connect to'} {self._where}: {error}",
                "set MASTER_ADDR to the machine of rank 0, and MASTER_PORT to a free port there",
            ) from None
        _served.append(store)
        return store

    def _open_file(self, timeout: timedelta) -> dist.Store:
        job = self._job
        if job.local_size != job.size:
            raise self._failure(
                f"they are on several machines, and {job.launcher} does not say where rank 0 is",
                "set MASTER_ADDR to the machine of rank 0 for all ranks, as in "
                "`mpiexec -x MASTER_ADDR=node1` (MPICH: `-genv MASTER_ADDR node1`)",
            )
        # Not TMPDIR, which a launcher may set for each rank. The last to leave removes the file.
        path = f"/tmp/abreast-job-{os.getuid()}-{job.local_name()}"
        try:
            with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)) as file:
                if os.fstat(file.fileno()).st_uid != os.geteuid():
                    raise PermissionError("it is another user's")
        except OSError as error:
            raise self._failure(
                f"cannot use {path}: {error}", "set MASTER_ADDR=localhost"
            ) from None
        store = dist.FileStore(path, job.size)
        store.set_timeout(timeout)
        return store

    def _wait_until(self, is_done: Callable[[], bool], absent: Callable[[], str]) -> None:
        has_told = False
        while not is_done():
            waited = time.monotonic() - self._start
            if waited > self._patience:
                raise self._failure(
                    f"{absent()} did not come to {self._where} within {self._patience:g} s",
                    "every rank must reach its first abreast call: see their output. "
                    f"{_DEADLINE} sets the seconds. If this is no job of {self._job.size} ranks, "
                    "unset RANK and WORLD_SIZE",
                )
            if waited > _SECONDS_BEFORE_TELLING and not has_told:
                note(f"rank {self._job.rank} is waiting for {absent()} at {self._where}")
                has_told = True
            time.sleep(min(0.005 + waited / 50, 0.5))

    def _failure(self, cause: str, hint: str = "see the output of rank 0") -> AbreastError:
        job = self._job
        return AbreastError(
            f"rank {job.rank} of {job.size} cannot join the other ranks of {job.launcher}\n"
            f"  cause: {cause}\nhint: {hint}"
        )


def _answers(host: str, port: int) -> bool:
    """Torch would wait too, but in silence and deaf to Ctrl-C. A pod's name may resolve late."""
    with suppress(OSError), socket.create_connection((host, port), timeout=2):
        return True
    return False
