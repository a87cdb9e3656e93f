"""The tensor that has a whole shape and holds only this worker's part.

A share has no memory and no history of its own. While it is *cut*, `_rows` is a plain tensor with
this worker's rows and an ordinary graph. Once it is *joined*, `_plain` is the whole tensor, and its
layout is only a hint at how to divide the work on it. A tensor and its views have one `Cell`, and
are joined together.
"""

from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from abreast._compat import tensors as private
from abreast._compat.autograd import is_batched
from abreast._engine.tensor.layout import Layout, Spec, whole_spec
from abreast._engine.world import SMALL_BYTES, dispatcher
from abreast._native.steady import Cell
from abreast._values.arguments import each_tensor
from abreast._values.tensors import is_dense


@dataclass(slots=True)
class Origin:
    """The cut from which a share descends, and what became of it."""

    site: Any
    bytes_undone: int = 0
    was_used: bool = False


def _of_spec(name: str) -> Any:
    return property(attrgetter(f"_spec.{name}"))


class Share(Tensor):
    """A tensor of whole shape, of which this worker may hold only a part."""

    # Scripts hang attributes of any other name on their tensors.
    __slots__ = ("_cell", "_kept", "_plain", "_rows", "_spec")
    _cell: Cell
    _spec: Spec
    _rows: Any
    _plain: Tensor | None
    _kept: Any
    """What holds its `.grad`. Absent unless it has one."""

    __torch_function__ = dispatcher.call  # type: ignore[assignment]

    # Models ask these all the time, and the way through `__torch_function__` is ten times as long.
    shape, ndim = _of_spec("size"), _of_spec("ndim")
    dtype, device = _of_spec("dtype"), _of_spec("device")
    layout, is_nested, is_sparse = torch.strided, False, False

    def size(self, dim: int | None = None) -> Any:
        try:
            return self._spec.size if dim is None else self._spec.size[dim]
        except (IndexError, TypeError):
            return self._spec.ghost().size(dim)

    def dim(self) -> int:
        return self._spec.ndim

    def __len__(self) -> int:
        return self._spec.size[0] if self._spec.ndim else len(self._spec.ghost())

    def as_subclass(self, cls: Any) -> Any:
        return alias(self, type_for(cls))


class _Typed(Share):
    """A share that also has a tensor type of the script's, which its results inherit."""

    __slots__ = ()
    plain_type: Any

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = dispatcher.call(func, types, tuple(args), kwargs)
        if func in torch.overrides.get_default_nowrap_functions():
            return result
        kind = cls.plain_type
        return each_tensor(result, lambda t: t if isinstance(t, kind) else t.as_subclass(kind))


@cache
def type_for(plain_type: Any) -> Any:
    """The type of the shares that stand for tensors of `plain_type`."""
    if issubclass(plain_type, Share):
        return plain_type
    if plain_type.__torch_function__ is private.no_torch_function or plain_type is Tensor:
        return Share
    members = {"plain_type": plain_type, "__module__": plain_type.__module__}
    return type(plain_type)(plain_type.__name__, (plain_type, _Typed), members)


def alias(share: Share, kind: Any = Share) -> Share:
    """Another object for the same tensor."""
    twin: Share = dispatcher.share(kind, share._cell, share._spec, share._rows)
    twin._plain = share._plain
    return twin


def from_rows(rows: Tensor, spec: Spec, origin: Origin | None = None) -> Share:
    """The share on a new cell whose rows here are `rows`, laid out as `spec.local` says."""
    return dispatcher.share(Share, dispatcher.cell(rows, spec, origin), spec, rows)


def hold(
    plain: Tensor, hint: Layout | None = None, origin: Origin | None = None, *, pins: bool = False
) -> Share:
    """A joined share for a whole tensor, with that tensor's type and its very attributes."""
    kind, bare = type_for(type(plain)), untyped(plain)
    spec = whole_spec(bare, hint, pins)
    share: Share = dispatcher.share(kind, dispatcher.cell(None, spec, origin), spec, None)
    share._plain, share.__dict__ = bare, plain.__dict__
    return share


def untyped(plain: Tensor) -> Tensor:
    """A whole tensor of any type as one of torch's."""
    if type(plain) is Tensor or type(plain) is torch.nn.Parameter:
        return plain
    if isinstance(plain, Share):
        assert plain._plain is not None
        return plain._plain
    with torch.enable_grad():
        return Tensor.as_subclass(plain, Tensor)


def typed_like(share: Share, plain: Tensor) -> Tensor:
    """A share's whole tensor with the type and the attributes that the script gave the share."""
    if isinstance(share, _Typed):
        with torch.enable_grad():
            plain = plain.as_subclass(share.plain_type)
    plain.__dict__.update(share.__dict__)
    return plain


def become(share: Share, other: Share) -> None:
    """Takes on the memory, the geometry and the history of `other`."""
    with private.no_overrides(), torch.inference_mode(share.is_inference()):
        private.set_data(share, private.make_wrapper(Share, *other._spec.as_wrapper))
    share._cell, share._spec = other._cell, other._spec
    share._rows, share._plain = other._rows, other._plain
    other._cell.adopt(share)


def is_cut(value: Any) -> bool:
    return isinstance(value, Share) and value._plain is None


def stays_lazy(share: Share) -> bool:
    """Whether the script is given this tensor as it is, and not joined."""
    return share._plain is None and share._spec.nbytes > SMALL_BYTES


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is a dense tensor, of a type that leaves its arithmetic to torch."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not is_wrapper and not torch.nn.parameter.is_lazy(tensor) and is_dense(tensor)


def can_cut(tensor: Tensor) -> bool:
    if isinstance(tensor, Share):
        return tensor._plain is None or (not tensor._spec.is_pinned and can_cut(tensor._plain))
    if not is_ordinary(tensor):
        return False
    is_lazy = tensor.is_conj() or tensor.is_neg() or private.is_zero_tensor(tensor)
    return not (is_lazy or is_batched(tensor)) and tensor.numel() > 0
