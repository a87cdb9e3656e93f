"""What the script finds in a divided optimizer's `state`.

A moment is live, as torch's own tensor would be, and costs no memory. A use of it fetches a copy.
If that may have been written to, it is kept, and the next step takes its rows from there.
"""

import os
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from threading import RLock
from typing import Any
from weakref import WeakValueDictionary, finalize, ref

import torch
from torch import Tensor

from abreast._compat.dispatch import on_the_side
from abreast._compat.optimizers import shares_memory
from abreast._compat.tensors import name_of, parse_to, version
from abreast._engine import Absent, Owners, peers, rows_in, world
from abreast._optim import shelf
from abreast._runtime.place import rank

_MOST_COPIES_ON_A_DEVICE = 8


@dataclass
class _Shared:
    numbers: int = 0
    bytes_used: int = 0
    """How much has been fetched for the script to compute with."""
    turn: Any = field(default_factory=RLock)
    """Held by a step, and by each use of a moment, which may be another thread's."""


shared = _Shared()
os.register_at_fork(after_in_child=lambda: setattr(shared, "turn", RLock()))
_shelved: WeakValueDictionary[int, "Moment"] = WeakValueDictionary()
_on_device: deque["ref[Moment]"] = deque()


class Moment(Absent):
    number: int | None
    """Its rows' place on their owners' shelves, unless they have none."""
    owners: Owners
    """Its weight's. Unless it `is_cut`, each of them has all of it, as of the count of steps."""
    is_cut: bool
    copy: Any
    """All its values, or None."""
    version_of_copy: int
    is_kept: bool
    """Whether the copy may differ from what is on the shelves."""
    is_reshaped = False
    """Whether `data` of another kind has been assigned to it, which its owners can't take."""
    retire: Any

    @classmethod
    def like(
        cls, shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> "Moment":
        moment = cls.of(shape, stride, dtype, device)
        moment.number, moment.copy, moment.is_kept = None, None, False
        return moment

    @classmethod
    def holding(cls, values: Tensor, device: torch.device) -> "Moment":
        """One that is said to be on `device`, wherever its values are until they are needed."""
        moment = cls.like(values.shape, values.stride(), values.dtype, device)
        moment.copy, moment.is_kept = values, True
        return moment

    def shelve(self, owners: Owners, is_cut: bool, own: Tensor | None) -> None:
        """All workers call it in the same order."""
        self.unshelve()
        self.owners, self.is_cut, self.number = owners, is_cut, shared.numbers
        shared.numbers += 1
        if own is not None:
            shelf.rows[self.number] = own
        self.retire = finalize(self, shelf.retire, self.number)
        self.retire.atexit = False
        _shelved[self.number] = self

    def unshelve(self) -> None:
        if self.number is not None:
            self.retire()
            del _shelved[self.number]
            self.number = None

    def hand_in(self, owners: Owners, is_cut: bool) -> None:
        """Puts this worker's rows of the copy on its shelf, and drops the copy."""
        copy, own = self.copy, None
        if rank() in owners:
            own = rows_in(copy, owners[rank()] if is_cut else None)
            own = own.to(self.device, copy=own is not copy)
        self.drop_copy()
        if self.number is None:
            self.shelve(owners, is_cut, own)
        elif own is not None:
            shelf.rows[self.number] = own

    def drop_copy(self) -> None:
        self.copy, self.is_kept, self.is_here = None, False, False

    def on_the_host(self) -> Tensor:
        """Its values now, in memory of their own."""
        with shared.turn, on_the_side():
            values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
            if self.copy is not None:
                return values.copy_(self.copy)
            assert self.number is not None
            for owner, rows in self.owners.items():
                shelf.read(owner, self.number, rows_in(values, rows if self.is_cut else None))
                if not self.is_cut:
                    break
            return values

    def keep(self) -> None:
        """From now on it needs no owner."""
        if self.copy is None:
            self.copy = self._laid_out(self.on_the_host(), "cpu")
        self.is_kept = True
        self.unshelve()

    def plain(self) -> Tensor:
        if self.copy is None:
            self.copy = self.on_the_host()
            shared.bytes_used += self.copy.nbytes
        if not self.is_here:
            self.copy, self.is_here = self._laid_out(self.copy, self.device), True
            self.version_of_copy = version(self.copy)
        copy: Tensor = self.copy
        return copy

    def _laid_out(self, values: Tensor, device: torch.device | str) -> Tensor:
        with on_the_side():
            if values.stride() == self.stride():
                return values.to(device)
            room = torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device=device)
            return room.copy_(values)

    def after_use(self, name: str) -> None:
        if not self.is_here:
            return
        form = self.copy.shape, self.copy.dtype, self.copy.device
        if form != (self.shape, self.dtype, self.device):
            (self.shape, self.dtype, self.device), self.is_reshaped = form, True
        # Not every kernel that writes counts the change, and a view may be written to later.
        writes = name.endswith(("=", "_ptr", "storage")) or (
            name.endswith("_") and not name.endswith("__")
        )
        has_changed = writes or version(self.copy) != self.version_of_copy
        self.is_kept = self.is_kept or has_changed or self.is_held()
        if not self.is_kept:
            self.drop_copy()
        elif self.device.type != "cpu":
            _on_device.append(ref(self))
            oldest = _on_device.popleft()() if len(_on_device) > _MOST_COPIES_ON_A_DEVICE else None
            if oldest is not None:
                oldest.leave_the_device()

    def is_held(self) -> bool:
        """Whether the script can reach the copy's memory in another way, such as a view."""
        return self.copy is not None and (self.is_reshaped or is_held(vars(self), "copy"))

    def leave_the_device(self) -> None:
        if self.is_here and not self.is_held():
            with on_the_side():
                self.copy, self.is_here = self.copy.cpu(), False

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._laid_out(self.on_the_host(), "cpu").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        values = self._laid_out(self.on_the_host(), "cpu")
        return values if self.device.type == "cpu" else Moment.holding(values, self.device)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func) == "to" and _stays(*args, **(kwargs or {})):
            return args[0]
        with shared.turn:
            return super().__torch_function__(func, types, args, kwargs)


def _stays(tensor: Tensor, *args: Any, **kwargs: Any) -> bool:
    """Whether `to` has nothing to do, as in `load_state_dict`."""
    if "copy" in kwargs or len(args) > 2 or any(isinstance(arg, Tensor | bool) for arg in args):
        return False
    device, dtype, _, layout = parse_to(*args, **kwargs)
    return device in (None, tensor.device) and dtype in (None, tensor.dtype) and layout is None


def is_held(holder: dict[Any, Tensor], key: Any) -> bool:
    """Whether anything but this one entry can reach a tensor or its memory."""
    pointer = ref(holder[key])
    holder[key] = holder[key].data
    if (tensor := pointer()) is not None:
        holder[key] = tensor
    return tensor is not None or shares_memory(holder[key])


def take_over(kept: int) -> None:
    """Workers are about to be shed. The next step divides the state among those who stay."""
    for moment in [*_shelved.values()] if rank() < kept else ():
        moment.keep()
    peers.exchange(b"", "taking over the optimizers' state")
    shelf.forget([*world.unused_rows])
