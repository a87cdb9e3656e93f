"""Registers the shared-memory collectives as the `torch.distributed` backend `"abreast"`.

    import abreast.backend
    dist.init_process_group("abreast")      # was "gloo"

It serves CPU tensors among the processes of one machine and one container, under any launcher, so
a DDP script can use it. A collective is over when its call returns, with `async_op=True` too.

- Collectives: `all_reduce`, `reduce`, `broadcast`, `all_gather`, `gather`, `scatter`,
  `reduce_scatter`, `all_to_all`, `barrier`, their single-tensor and object forms, and `new_group`.
  There is no `send` or `recv`: give those a Gloo group.
- Reductions: `SUM`, `AVG`, `PRODUCT`, `MIN`, `MAX`, `BAND`, `BOR` and `BXOR`; `SUM` also of sparse
  tensors.
- Errors: `abreast.OutOfStep` for a mismatch, `abreast.WorkerLost` for a dead rank, and
  `TimeoutError` after the group's timeout.
"""

# The methods take what torch's Python and C++ callers pass, which its stubs do not describe.
# mypy: disable-error-code="override,assignment"

from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from abreast._compat.tensors import sparse_count
from abreast._errors import AbreastError
from abreast._native import comm
from abreast._transport.shared import SharedMemory

__all__: list[str] = []

_NAME = "abreast"
_REDUCTIONS = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.AVG: "mean",
    dist.ReduceOp.PRODUCT: "product",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.BAND: "and",
    dist.ReduceOp.BOR: "or",
    dist.ReduceOp.BXOR: "xor",
}


class _Done(dist.Work):
    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return self._tensors

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(self._tensors)
        return future


class _ProcessGroup(dist.ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._link = _rendezvous(store, rank, size, timeout)
        self._name = self._description = ""

    def getBackendName(self) -> str:
        return _NAME

    # The base class keeps these two in its C++ backends, of which this group has none.
    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def barrier(self, opts: Any = None) -> _Done:
        self._link.barrier("dist.barrier")
        return _Done([])

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> _Done:
        for tensor in tensors:
            self._link.broadcast(tensor, "dist.broadcast", opts.rootRank if opts else 0)
        return _Done(tensors)

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> _Done:
        for tensor in tensors:
            self._reduce(tensor, opts, "dist.all_reduce")
        return _Done(tensors)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: list[Tensor], opts: Any) -> _Done:
        for tensor in tensors:
            into = tensor if self._link.rank == opts.rootRank else tensor.detach().clone()
            self._reduce(into, opts, f"dist.reduce to {opts.rootRank}")
        return _Done(tensors)

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> _Done:
        for pieces, own in zip(outputs, inputs, strict=True):
            counts = [piece.numel() for piece in pieces]
            _fill(pieces, self._gather(own, counts, "dist.all_gather"))
        return _Done([piece for pieces in outputs for piece in pieces])

    def all_gather_single(self, output: Tensor, own: Tensor, opts: Any = None) -> _Done:
        counts = [own.numel()] * self._link.workers
        self._link.gather(own, output, 1, counts, "dist.all_gather_into_tensor")
        return _Done([output])

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> _Done:
        counts = [inputs[0].numel()] * self._link.workers
        whole = self._gather(inputs[0], counts, f"dist.gather to {opts.rootRank}")
        pieces = outputs[0] if self._link.rank == opts.rootRank else []
        if pieces:
            _fill(pieces, whole)
        return _Done(pieces)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> _Done:
        if self._link.rank == opts.rootRank:
            whole = _flat(inputs[0])
        else:
            whole = outputs[0].new_empty(self._link.workers * outputs[0].numel())
        self._link.broadcast(whole, "dist.scatter", opts.rootRank)
        _fill(outputs, whole.tensor_split(self._link.workers)[self._link.rank])
        return _Done(outputs)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> _Done:
        for output, pieces in zip(outputs, inputs, strict=True):
            whole = _flat(pieces)
            self._reduce(whole, opts, "dist.reduce_scatter")
            _fill([output], whole.split([piece.numel() for piece in pieces])[self._link.rank])
        return _Done(outputs)

    def reduce_scatter_single(self, output: Tensor, own: Tensor, opts: Any = None) -> _Done:
        pieces = own.reshape(-1).tensor_split(self._link.workers)
        return self.reduce_scatter([output], [list(pieces)], opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> _Done:
        tag, ranks = "dist.all_to_all", range(self._link.workers)
        own = torch.tensor([piece.numel() for piece in inputs], device="cpu")
        counts = self._gather(own, [len(ranks)] * len(ranks), tag).view(len(ranks), -1)
        for receiver in ranks:
            whole = self._gather(inputs[receiver], counts[:, receiver].tolist(), tag)
            if receiver == self._link.rank:
                _fill(outputs, whole)
        return _Done(outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        own: Tensor,
        output_rows: list[int],
        own_rows: list[int],
        opts: Any = None,
    ) -> _Done:
        def cut(tensor: Tensor, rows: list[int]) -> list[Tensor]:
            return list(tensor.split(rows) if rows else tensor.tensor_split(self._link.workers))

        self.alltoall(cut(output.detach(), output_rows), cut(own.detach(), own_rows))
        return _Done([output])

    # The names that older versions of torch call.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single

    def send(self, *_: Any) -> NoReturn:
        raise NotImplementedError(
            f'the "{_NAME}" backend has collectives only, no send or recv\n'
            'hint: pass them `group=dist.new_group(backend="gloo")`'
        )

    recv = recv_anysource = send

    def _reduce(self, tensor: Tensor, opts: Any, tag: str) -> None:
        op = opts.reduceOp.op if opts else dist.ReduceOp.SUM
        reduction = _REDUCTIONS.get(op)
        if reduction is None or (tensor.is_sparse and reduction != "sum"):
            kind = "sparse" if tensor.is_sparse else "dense"
            raise ValueError(f'{tag}: the "{_NAME}" backend has no {op.name} of {kind} tensors')
        if tensor.is_sparse:
            self._sum_sparse(tensor, tag)
        elif reduction == "mean":
            self._link.sum(tensor, f"{tag} with AVG")
            rounding = None if tensor.is_floating_point() or tensor.is_complex() else "trunc"
            tensor.data.div_(self._link.workers, rounding_mode=rounding)
        else:
            self._link.reduce(tensor, reduction, tag)

    def _sum_sparse(self, tensor: Tensor, tag: str) -> None:
        own = tensor.detach().coalesce()
        entries = [int(count) for count in self._link.exchange(b"%d" % sparse_count(own), tag)]
        indices = own.indices().new_empty(own.sparse_dim(), sum(entries))
        self._link.gather(own.indices(), indices, own.sparse_dim(), entries, tag)
        entry = own.shape[own.sparse_dim() :]
        values = self._gather(own.values(), [count * entry.numel() for count in entries], tag)
        values = values.view(sum(entries), *entry)
        whole = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False)
        with torch.no_grad():
            tensor.copy_(whole.coalesce())

    def _gather(self, own: Tensor, counts: list[int], tag: str) -> Tensor:
        whole = own.new_empty(sum(counts))
        self._link.gather(own, whole, 1, counts, tag)
        return whole


def _flat(pieces: list[Tensor]) -> Tensor:
    return torch.cat([piece.detach().reshape(-1) for piece in pieces])


def _fill(pieces: list[Tensor], whole: Tensor) -> None:
    for piece, values in zip(pieces, whole.split([p.numel() for p in pieces]), strict=True):
        piece.data.copy_(values.view(piece.shape))


def _rendezvous(store: dist.Store, rank: int, size: int, timeout: timedelta) -> SharedMemory:
    # A store can outlive a group and be used for its successor, so each group counts its own keys.
    attempt = (store.add("abreast/arrived", 1) - 1) // size
    if rank == 0:
        segment = comm.Segment(size)
        store.set(f"abreast/{attempt}/segment", segment.ticket())
    ticket = store.get(f"abreast/{attempt}/segment").decode()
    try:
        group = comm.Group.open(ticket, rank, timeout.total_seconds())
        store.set(f"abreast/{attempt}/joined/{rank}", "yes")
    except OSError as error:
        store.set(f"abreast/{attempt}/joined/{rank}", str(error))
    for other in range(size):
        if (answer := store.get(f"abreast/{attempt}/joined/{other}").decode()) != "yes":
            raise AbreastError(
                f'the "{_NAME}" backend cannot connect rank {other} to rank 0\n'
                f"  cause: it cannot open the shared memory of rank 0: {answer}\n"
                'hint: all ranks must be on one machine and in one container; otherwise use "gloo"'
            )
    link = SharedMemory(group)
    # Rank 0 may hold the store, so it must not run on and exit while others still read from it.
    link.barrier("dist.init_process_group")
    return link


dist.Backend.register_backend(_NAME, _ProcessGroup, devices=["cpu"])
