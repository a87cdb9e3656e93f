"""The transport between machines: a star for tags and messages, and Gloo for tensors.

The star has only proven ranks on it, and signs what it carries. Gloo proves nothing, so a message
that is too long for the star is held to a digest that came that way, before anyone parses it.
"""

import ctypes
import json
import struct
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from abreast._errors import WorkerLost
from abreast._native import cli, cluster
from abreast._runtime.report import script_line
from abreast._transport import agreed, group
from abreast._transport.base import Attempt, Pending, Transport, out_of_step

# Every collective begins with one of these from each worker: a digest of the call, and the length
# of its message. The message follows if it fits, as most do, and else its digest.
_HEADER = struct.Struct("<8sQ")
_INLINE_BYTES = cluster.MESSAGE_BYTES - _HEADER.size
_GLANCE = timedelta(seconds=0.25)
# What a worker sent just before it ended may still be on its way.
_GLANCES_AFTER_LOSS = 4


class Network(Transport):
    def __init__(
        self, star: cluster.Star, store: dist.Store, rank: int, hosts: Sequence[str], address: str
    ) -> None:
        """`hosts` names each worker's machine, and `address` is this one's."""
        self.rank, self.workers = rank, len(hosts)
        self._star, self._hosts, self._tag, self._loss = star, hosts, "", ""
        self._connections = cluster.Connections(cli.time_limit("ABREAST_LINK_TIMEOUT", 30))
        backend = group.gloo(store, rank, self.workers, address)
        self._group = group.Group(backend, torch.device("cpu"), self._wait)
        # Gloo's destructor would wait, as Python exits, for a collective that will never end.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        ends = self.exchange(self._connections.adopt().encode(), "naming the connections")
        self._connections.name([own.decode() for own in ends])

    def sum(self, tensor: Tensor, tag: str) -> None:
        self.start_sum([tensor], tag).wait()

    def start_sum(self, tensors: Sequence[Tensor], tag: str, root: int | None = None) -> Pending:
        self._agree(tag, agreed.describe_sum(tensors, tag))
        return self._group.start_sum(tensors, root=root)

    def gather(
        self, local: Tensor, into: Tensor, outer: int, counts: Sequence[int], tag: str
    ) -> None:
        self._agree(tag, agreed.describe_gather(local, into, outer, counts, self.rank, tag))
        self._group.gather(local, into, outer, counts)

    def broadcast(self, tensor: Tensor, tag: str, root: int = 0) -> None:
        self._agree(tag, agreed.describe_broadcast(tensor, root))
        self._group.broadcast(tensor, root)

    def exchange(self, message: bytes, tag: str) -> list[bytes]:
        messages = []
        for sender, (length, said) in enumerate(self._agree(tag, "exchange", message)):
            if length > _INLINE_BYTES:
                whole = bytearray(message if sender == self.rank else length)
                self._group.broadcast(torch.frombuffer(whole, dtype=torch.uint8), sender)
                digest, said = said, bytes(whole)
                if cluster.digest(said) != digest:
                    raise self._lost({sender: "seems to have sent what it did not sign"})
            messages.append(said)
        return messages

    def barrier(self, tag: str) -> None:
        self._agree(tag, "barrier")

    def _agree(self, tag: str, collective: str, message: bytes = b"") -> list[tuple[int, bytes]]:
        """The length of each worker's message, with it or its digest, if all make the same call."""
        if self._loss:
            raise WorkerLost(self._loss)
        self._tag = tag
        call = cluster.digest(f"{tag}\0{collective}".encode(errors="replace"))[:8]
        said = message if len(message) <= _INLINE_BYTES else cluster.digest(message)
        everyones = self._swap(_HEADER.pack(call, len(message)) + said)
        if not all(each.startswith(call) for each in everyones):
            attempt = json.dumps([tag, collective, script_line()]).encode()
            attempts = self.exchange(attempt, "comparing script lines")
            raise out_of_step([Attempt(*json.loads(attempt)) for attempt in attempts])
        return [(_HEADER.unpack_from(each)[1], each[_HEADER.size :]) for each in everyones]

    def _swap(self, own: bytes) -> list[bytes]:
        self._star.post(own)
        glances_left = _GLANCES_AFTER_LOSS
        try:
            while (everyones := self._star.collect()) is None:
                glances_left -= bool(self._connections.lost())
                if glances_left < 0:
                    raise self._lost({})
        except ConnectionError as error:
            raise self._lost(dict(error.args)) from None
        return everyones

    def _wait(self, work: dist.Work) -> None:
        """Waits in short spells, to hear Ctrl-C and look at the connections in between."""
        # If Gloo's thread were the last to hold it, it might ask for the GIL as Python exits.
        self._latest = work
        glances_left = _GLANCES_AFTER_LOSS
        while not work.is_completed():
            with suppress(RuntimeError):
                work.wait(_GLANCE)
                return
            glances_left -= bool(self._connections.lost())
            if glances_left < 0:
                raise self._lost({})
        try:
            work.wait()
        except RuntimeError as error:
            raise self._lost({}, error) from None

    def _lost(self, known: dict[int, str], error: Exception | None = None) -> WorkerLost:
        lost = dict(sorted((known | self._connections.lost()).items()))
        causes = [f"worker {rank} on {self._hosts[rank]} {how}" for rank, how in lost.items()]
        self._loss = self._loss or (
            f"worker {self.rank} has lost {', '.join(f'worker {r}' for r in lost) or 'the others'} "
            f"during {self._tag} at {script_line()}\n"
            + "".join(f"  cause: {cause}\n" for cause in causes or [str(error)])
            + "hint: see that worker's own output, or else the network between the machines"
        )
        return WorkerLost(self._loss)
