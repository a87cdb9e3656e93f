"""Moves tensors through one of torch.distributed's engines: NCCL for GPUs, Gloo for the host.

The engine is a private one, so a script's own process group is left alone, and no dispatch mode
sees a collective. It checks nothing: the callers have agreed on every size beforehand.

NCCL runs on a stream of its own, which first waits for the caller's. Waiting for a result makes the
caller's stream wait in turn and returns at once, so the host never waits for the device. Buffers
are held until then, so that the allocator cannot hand them out while NCCL uses them.
"""

import os
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from abreast._compat import distributed
from abreast._compat.tensors import copy_all
from abreast._transport.base import Pending, Transport
from abreast._transport.shared import unobserved

# All workers have reached a collective before it is enqueued, so only a fault can take this long.
_NCCL_TIMEOUT = timedelta(minutes=10)
# On the host a slow peer is no error. A lost one is noticed through its connection.
_FOR_EVER = timedelta(days=20)
_SUMMED_AS_THEY_ARE = {
    *(torch.float32, torch.float64, torch.complex64, torch.complex128),
    *(torch.uint8, torch.int8, torch.int32, torch.int64),
}
_HALVES = (torch.float16, torch.bfloat16)

Wait = Callable[[dist.Work], object]


def open_store(link: Transport, address: str) -> dist.TCPStore:
    """A new store that the lead serves at `address` alone, on a free port."""
    store = None
    if link.rank == 0:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        door = socket.create_server((address, 0), family=family)
        port = door.getsockname()[1]
        store = dist.TCPStore(address, port, is_master=True, master_listen_fd=door.detach())
    port = int(link.exchange(b"%d" % (store.port if store else 0), "opening a store")[0])
    return store or dist.TCPStore(address, port)


def nccl(store: dist.Store, rank: int, workers: int, device: torch.device) -> Any:
    engine: Any = dist.ProcessGroupNCCL
    options = distributed.nccl_options(engine, _NCCL_TIMEOUT)
    # The newer implementation must be given its device. The older takes its first tensor's.
    is_newer = engine.__name__ == "ProcessGroupNCCL2"
    with torch.cuda.device(device):
        return engine(store, rank, workers, options, *[device] * is_newer)


def gloo(store: dist.Store, rank: int, workers: int, address: str) -> Any:
    """Listens at `address`, since a host's own name often resolves to loopback."""
    engine: Any = dist.ProcessGroupGloo
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    where = {"interface": interface} if interface else {"hostname": address}
    device = engine.create_device(**where, lazy_init=False)
    options = distributed.gloo_options(device, store.timeout)  # type: ignore[attr-defined]
    backend = engine(store, rank, workers, options)
    distributed.set_timeout(backend, _FOR_EVER)
    return backend


Agree = Callable[[], None]


def _agreed() -> None:
    """For a caller that has seen to it."""


class Group:
    """Collectives on `device`. A tensor that is elsewhere travels through a copy there.

    Each calls `agree` once it has all the memory that it needs. The engines pair collectives by
    their order alone, so none may be begun that another worker then fails to begin.
    """

    def __init__(self, backend: Any, device: torch.device, wait: Wait = dist.Work.wait) -> None:
        self.backend, self.device, self.wait = backend, device, wait

    def start_sum(
        self,
        tensors: Sequence[Tensor],
        widens: bool = True,
        agree: Agree = _agreed,
        root: int | None = None,
    ) -> Pending:
        """Unless it `widens`, half precision travels and is summed as it is."""
        tensors = [tensor for tensor in tensors if tensor.numel()]
        if not tensors:
            agree()
            return _Sum(self.wait, None, None, [])
        dtype = tensors[0].dtype
        dtype = _summed_as(dtype) if widens or dtype not in _HALVES else dtype
        with unobserved():
            if len(tensors) == 1 and dtype == tensors[0].dtype and self._is_at_hand(tensors[0]):
                bucket, tensors = _flat(tensors[0]), []
            else:
                bucket = torch.cat([t.reshape(-1) for t in tensors]).to(self.device, dtype)
            reals = torch.view_as_real(bucket) if dtype.is_complex else bucket
            agree()
            if root is None:
                return _Sum(self.wait, self.backend.allreduce([reals]), bucket, tensors)
            options = dist.ReduceOptions()
            options.rootRank = root
            return _Sum(self.wait, self.backend.reduce([reals], options), bucket, tensors)

    def gather(
        self, local: Tensor, into: Tensor, outer: int, counts: Sequence[int], agree: Agree = _agreed
    ) -> None:
        if not into.numel():
            agree()
            return
        with unobserved():
            whole = into if self._is_at_hand(into) else self._room_for(into)
            own, sizes = _bytes(self._at_hand(local)), [n * into.itemsize for n in counts]
            if outer == 1 and len(set(sizes)) == 1:
                agree()
                self.wait(distributed.gather_into(self.backend, _bytes(whole), own))
            else:
                # The engines want equal sizes, so each part is padded to the largest.
                parts = own.new_empty((len(sizes), outer * max(sizes)))
                padded = own.new_empty(outer * max(sizes))
                padded[: len(own)] = own
                agree()
                self.wait(distributed.gather_into(self.backend, parts.view(-1), padded))
                rows = [p[: outer * n].view(outer, n) for p, n in zip(parts, sizes, strict=True)]
                torch.cat(rows, dim=1, out=_bytes(whole).view(outer, -1))
            if whole is not into:
                into.data.copy_(whole)

    def broadcast(self, tensor: Tensor, root: int, agree: Agree = _agreed) -> None:
        if not tensor.numel():
            agree()
            return
        options = dist.BroadcastOptions()
        options.rootRank = root
        with unobserved():
            buffer = self._at_hand(tensor)
            agree()
            self.wait(self.backend.broadcast([_bytes(buffer)], options))
            if buffer is not tensor and self.backend.rank() != root:
                tensor.data.copy_(buffer)

    def _is_at_hand(self, tensor: Tensor) -> bool:
        is_lazy = tensor.is_conj() or tensor.is_neg()
        return tensor.device == self.device and tensor.is_contiguous() and not is_lazy

    def _at_hand(self, tensor: Tensor) -> Tensor:
        return tensor if self._is_at_hand(tensor) else self._room_for(tensor).copy_(tensor)

    def _room_for(self, tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)


class _Sum:
    def __init__(
        self, wait: Wait, work: dist.Work | None, bucket: Tensor | None, tensors: list[Tensor]
    ) -> None:
        self._wait, self._work, self._bucket, self._tensors = wait, work, bucket, tensors

    def wait(self) -> None:
        if self._work is None or self._bucket is None:
            return
        self._wait(self._work)
        if tensors := self._tensors:
            with unobserved():
                sums = self._bucket.to(tensors[0].device, tensors[0].dtype)
                pieces = sums.split([tensor.numel() for tensor in tensors])
                # Through `data`, the version counters stay as they are.
                copy_all(
                    [tensor.data for tensor in tensors],
                    [piece.view(t.shape) for piece, t in zip(pieces, tensors, strict=True)],
                )
        self._work, self._bucket, self._tensors = None, None, []


def _summed_as(dtype: torch.dtype) -> torch.dtype:
    """At least float32 for accuracy, and only types that both engines have."""
    if dtype in _SUMMED_AS_THEY_ARE:
        return dtype
    if dtype.is_complex:
        return torch.complex64
    return torch.float32 if dtype.is_floating_point else torch.int64


def _flat(tensor: Tensor) -> Tensor:
    # A contiguous tensor with one element may have any stride.
    return tensor.data.as_strided((tensor.numel(),), (1,))


def _bytes(tensor: Tensor) -> Tensor:
    return _flat(tensor).view(torch.uint8)
