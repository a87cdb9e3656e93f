"""Brings together the ranks that another launcher has started.

Once admitted, they tell each other where they are. Ranks of a single machine go on through shared
memory, and others through the network.
"""

import json
import secrets
import socket
from contextlib import suppress
from typing import NamedTuple

import torch.distributed as dist

from abreast._native import cluster, comm
from abreast._runtime.place import settle_among
from abreast._transport.base import Transport
from abreast._transport.hall import Hall
from abreast._transport.network import Network
from abreast._transport.shared import SharedMemory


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
    hall = Hall(job)
    is_one_machine = job.local_size in (None, job.size)
    segment = None
    if job.rank == 0 and is_one_machine:
        with suppress(OSError, ValueError):
            segment = comm.Segment(job.size)
    own = Arrival(
        socket.gethostname(),
        cluster.machine_identity(),
        cluster.address_towards(hall.host),
        segment.ticket() if segment else "",
        secrets.token_hex(8),
    )
    arrivals = [Arrival(*json.loads(said)) for said in hall.tell(json.dumps(own))]
    neighbours = [rank for rank, other in enumerate(arrivals) if other.machine == own.machine]
    settle_among(neighbours, arrivals[neighbours[0]].token)

    link: Transport | None = None
    if arrivals[0].offer and len(neighbours) == job.size:
        with suppress(OSError):  # Each rank may be in a container of its own.
            link = SharedMemory(comm.Group.open(arrivals[0].offer, job.rank))
        link = link if all(hall.tell("yes" if link else "")) else None
    address = cluster.address_among(own.address, [other.address for other in arrivals])
    if link is None:
        store = dist.PrefixStore(arrivals[0].token, hall.store)
        link = Network(hall.star, store, job.rank, [other.host for other in arrivals], address)
    # This also keeps the lead, which may serve the store, until nobody reads from that.
    return link, link.exchange(address.encode(), "joining the job")[0].decode()
