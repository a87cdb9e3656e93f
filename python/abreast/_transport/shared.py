"""The transport between the workers of one machine: shared memory.

A host tensor crosses to Rust as its address and length, so no torch operation runs and no dispatch
mode sees a collective. Any other tensor travels through a copy on the host.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from abreast._errors import OutOfStep
from abreast._native import comm
from abreast._runtime.report import script_line
from abreast._transport.base import Attempt, Pending, Transport, out_of_step

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_REDUCED_AS = {
    "bool": "uint8",
    "complex32": "float16",
    "complex64": "float32",
    "complex128": "float64",
}
_ON_BOOLEANS = {"sum": "or", "product": "and"}
# Handing a bucket to a thread costs about as much as summing this much.
_WORTH_A_THREAD_BYTES = 256 << 10


class SharedMemory(Transport):
    def __init__(self, group: comm.Group) -> None:
        self.rank, self.workers = group.rank, group.workers
        self.group = group

    def sum(self, tensor: Tensor, tag: str) -> None:
        self.reduce(tensor, "sum", tag)

    def reduce(self, tensor: Tensor, reduction: str, tag: str) -> None:
        """As `sum`, with one of `sum`, `product`, `min`, `max`, `and`, `or` and `xor`."""
        dtype, reduction, widen = _how_to_reduce(tensor.dtype, reduction)
        host = _to_host(tensor, widen=widen)
        try:
            self.group.reduce((host.data_ptr(), host.nbytes), dtype, reduction, tag)
        except comm.Mismatch as mismatch:
            raise self._out_of_step(mismatch) from None
        if host is not tensor:
            _copy_back([tensor], [host])

    def start_sum(self, tensors: Sequence[Tensor], tag: str, root: int | None = None) -> Pending:
        dtypes = {tensor.dtype for tensor in tensors}
        if len(dtypes) > 1:
            raise ValueError(f"{tag}: a bucket has one dtype, not {sorted(map(str, dtypes))}")
        if not tensors:
            self.barrier(tag)
            return _Over()
        dtype, reduction, widen = _how_to_reduce(tensors[0].dtype, "sum")
        if reduction != "sum":
            for tensor in tensors:
                self.sum(tensor, tag)
            return _Over()
        hosts = [_to_host(tensor, widen=widen) for tensor in tensors]
        spans = [(host.data_ptr(), host.nbytes) for host in hosts]
        overlap = sum(size for _, size in spans) >= _WORTH_A_THREAD_BYTES and (
            not tensors[0].is_cpu or self._has_spare_core()
        )
        try:
            pending = self.group.start_sum(spans, hosts, dtype, overlap, tag)
        except comm.Mismatch as mismatch:
            raise self._out_of_step(mismatch) from None
        copied = [(t, host) for t, host in zip(tensors, hosts, strict=True) if host is not t]
        return _SumOfCopies(pending, copied) if copied else pending

    def gather(
        self, local: Tensor, into: Tensor, outer: int, counts: Sequence[int], tag: str
    ) -> None:
        if local.dtype != into.dtype:
            raise ValueError(f"{tag}: cannot gather {local.dtype} into {into.dtype}")
        given, whole = _to_host(local), _to_host(into, values=False)
        spans = (given.data_ptr(), given.nbytes), (whole.data_ptr(), whole.nbytes)
        try:
            self.group.gather(*spans, _described(into.dtype), outer, counts, tag)
        except comm.Mismatch as mismatch:
            raise self._out_of_step(mismatch) from None
        if whole is not into:
            _copy_back([into], [whole])

    def broadcast(self, tensor: Tensor, tag: str, root: int = 0) -> None:
        host = _to_host(tensor, values=self.rank == root)
        span = host.data_ptr(), host.nbytes
        try:
            self.group.broadcast(span, _described(tensor.dtype), root, tag)
        except comm.Mismatch as mismatch:
            raise self._out_of_step(mismatch) from None
        if host is not tensor and self.rank != root:
            _copy_back([tensor], [host])

    def exchange(self, message: bytes, tag: str) -> list[bytes]:
        try:
            return self.group.exchange(message, tag)
        except comm.Mismatch as mismatch:
            raise self._out_of_step(mismatch) from None

    def barrier(self, tag: str) -> None:
        try:
            self.group.barrier(tag)
        except comm.Mismatch as mismatch:
            raise self._out_of_step(mismatch) from None

    def keep(self, workers: int, tag: str) -> None:
        try:
            self.group.keep(workers, tag)
        except comm.Mismatch as mismatch:
            raise self._out_of_step(mismatch) from None
        self.workers = workers

    def waiting(self) -> int:
        return self.group.waiting()

    def _has_spare_core(self) -> bool:
        import torch

        return self.group.cores() >= self.workers * (torch.get_num_threads() + 1)

    def _out_of_step(self, mismatch: comm.Mismatch) -> OutOfStep:
        # All workers are here. Only now is it worth walking the stack for the script's line.
        lines = self.exchange(script_line().encode(errors="replace"), "comparing script lines")
        steps = zip(mismatch.args[0], lines, strict=True)
        return out_of_step([Attempt(tag, what, line.decode()) for (tag, what), line in steps])


class _Over:
    def wait(self) -> None:
        """The sum was done when it was started."""


class _SumOfCopies:
    def __init__(self, pending: Pending, copied: list[tuple[Tensor, Tensor]]) -> None:
        self._pending, self._copied = pending, copied

    def wait(self) -> None:
        self._pending.wait()
        copied, self._copied = self._copied, []
        _copy_back([tensor for tensor, _ in copied], [host for _, host in copied])


@cache
def _described(dtype: torch.dtype) -> comm.Dtype:
    name = str(dtype).removeprefix("torch.")
    return comm.Dtype(name, dtype.itemsize, _REDUCED_AS.get(name, name))


@cache
def _how_to_reduce(dtype: torch.dtype, reduction: str) -> tuple[comm.Dtype, str, bool]:
    """The dtype and reduction for Rust, and whether the values must first become float32."""
    import torch

    if dtype.is_complex and reduction != "sum":
        raise ValueError(f"complex tensors can be summed, but not reduced by {reduction!r}")
    if dtype == torch.bool:
        return _described(dtype), _ON_BOOLEANS.get(reduction, reduction), False
    if dtype.is_floating_point and dtype.itemsize == 1:
        return comm.Dtype(str(dtype).removeprefix("torch."), 4, "float32"), reduction, True
    return _described(dtype), reduction, False


def _to_host(tensor: Tensor, *, values: bool = True, widen: bool = False) -> Tensor:
    """The tensor itself if its bytes on the host are its values in order; otherwise a copy."""
    if (
        tensor.is_cpu
        and tensor.is_contiguous()
        and not (widen or tensor.is_conj() or tensor.is_neg())
    ):
        return tensor
    import torch

    with unobserved():
        host = torch.empty(
            tensor.shape, dtype=torch.float32 if widen else tensor.dtype, device="cpu"
        )
        return host.copy_(tensor) if values else host


def _copy_back(tensors: list[Tensor], hosts: list[Tensor]) -> None:
    with unobserved():
        for tensor, host in zip(tensors, hosts, strict=True):
            # Through `data`, the version counter stays as it does for a host tensor.
            tensor.data.copy_(host)


@contextmanager
def unobserved() -> Iterator[None]:
    import torch

    from abreast._compat.dispatch import no_modes

    # Inference mode is the one mode in which any tensor may be written.
    with no_modes(), torch.inference_mode():
        yield
