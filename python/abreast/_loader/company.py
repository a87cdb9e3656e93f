"""Whom a loader can share its work with: whether there are others, and who is on which machine."""

import threading
from functools import lru_cache
from multiprocessing import parent_process

from abreast._native import comm
from abreast._runtime.place import is_alone, script_thread, workers
from abreast._transport import Transport


def in_company() -> bool:
    """Whether the other workers are at the same point, so that this one may wait for them."""
    in_script = threading.current_thread() is script_thread() and parent_process() is None
    return workers() > 1 and in_script and not is_alone()


def leads(link: Transport) -> list[int]:
    """For each worker, the first worker whose memory it can map: the lead of its machine."""
    return _leads_at_first(link)[: link.workers]


@lru_cache(maxsize=1)
def _leads_at_first(link: Transport) -> list[int]:
    try:
        parcel = comm.Parcel((0, 0))
        ticket = parcel.ticket()
    except OSError:
        ticket = ""
    tag = "finding the workers of this machine"
    tickets = link.exchange(ticket.encode(), tag)
    own = next((rank for rank in range(link.rank) if _opens(tickets[rank].decode())), link.rank)
    found = [int(lead) for lead in link.exchange(b"%d" % own, tag)]
    return [lead if found[lead] == lead else rank for rank, lead in enumerate(found)]


def _opens(ticket: str) -> bool:
    try:
        comm.Contents(ticket)
    except OSError:
        return False
    return True
