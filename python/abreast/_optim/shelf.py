"""The rows of optimizer state that this worker owns, and how it reads those of the others.

A read is no collective, so one worker or one thread may save the state by itself. It is safe
because rows change only inside a step, which all workers enter together.
"""

import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

import torch
from torch import Tensor

from abreast._compat.cpython import start_unlisted_thread
from abreast._compat.dispatch import on_the_side
from abreast._engine import peers, world
from abreast._errors import WorkerLost
from abreast._runtime.place import place, rank, workers
from abreast._transport import connect

_REQUEST, _CREDENTIALS = struct.Struct("q"), struct.Struct("iII")
_UNTIL_EXIT = -1
_GLANCE_SECONDS = 0.05
_PATIENCE_AFTER_ERROR_SECONDS = 5.0

rows: dict[int, Tensor] = {}
"""By a number that all workers have given the tensor."""
_addresses: list[bytes] = []
_has_ended = threading.Event()


def open_to_the_others() -> None:
    """A collective."""
    if _addresses:
        return
    door = socket.socket(socket.AF_UNIX)
    door.bind("")  # The kernel chooses an abstract name.
    door.listen()
    os.register_at_fork(after_in_child=door.close)
    # One for each other worker, and one for a signal handler that interrupts a read.
    for _ in range(workers()):
        start_unlisted_thread(_serve, (door,))
    _addresses.extend(peers.exchange(door.getsockname(), "saying where state can be read"))
    world.forget_rows = forget


def retire(number: int) -> None:
    world.unused_rows.add(number)
    if number in rows:
        rows[number] = _on_the_host(rows[number])


def forget(numbers: Iterable[int]) -> None:
    for number in numbers:
        world.unused_rows.discard(number)
        rows.pop(number, None)


def read(owner: int, number: int, into: Tensor) -> None:
    """Fills a contiguous host tensor."""
    if owner == rank():
        into.copy_(rows[number])
        return
    room = _bytes_of(into)
    with suppress(OSError), _ask(owner, number) as link:
        while room and (count := link.recv_into(room)):
            room = room[count:]
    if room:
        raise WorkerLost(
            f"worker {owner} has ended, and its part of the optimizer's state is gone with it\n"
            "hint: with `--optimizer-state whole`, every worker holds all of it"
        )


def wait_for_readers() -> None:
    """At exit: another worker's script, or its exit handlers, may still be saving."""
    if os.getpid() != place().process:
        return
    _has_ended.set()
    patience = _PATIENCE_AFTER_ERROR_SECONDS if hasattr(sys, "last_value") else float("inf")
    deadline = time.monotonic() + patience
    for other in set(range(min(len(_addresses), workers()))) - {rank()}:
        with suppress(OSError), _ask(other, _UNTIL_EXIT) as link:
            link.settimeout(_GLANCE_SECONDS)
            # One that waits at a collective learns of this worker's end only from its exit.
            while time.monotonic() < deadline and not connect().waiting():
                with suppress(TimeoutError):
                    link.recv(1)
                    break


def _ask(owner: int, number: int) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(None)
        link.connect(_addresses[owner])
        _admit(link)
        link.sendall(_REQUEST.pack(number))
        return link.dup()


def _admit(link: socket.socket) -> None:
    """Any user of the machine can reach an abstract socket."""
    peer = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    if _CREDENTIALS.unpack(peer)[1] != os.geteuid():
        raise PermissionError


def _serve(door: socket.socket) -> None:
    while True:
        with suppress(OSError, KeyError, struct.error), door.accept()[0] as link:
            link.settimeout(None)
            _admit(link)
            (number,) = _REQUEST.unpack(link.recv(_REQUEST.size, socket.MSG_WAITALL))
            if number == _UNTIL_EXIT:
                _has_ended.wait()
            else:
                link.sendall(_bytes_of(_on_the_host(rows[number]).contiguous()))


def _on_the_host(tensor: Tensor) -> Tensor:
    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)  # The step may have run on any stream.
    with on_the_side():
        return tensor.cpu()


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data
