"""Tensors whose values lie with the workers that own them: gradients, and an optimizer's state."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from abreast._compat import tensors as private
from abreast._compat.tensors import VERSION, copy_all
from abreast._engine import peers
from abreast._engine.grads.buckets import BUCKET_BYTES
from abreast._engine.world import world
from abreast._values.arguments import each_tensor, substitute, tensors_among

Owners = dict[int, slice | None]
"""The rows of a tensor that each of its owners has; None for all of it."""

Self = TypeVar("Self", bound="Absent")

_QUESTIONS = frozenset(
    [
        "size",
        "dim",
        "ndim",
        "ndimension",
        "numel",
        "nelement",
        "__len__",
        "stride",
        "is_contiguous",
        "element_size",
        "itemsize",
        "nbytes",
        "layout",
        "is_cpu",
        "is_cuda",
        "is_meta",
        "is_nested",
        "is_quantized",
        "is_mkldnn",
        "get_device",
        "is_complex",
        "is_floating_point",
        "requires_grad",
        "is_leaf",
        "grad_fn",
        "grad",
        VERSION,
        "__hash__",
    ]
)


class Absent(Tensor):
    """A tensor without memory. What needs its values gets them as a plain tensor."""

    __slots__ = ("device", "dtype", "is_here", "shape")
    is_here: bool
    """Whether a plain tensor has taken its place, of which it is now only another name."""
    is_sparse = False

    @classmethod
    def of(
        cls: type[Self],
        shape: Sequence[int],
        stride: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> Self:
        made: Self = private.make_wrapper(cls, shape, stride, dtype=dtype, device=device)
        private.guard_memory(made)
        made.shape, made.dtype, made.device, made.is_here = torch.Size(shape), dtype, device, False
        return made

    def plain(self) -> Tensor:
        """Its values. A write to them is a write to this tensor."""
        raise NotImplementedError

    def after_use(self, name: str) -> None:
        """The function of this name has been given `plain()`."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if private.name_of(func) in _QUESTIONS and not getattr(args[0], "is_here", True):
            with private.no_overrides():
                return func(*args, **(kwargs or {}))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given = tensors_among(args, kwargs or {})
        try:
            return _on_values(func, args, kwargs or {}, given)
        finally:
            for tensor in given:
                if isinstance(tensor, Absent):
                    tensor.after_use(
                        "out=" if kwargs and "out" in kwargs else private.name_of(func)
                    )


def _on_values(func: Any, args: Any, kwargs: Any, given: list[Tensor]) -> Any:
    values = [tensor.plain() if isinstance(tensor, Absent) else tensor for tensor in given]
    args, kwargs = substitute(args, kwargs, values)
    names = dict(zip(map(id, values), given, strict=True))
    return each_tensor(func(*args, **kwargs), lambda result: names.get(id(result), result))


def rows_in(tensor: Tensor, rows: slice | None) -> Tensor:
    return tensor if rows is None else tensor[rows]


def send_out(tensors: Iterable[tuple[Tensor, Owners]], what: str) -> None:
    """Overwrites each tensor with the rows that its owners have. A collective."""
    packs: dict[tuple[int, torch.dtype, torch.device], tuple[list[Tensor], int]] = {}
    for tensor, owners in tensors:
        most = BUCKET_BYTES[tensor.is_cpu]
        for owner, rows in owners.items():
            part = rows_in(tensor.data, rows)
            if (nbytes := part.nbytes) >= most // 4:
                _send([part], owner, what)
                continue
            pack, filled = packs.pop(kind := (owner, part.dtype, part.device), ([], 0))
            pack.append(part)
            if filled + nbytes < most:
                packs[kind] = pack, filled + nbytes
            else:
                _send(pack, owner, what)
    for (owner, _, _), (pack, _) in packs.items():
        _send(pack, owner, what)


def _send(parts: list[Tensor], owner: int, what: str) -> None:
    tag = f"sending {what} from their owner"
    if len(parts) == 1 and parts[0].is_contiguous():
        peers.broadcast(parts[0], tag, owner)
    elif owner == world.rank:
        peers.broadcast(private.flatten(parts), tag, owner)
    else:
        flat = parts[0].new_empty(sum([part.numel() for part in parts]))
        peers.broadcast(flat, tag, owner)
        copy_all(parts, private.unflatten(flat, parts))
