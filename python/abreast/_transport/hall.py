"""Where the ranks that another launcher has started find the lead, and prove that they belong.

One of torch.distributed's stores serves as a notice board, on which the lead posts the port of its
door. Anyone may read and write there, so nothing else is taken from it, and no other rank writes.
"""

import os
import secrets
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from abreast._compat.distributed import default_store
from abreast._errors import AbreastError
from abreast._native import cli, cluster
from abreast._runtime.report import note

LOOPBACK = "127.0.0.1"
_SECONDS_BEFORE_TELLING = 15.0
_DEADLINE = "ABREAST_JOIN_TIMEOUT"
_NOTICE = "door"
_GIVE_A_SECRET = f"set {cluster.SECRET_VARIABLE} to the same long random text for all ranks"

Found = TypeVar("Found")

# A script that makes its own process group later shares the server, which must not go meanwhile.
_served: list[dist.Store] = []


class Hall:
    """One job's ranks, from when they are admitted, and the deadline for their meeting."""

    def __init__(self, job: cluster.Rank) -> None:
        self._job, self._start, self._has_told = job, time.monotonic(), False
        self._patience = cli.time_limit(_DEADLINE, 600)
        self._where = "{}:{}".format(*job.address) if job.address else "this machine"
        board = self._open()
        # A launcher's store may outlive an attempt at the job.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.store = dist.PrefixStore(f"abreast/job/{attempt}", board)
        self.host = job.address[0] if job.address else _host_of(board)
        """The lead's machine."""
        handed = _rays_key()
        if isinstance(board, dist.FileStore):  # It is ours, which only its user can read.
            handed = board.compare_set("abreast/secret", "", secrets.token_hex(32)).decode()
        known = cluster.Secrets(job, handed)
        try:
            self.star = self._admit(known) if job.rank == 0 else self._enter(known)
        except dist.DistError as error:
            raise self._failure(f"the store at {self._where} has gone: {error}") from None

    def tell(self, words: str) -> list[str]:
        """Every rank's words."""
        self.star.post(words.encode())
        try:
            said = self._wait_for(self.star.collect, lambda: "the other ranks")
        except ConnectionError as error:
            rank, fate = error.args[0]
            raise self._failure(f"rank {rank} {fate}", f"see the output of rank {rank}") from None
        return [each.decode() for each in said]

    def _admit(self, known: cluster.Secrets) -> cluster.Star:
        job = self._job
        door = cluster.Door(known, job.size, job.address is None and job.local_size == job.size)

        def answer() -> cluster.Star | None:
            self.store.set(_NOTICE, str(door.port))  # Again, as anyone may have changed it.
            star = door.admit()
            if door.refused:
                note(
                    f"warning: refused a caller from {door.refused}, which lacks this job's "
                    f"secret or asks for a rank that is taken; if it is a rank, {_GIVE_A_SECRET}"
                )
            return star

        def absent() -> str:
            return f"rank{'s' * (len(door.absent) > 1)} {', '.join(map(str, door.absent))}"

        star = self._wait_for(answer, absent)
        self.store.delete_key(_NOTICE)  # The job's next script may use the same store.
        if door.has_guessed:
            note(
                "warning: the ranks share no secret, so anyone who can reach this machine as the "
                f"job starts could take a rank, and run code as you; {_GIVE_A_SECRET}"
            )
        return star

    def _enter(self, known: cluster.Secrets) -> cluster.Star:
        knocks: dict[int, cluster.Knock] = {}

        def knock() -> cluster.Star | None:
            notice = self.store.get(_NOTICE) if self.store.check([_NOTICE]) else b""
            if not (len(notice) <= 5 and notice.isdigit() and (port := int(notice)) < 1 << 16):
                return None
            if port not in knocks:
                knocks.clear()
                with suppress(OSError):
                    knocks[port] = cluster.Knock(self.host, port, known, self._job)
            try:
                return knocks[port].enter() if knocks else None
            except PermissionError:
                raise self._failure(
                    f"rank 0 at {self._where} has another secret, or has this rank already; "
                    f"this rank's secrets are: {known.sources}",
                    f"{_GIVE_A_SECRET}; if another job uses that address, choose a MASTER_PORT",
                ) from None
            except OSError:
                knocks.clear()
                return None

        return self._wait_for(knock, lambda: "rank 0")

    def _open(self) -> dist.Store:
        job, timeout = self._job, timedelta(seconds=self._patience)
        if dist.is_initialized() and dist.get_world_size() == job.size:
            return default_store()
        if job.address is None:
            return self._open_file(timeout)
        host, port = job.address
        serves = job.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        if not serves:
            self._wait_for(lambda: _answers(host, port), lambda: "rank 0")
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

    def _wait_for(self, look: Callable[[], Found | None], absent: Callable[[], str]) -> Found:
        while True:
            began = time.monotonic()
            if found := look():
                return found
            now = time.monotonic()
            if (waited := now - self._start) > self._patience:
                raise self._failure(
                    f"{absent()} did not come to {self._where} within {self._patience:g} s",
                    "every rank must reach its first abreast call: see their output. "
                    f"{_DEADLINE} sets the seconds. If this is no job of {self._job.size} ranks, "
                    "unset RANK and WORLD_SIZE",
                )
            if waited > _SECONDS_BEFORE_TELLING and not self._has_told:
                note(f"rank {self._job.rank} is waiting for {absent()} at {self._where}")
                self._has_told = True
            time.sleep(max(0.0, min(0.005 + waited / 50, 0.25) - (now - began)))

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


def _host_of(store: dist.Store) -> str:
    """Where the store of the script's own group is served."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else LOOPBACK


def _rays_key() -> str | None:
    """Ray Train puts a job's workers in one placement group, which has a random id."""
    ray = sys.modules.get("ray")
    if ray and "ray.train" in sys.modules and ray.is_initialized():
        group = ray.util.get_current_placement_group()
        return group.id.hex() if group else None
    return None
