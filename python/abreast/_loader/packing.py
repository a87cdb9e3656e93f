"""Turns a batch of any kind into bytes for another worker, with its large arrays in shared memory.

It is pickle, but for host tensors and NumPy arrays. Of those, the stretch of memory that each
occupies is sent. Stretches that overlap are sent as one block, so strides and aliasing come out as
they went in, and a slice does not bring its whole dataset along. Blocks are independent: keeping a
batch's labels does not keep its images.
"""

import ctypes
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from abreast._compat.dispatch import unobserved
from abreast._compat.tensors import no_overrides
from abreast._native import comm
from abreast._values.tensors import is_dense

_WORTH_MAPPING_BYTES = 64 << 10
# Each parcel holds a file descriptor until the others have mapped it.
_MAX_PARCELS = 128
# A view is made dense before it is sent if more than this, and than its own size, is gaps.
_MAX_GAP_BYTES = 1 << 20
_ALIGNMENT = 64


class CannotSend(Exception):
    """The value cannot be copied to another worker. The message says why, as a clause."""


class _Array(NamedTuple):
    """A tensor or a NumPy array, without its memory."""

    dtype: torch.dtype | np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int
    """The addresses of the first element, and of both ends of the stretch."""
    low: int
    high: int
    pinned: bool = False


def is_lazy(value: Any) -> bool:
    """Whether `value` is a tensor whose operations run Python code, which may be collective."""
    kind = type(value)
    return issubclass(kind, Tensor) and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def pack(
    value: Any,
    parcels: list[comm.Parcel] | None = None,
    *,
    pins: float = 0,
    names: Mapping[int, Any] | None = None,
    max_bytes: float = float("inf"),
) -> bytes:
    """Raises `CannotSend` if it can't.

    Large blocks are added to `parcels`, which must be kept until all have unpacked. Objects whose
    `id` is in `names` are sent by that name. Pinned tensors of under `pins` bytes arrive pinned.
    """
    packer = _Packer(pins, names or {}, max_bytes)
    try:
        with unobserved(), no_overrides():
            packer.dump(value)
    except CannotSend:
        raise
    except Exception as error:
        raise CannotSend(f"it cannot be pickled ({error})") from error
    stretches = _merged(packer.arrays)
    packer.body.spend(sum(high - low for low, high in stretches))
    blocks = [(low, _block(low, high - low, parcels)) for low, high in stretches]
    return pickle.dumps((packer.body.getvalue(), packer.arrays, blocks), pickle.HIGHEST_PROTOCOL)


def unpack(message: Any, named: Callable[[Any], Any] | None = None) -> Any:
    """The value behind the bytes of `pack`. `named` gives the objects that were sent by name."""
    body, arrays, sent = pickle.loads(message)
    with unobserved(), no_overrides():
        blocks = [(low, _memory(block)) for low, block in sent]
        rebuilt, at = {}, 0
        for index in sorted(range(len(arrays)), key=lambda index: arrays[index].low):
            while at + 1 < len(blocks) and blocks[at + 1][0] <= arrays[index].low:
                at += 1
            rebuilt[index] = _rebuild(arrays[index], *blocks[at])
        return _Unpacker(body, rebuilt, named).load()


class _Budget(io.BytesIO):
    def __init__(self, max_bytes: float) -> None:
        self._max_bytes, self._spent = max_bytes, 0

    def spend(self, count: int) -> None:
        self._spent += count
        if self._spent > self._max_bytes:
            raise CannotSend(f"it is larger than {self._max_bytes / 2**20:g} MiB")

    def write(self, data: Any) -> int:
        self.spend(memoryview(data).nbytes)
        return super().write(data)


class _Packer(pickle.Pickler):
    def __init__(self, pins: float, names: Mapping[int, Any], max_bytes: float) -> None:
        self.body = _Budget(max_bytes)
        super().__init__(self.body, pickle.HIGHEST_PROTOCOL)
        self.arrays: list[_Array] = []
        self._pins, self._names = pins, names
        self._seen: dict[int, int] = {}
        self._alive: list[Any] = []

    def persistent_id(self, value: Any) -> Any:
        if id(value) in self._names:
            return (self._names[id(value)],)
        if not isinstance(value, Tensor | np.ndarray) or not _is_raw_memory(value):
            return None
        if id(value) not in self._seen:
            self._seen[id(value)] = len(self.arrays)
            self._alive.append(value)
            array = self._describe(value)
            if array.high - array.low > value.nbytes + max(value.nbytes, _MAX_GAP_BYTES):
                self._alive.append(value.clone() if isinstance(value, Tensor) else value.copy("K"))
                array = self._describe(self._alive[-1])
            self.arrays.append(array)
        return self._seen[id(value)]

    def _describe(self, value: Any) -> _Array:
        if isinstance(value, Tensor):
            start, strides = value.data_ptr(), tuple(s * value.itemsize for s in value.stride())
        else:
            start, strides = value.__array_interface__["data"][0], value.strides
        reaches = [(size - 1) * stride for size, stride in zip(value.shape, strides, strict=True)]
        low = start + sum(reach for reach in reaches if reach < 0)
        high = start + sum(reach for reach in reaches if reach > 0) + value.itemsize
        pinned = value.nbytes < self._pins and isinstance(value, Tensor) and value.is_pinned()
        return _Array(value.dtype, tuple(value.shape), strides, start, low, high, pinned)


class _Unpacker(pickle.Unpickler):
    def __init__(self, body: bytes, arrays: dict[int, Any], named: Any) -> None:
        super().__init__(io.BytesIO(body))
        self._arrays, self._named = arrays, named

    def persistent_load(self, key: Any) -> Any:
        return self._named(key[0]) if isinstance(key, tuple) else self._arrays[key]


def _is_raw_memory(value: Any) -> bool:
    """Whether bytes, dtype and strides say all about an array. If not, pickle deals with it."""
    if isinstance(value, np.ndarray):
        return type(value) is np.ndarray and value.nbytes > 0 and not value.dtype.hasobject
    if is_lazy(value) or not value.is_cpu:
        raise CannotSend("it holds a tensor that is not in the host's memory")
    if value.requires_grad:
        raise CannotSend("it holds a tensor that requires a gradient")
    special = value.is_conj() or value.is_neg()
    plain = type(value) is Tensor and is_dense(value) and not vars(value)
    return plain and not special and value.numel() > 0 and value.data_ptr() % value.itemsize == 0


def _merged(arrays: list[_Array]) -> list[tuple[int, int]]:
    stretches: list[tuple[int, int]] = []
    for low, high in sorted((array.low, array.high) for array in arrays):
        if stretches and low < stretches[-1][1]:
            stretches[-1] = stretches[-1][0], max(high, stretches[-1][1])
        else:
            stretches.append((low, high))
    return stretches


def _block(low: int, size: int, parcels: list[comm.Parcel] | None) -> bytes | str:
    """The bytes themselves, or a ticket for them."""
    # A kernel's rounding can depend on alignment, so that is kept. It stays within the page.
    lead_in = low % _ALIGNMENT
    span = low - lead_in, size + lead_in
    if parcels is None or size < _WORTH_MAPPING_BYTES or len(parcels) >= _MAX_PARCELS:
        return bytes((ctypes.c_char * span[1]).from_address(span[0]))
    try:
        parcels.append(comm.Parcel(span))
        return parcels[-1].ticket()
    except OSError:
        return _block(low, size, None)


class _Mapped:
    """Shows a parcel's contents to NumPy, which then keeps them alive."""

    def __init__(self, ticket: str) -> None:
        self._contents = comm.Contents(ticket)
        address, size = self._contents.span
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1"}


def _memory(block: bytes | str) -> Tensor:
    if isinstance(block, str):
        return torch.from_numpy(np.asarray(_Mapped(block)))
    memory = torch.empty(len(block), dtype=torch.uint8, device="cpu")
    ctypes.memmove(memory.data_ptr(), block, len(block))
    return memory


def _rebuild(array: _Array, low: int, memory: Tensor) -> Any:
    offset = array.start - (low - low % _ALIGNMENT)
    if not isinstance(array.dtype, torch.dtype):
        return np.ndarray(array.shape, array.dtype, memory.numpy(), offset, array.strides)
    width = array.dtype.itemsize
    strides = [stride // width for stride in array.strides]
    tensor = torch.empty(0, dtype=array.dtype, device="cpu")
    tensor.set_(memory.untyped_storage(), offset // width, array.shape, strides)
    return tensor.pin_memory() if array.pinned else tensor
