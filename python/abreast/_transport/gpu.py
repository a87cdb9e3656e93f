"""Adds NCCL to a host transport, for the tensors that are on a GPU.

Tags and votes stay on the host: the hosts meet, enqueue, and run on ahead of their devices. NCCL is
started by the first model or tensor on a GPU, so a script that keeps to the CPU never touches CUDA.
Where NCCL cannot serve, the host transport carries copies.
"""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from abreast._errors import AbreastError
from abreast._native import cli, cluster
from abreast._runtime.report import note
from abreast._transport import agreed
from abreast._transport.base import Pending, Transport
from abreast._transport.lookout import Lookout

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from abreast._transport.group import Agree, Group

THROUGH_HOST = "host memory"
_LARGE = 1 << 18


class Card(NamedTuple):
    """The GPU that a worker's tensors are on."""

    identity: str
    device: str
    is_slice: bool


class WithGpus(Transport):
    def __init__(self, host: Transport, address: str, kind: str = "cuda") -> None:
        """`address` is the lead's. With `kind="cpu"`, Gloo stands in for NCCL."""
        self.rank, self.workers = host.rank, host.workers
        self.host, self._address, self._kind = host, address, kind
        self.route = ""
        """How tensors travel between the GPUs, once one has."""
        self.is_detour = False
        """Whether a better route failed its test."""
        self._group: Group | None = None
        self._lookout = Lookout()

    def sum(self, tensor: Tensor, tag: str) -> None:
        if self._is_direct(tensor):
            self._start_sum([tensor], tag, widens=True).wait()
        else:
            self.host.sum(tensor, tag)

    def start_sum(self, tensors: Sequence[Tensor], tag: str, root: int | None = None) -> Pending:
        return self._start_sum(tensors, tag, widens=False, root=root)

    def _start_sum(
        self, tensors: Sequence[Tensor], tag: str, widens: bool, root: int | None = None
    ) -> Pending:
        if tensors and self._is_direct(tensors[0]):
            agree = self._agreement(tag, agreed.describe_sum(tensors, tag), tensors[0].device)
            if self._group:
                return self._group.start_sum(tensors, widens, agree, root)
        return self.host.start_sum(tensors, tag, root)

    def gather(
        self, local: Tensor, into: Tensor, outer: int, counts: Sequence[int], tag: str
    ) -> None:
        if self._is_direct(into):
            call = agreed.describe_gather(local, into, outer, counts, self.rank, tag)
            agree = self._agreement(tag, call, into.device)
            if self._group:
                return self._group.gather(local, into, outer, counts, agree)
        return self.host.gather(local, into, outer, counts, tag)

    def broadcast(self, tensor: Tensor, tag: str, root: int = 0) -> None:
        if self._is_direct(tensor):
            agree = self._agreement(tag, agreed.describe_broadcast(tensor, root), tensor.device)
            if self._group:
                return self._group.broadcast(tensor, root, agree)
        return self.host.broadcast(tensor, tag, root)

    def exchange(self, message: bytes, tag: str) -> list[bytes]:
        return self.host.exchange(message, tag)

    def barrier(self, tag: str) -> None:
        self.host.barrier(tag)

    def prepare(self, device: torch.device) -> None:
        if self.route or device.type != self._kind:
            return
        import torch

        # NCCL takes its buffers at the first collective of each kind.
        for size in (1, _LARGE):
            own, tag = torch.zeros(size, device=device), "starting NCCL"
            self.sum(own, tag)
            if self._group:
                self.start_sum([own], tag, root=0).wait()
                self.broadcast(own, tag)
                self.gather(own, own.repeat(self.workers), 1, [size] * self.workers, tag)

    def keep(self, workers: int, tag: str) -> None:
        self.host.barrier(tag)
        if self._group:
            self.close()
            self.route = ""  # The next tensor starts NCCL among those who are left.
        self.host.keep(workers, tag)
        self.workers = workers

    def waiting(self) -> int:
        return self.host.waiting()

    def close(self) -> None:
        """Ends NCCL in order. All workers call it."""
        if self._group:
            self._lookout.stop()
            self._group.backend.shutdown()
            self._group, self.route = None, THROUGH_HOST

    def _is_direct(self, tensor: Tensor) -> bool:
        return self.route != THROUGH_HOST and tensor.device.type == self._kind

    def _agreement(self, tag: str, call: str, device: torch.device) -> Agree:
        """The hosts' meeting for one collective. The first finds the route."""
        agree = partial(self.host.barrier, f"{tag}, a {call} on the GPU")
        if not self.route:
            agree()
            self._start(device)
        return agree

    def _start(self, device: torch.device) -> None:
        import torch.distributed as dist

        from abreast._transport import self_test
        from abreast._transport.group import open_store

        said = self.host.exchange(json.dumps(card_of(device)).encode(), "comparing GPUs")
        cards = [Card(*json.loads(card)) for card in said]
        has_nccl = all(self.host.exchange(b"!" * dist.is_nccl_available(), "looking for NCCL"))
        if _are_shared(cards) or any(card.is_slice for card in cards) or not has_nccl:
            self.route = THROUGH_HOST
            return
        store = open_store(self.host, self._address)
        verdict = self_test.find_route(self.host, store, device, [card.identity for card in cards])
        if verdict.settings is None:
            self.route = THROUGH_HOST
        else:
            os.environ.update(verdict.settings)
            self._group = self_test.open_group(store, "run", self.rank, self.workers, device)
            self._group.wait = self._lookout.wait
            self.route = "NCCL without peer-to-peer" if verdict.settings else "NCCL"
        if verdict.fault:
            self.is_detour = True
            note(
                f"warning: NCCL failed its self-test ({verdict.fault}), so the GPUs exchange "
                f"through {self.route}, which is slower; `abreast doctor` tells more"
                + "".join(
                    f", and {k}={v} saves this wait" for k, v in (verdict.settings or {}).items()
                )
            )


def card_of(device: torch.device) -> Card:
    import torch

    properties = torch.cuda.get_device_properties(device)
    is_slice = "MIG" in properties.name
    # The slices of a card may all give its UUID.
    which = os.environ.get("CUDA_VISIBLE_DEVICES", "") if is_slice else ""
    return Card(f"{cluster.machine_identity()} {properties.uuid} {which}", str(device), is_slice)


def _are_shared(cards: Sequence[Card]) -> bool:
    """Whether two workers are on one GPU. It is an error unless the user has asked for that."""
    identities = [card.identity for card in cards]
    crowd = max(([r for r, i in enumerate(identities) if i == one] for one in identities), key=len)
    if len(crowd) > 1 and not cli.is_on("ABREAST_SHARE_DEVICES"):
        raise AbreastError(
            f"workers {', '.join(map(str, crowd))} are all on one GPU, {cards[crowd[0]].device}\n"
            "  cause: the script names that card, or used CUDA before it imported abreast, or the "
            "machine has more ranks than GPUs\n"
            'hint: write "cuda" or `abreast.device()`, or put `abreast run` before the script, '
            "which shows each worker its own card alone; ABREAST_SHARE_DEVICES=1 allows sharing"
        )
    return len(crowd) > 1
