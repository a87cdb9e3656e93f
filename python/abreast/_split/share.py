"""The tensor that has a whole shape and holds only this worker's part.

Autograd and the script see an ordinary tensor. Beneath, a tensor and all its views share one
`Cell`, which is cut, a summand, or joined. Joining changes the cell, not the tensors, so views and
in-place changes keep their meaning whenever it happens.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import ref

import torch
from torch import Tensor

from abreast._split import peers
from abreast._split.layout import Layout, Spec, cut_spec, flat, hinted_spec, laid_out, spec_of
from abreast._split.state import SMALL_BYTES, state

_make_wrapper = Tensor._make_wrapper_subclass
# Native code that reads a share's memory directly would otherwise follow a null pointer.
_guard_memory = torch._C._set_throw_on_mutable_data_ptr
_DATA: Any = torch._C.TensorBase.__dict__["data"]


@dataclass(slots=True)
class Origin:
    """The cut from which a share descends, and what became of it."""

    site: object
    bytes_undone: int = 0
    was_used: bool = False


class History(Protocol):
    """With `max_rows`, the means to compute a cell's other chunks."""

    chunks: int

    def others(self, cell: "Cell") -> list[Tensor]:
        """The memory of each further chunk. Those of a summand are added to it instead."""


class Cell:
    """The memory behind a share and its views."""

    __slots__ = ("__dict__", "is_local", "memory", "number", "origin", "spec")

    start = 0
    """The storage offset of the whole tensor that `spec` describes."""
    is_pinned = False
    """Whether the user asked for it, and all that is computed from it alone, to stay whole."""
    summing: Callable[[], None] | None = None
    """Set while the summand waits in a bucket; calling it finishes the sum."""
    history: History | None = None

    def __init__(self, memory: Tensor, spec: Spec, is_local: bool, origin: Origin | None) -> None:
        self.memory = memory
        """If `is_local`, this worker's rows or (with no layout) its term of a sum; else all."""
        self.spec = spec
        self.is_local = is_local
        self.origin = origin
        self.number = state.cells_made
        state.cells_made += is_local

    @property
    def is_summand(self) -> bool:
        return self.is_local and self.spec.layout is None

    def join(self) -> None:
        """Makes the memory whole. A collective, unless it is whole already."""
        if not self.is_local:
            return
        if self.summing:
            self.summing()
            return
        others = self.history.others(self) if self.history else []
        if self.spec.layout is None:
            peers.sum(flat(self.memory), f"summing {self.spec.full_name}")
        else:
            self.memory = _gather([self.memory, *others], self.spec)
        self.is_local, self.history = False, None


def _gather(chunks: list[Tensor], spec: Spec) -> Tensor:
    assert spec.grain
    with torch._C._InferenceMode(chunks[0].is_inference()):
        whole = chunks[0].new_empty_strided(spec.size, spec.stride)
    periods = whole.numel() // sum(spec.grain)
    local, counts = flat(chunks[0]), spec.grain
    if (n := len(chunks)) > 1:
        local = torch.cat([flat(c).view(periods, c.numel() // periods) for c in chunks], 1)
        counts = tuple(sum(counts[first : first + n]) for first in range(0, len(counts), n))
    peers.gather(local, flat(whole), periods, counts, f"joining {spec.full_name}")
    return whole


def _on_whole(name: str) -> Callable[..., Any]:
    """A method that bypasses torch's dispatcher, and so must be given the plain tensor."""

    def method(self: "Share", /, *args: Any, **kwargs: Any) -> Any:
        plain = self.joined().detach().requires_grad_(self.requires_grad)
        return getattr(plain, name)(*args, **kwargs)

    return method


class Share(Tensor):
    """A tensor of whole shape, of which this worker may hold only a part."""

    __slots__ = ("cell", "spec")
    cell: Cell
    spec: Spec

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property
    def stays_lazy(self) -> bool:
        """Whether the script is given this tensor as it is, and not joined."""
        return self.cell.is_local and self.spec.nbytes > SMALL_BYTES

    def local(self) -> Tensor:
        """What this worker holds, as a plain tensor. The cell must be local."""
        cell = self.cell
        return cell.memory if self.spec is cell.spec else self._view(*self.spec.local)

    def joined(self) -> Tensor:
        """The whole tensor, sharing its memory with this one from now on."""
        spec, cell = self.spec, self.cell
        if cell.is_local:
            cell.join()
        return self._view(spec.size, spec.stride, spec.offset)

    def gathered(self) -> Tensor:
        """A copy of the whole tensor, which leaves a cut cell as it is."""
        layout = self.spec.layout
        if layout is None or not self.cell.is_local or self.cell.history:
            return self.joined().clone()
        strides = torch.empty_like(self.stand_in(), device="meta").stride()
        spec = cut_spec(self.spec.size, strides, self.dtype, layout)
        return _gather([laid_out(self.local(), *spec.local[:2])], spec)

    def readable(self) -> Tensor:
        """The whole tensor, for reading. A small view of a large cell is gathered alone."""
        cell = self.cell
        is_part = cell.is_local and self.spec.layout and 2 * self.spec.nbytes <= cell.spec.nbytes
        return self.gathered() if is_part else self.joined()

    def stand_in(self) -> Tensor:
        """A tensor with this one's geometry and no memory."""
        storage = torch.empty(1 << 48, dtype=self.dtype, device="meta")
        return storage.as_strided(self.spec.size, self.spec.stride, self.storage_offset())

    def become(self, other: Tensor) -> None:
        """Takes on the memory and geometry of `other`, as assigning to `.data` does."""
        share = other if type(other) is Share else hold(other)
        _DATA.__set__(self, share)
        self.cell, self.spec = share.cell, share.spec

    def _view(self, size: Any, stride: Any, offset: int) -> Tensor:
        memory = self.cell.memory
        if memory.dtype == self.spec.dtype:
            return memory.as_strided(size, stride, memory.storage_offset() + offset)
        offset += int(memory.storage_offset()) * memory.itemsize // self.itemsize
        empty = memory.new_empty(0, dtype=self.dtype)
        return empty.set_(memory.untyped_storage(), offset, size, stride)

    data = property(_DATA.__get__, become)
    numpy = _on_whole("numpy")
    tolist = _on_whole("tolist")
    data_ptr = _on_whole("data_ptr")
    const_data_ptr = _on_whole("const_data_ptr")
    storage = _on_whole("storage")
    untyped_storage = _on_whole("untyped_storage")
    __dlpack__ = _on_whole("__dlpack__")
    __format__ = _on_whole("__format__")
    __reduce_ex__ = _on_whole("__reduce_ex__")

    def apply_(self, callable: Callable[..., Any]) -> Tensor:
        return self.copy_(self.gathered().apply_(callable))

    def share_memory_(self) -> Any:
        self.joined().share_memory_()
        return self

    def as_subclass(self, cls: Any) -> Any:
        return whole(self).as_subclass(cls)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            return super().__deepcopy__(memo)  # Raises torch's own error.
        return deepcopy(self.joined().detach().requires_grad_(self.requires_grad))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self.grad_fn is None:
            return repr(self.readable().detach().requires_grad_(self.requires_grad))
        return f"{self.readable()!r}"[:-1] + f", grad_fn=<{type(self.grad_fn).__name__}>)"


unjoined: list[ref[Share]] = []
"""The shares that may still be unjoined; `escape` sorts through them."""


def over(cell: Cell, spec: Spec) -> Share:
    """A new tensor on `cell`."""
    offset = cell.start and cell.start * cell.spec.dtype.itemsize // spec.dtype.itemsize
    share: Share = _make_wrapper(
        Share,
        spec.size,
        spec.stride,
        offset + spec.offset,
        None,
        spec.dtype,
        torch.strided,
        cell.memory.device,
    )
    _guard_memory(share)
    share.cell, share.spec = cell, spec
    if cell.is_local:
        unjoined.append(ref(share))
    return share


def from_rows(local: Tensor, spec: Spec, origin: Origin | None = None) -> Share:
    """The share whose rows here are `local`, laid out as `spec.local` says."""
    return over(Cell(local, spec, True, origin), spec)


def from_term(term: Tensor) -> Share:
    """The sum of every worker's `term`, not yet computed. All have the same gapless strides."""
    spec = spec_of(tuple(term.shape), term.stride(), 0, term.dtype, None)
    return over(Cell(term, spec, True, None), spec)


def hold(plain: Tensor, cut: Layout | None = None, origin: Origin | None = None) -> Share:
    """A share on the memory of a whole tensor. Operations on it take their rows as `cut` says."""
    if cut is None:
        spec = spec_of(tuple(plain.shape), plain.stride(), 0, plain.dtype, None)
    elif (spec := cut_spec(plain.shape, plain.stride(), plain.dtype, cut)).layout != cut:
        spec = hinted_spec(tuple(plain.shape), plain.stride(), plain.dtype, cut)
    cell = Cell(plain, spec, False, origin)
    cell.start = plain.storage_offset()  # type: ignore[assignment]
    return over(cell, spec)


def whole(tensor: Tensor) -> Tensor:
    """The value of any tensor as a plain one, outside autograd. A collective if it is a share."""
    return tensor.readable() if type(tensor) is Share else tensor


def guard_data_assignment() -> None:
    """Makes `plain.data = share` take the whole value. Torch doesn't dispatch that assignment."""

    def assign(tensor: Tensor, value: Tensor) -> None:
        _DATA.__set__(tensor, value.joined() if type(value) is Share else value)

    Tensor.data = property(_DATA.__get__, assign)  # type: ignore[assignment]
