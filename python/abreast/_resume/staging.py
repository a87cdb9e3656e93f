"""Memory for copies of tensors, so that training goes on while they are written."""

import ctypes
import mmap
import threading
from collections.abc import Iterable
from contextlib import suppress

import torch
from torch import Tensor

from abreast._native import store

_MADV_WIPEONFORK = 18


class Staging:
    """It is kept from one save to the next, as touching fresh pages takes longer than the copy."""

    _CHUNK_BYTES = 32 << 20

    def __init__(self) -> None:
        self._chunks: list[Tensor] = []
        self._touching: threading.Thread | None = None
        self.reset()

    def reserve(self, sizes: Iterable[int]) -> None:
        """Gets the memory for tensors of these sizes ready in the background."""
        self.reset()
        for size in sizes:
            self._take(size)
        self._touching = threading.Thread(target=_touch, args=[list(self._chunks)], daemon=True)
        self._touching.start()

    def reset(self) -> None:
        """Makes all memory available again. Nothing may still be reading the copies."""
        if self._touching:
            self._touching.join()
        self._index = self._used = self.bytes = 0

    def copy(self, tensor: Tensor) -> store.Tensor:
        memory = self._take(tensor.nbytes)
        memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)
        dtype = str(tensor.dtype).removeprefix("torch.")
        return store.Tensor(dtype, list(tensor.shape), memory, memory.data_ptr(), memory.nbytes)

    def _take(self, size: int) -> Tensor:
        if self._used and self._used + size > len(self._chunks[self._index]):
            self._index, self._used = self._index + 1, 0
        if self._index == len(self._chunks) or size > len(self._chunks[self._index]):
            self._chunks[self._index : self._index + 1] = [_map(max(size, self._CHUNK_BYTES))]
        start, self.bytes = self._used, self.bytes + size
        self._used += -(-size // 64) * 64
        return self._chunks[self._index][start : start + size]


def _touch(chunks: list[Tensor]) -> None:
    for chunk in chunks:
        ctypes.memset(chunk.data_ptr(), 0, chunk.nbytes)


def _map(size: int) -> Tensor:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # Loader processes would otherwise share these pages, and each save would have to copy them.
    for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
        with suppress(OSError):
            memory.madvise(advice)
    with torch.inference_mode(False):
        return torch.frombuffer(memory, dtype=torch.uint8)
