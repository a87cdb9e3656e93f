"""Python values to the store's plain ones and back, with no pickle.

The store knows None, booleans, 64-bit integers, floats, text, lists, tuples, dicts and dense
tensors. Any other type is taken apart here into a `Typed`. These names are part of the format.
"""

import ctypes
import dataclasses
import enum
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PosixPath
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from abreast._compat.tensors import sparse_indices, sparse_values
from abreast._errors import CheckpointError
from abreast._native import store
from abreast._native.store import Plain, Typed
from abreast._values.tensors import is_dense

UNSET: Any = object()
"""Stands for a lazy layer's tensor that had no value yet."""

_DTYPES = {getattr(torch, name) for name in store.DTYPES}
_LONG = 256
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict)}


def lower(value: Any, path: str, copy: Callable[[Tensor], Any], depth: int = 0) -> Any:
    """`value` in the store's terms. `copy` is given each dense tensor; `path` is for errors."""
    if depth > store.MAX_DEPTH:
        raise _unstorable(path, f"it is nested more than {store.MAX_DEPTH} deep, or holds itself")

    def inner(item: Any, where: str = path) -> Any:
        return lower(item, where, copy, depth + 1)

    kind = type(value)
    if value is None or kind in (bool, float, store.Tensor, Typed, Plain):
        return value
    if kind in (list, dict) and len(value) >= _LONG:
        if plain := Plain.of(value, depth):
            return plain
        if kind is list and (stacked := _stacked(value)) is not None:
            return Typed("stacked", inner(stacked))
    if kind is int and -(2**63) <= value < 2**63:
        return value
    if kind is str and _is_unicode(value):
        return value
    if kind in (list, tuple):
        return kind(inner(item, f"{path}[{index}]") for index, item in enumerate(value))
    if isinstance(value, Mapping) and kind not in (Counter, defaultdict):
        entries = {inner(key): inner(item, f"{path}[{key!r}]") for key, item in value.items()}
        # The order is kept either way. A `state_dict` stays plain for readers of the manifest.
        return Typed("OrderedDict", entries) if kind is OrderedDict and depth else entries
    if isinstance(value, Tensor) and not is_lazy(value):
        value = _whole(value).detach()
        if value.layout is torch.strided and value.dtype in _DTYPES and not value.is_meta:
            return copy(value)
    parts = _take_apart(value)
    if parts is None:
        what = f"{value.layout} tensor of {value.dtype}" if isinstance(value, Tensor) else None
        raise _unstorable(path, f"a {what or kind.__qualname__} cannot be stored without pickle")
    return Typed(parts[0], inner(parts[1]))


def _stacked(items: list[Any]) -> Any:
    """A history of single numbers, of torch or NumPy, as one array."""
    kinds = set(map(type, items))
    if kinds == {Tensor}:
        alike = {(each.shape, each.dtype, each.device, each.layout) for each in items}
        if len(alike) == 1 and not items[0].ndim and is_dense(items[0]):
            with torch.no_grad():
                return torch.stack(items)
    elif len(kinds) == 1 and isinstance(items[0], np.floating | np.integer):
        return np.array(items)
    return None


def _whole(tensor: Tensor) -> Tensor:
    if (moments := sys.modules.get("abreast._optim.moments")) and type(tensor) is moments.Moment:
        return cast(Any, tensor).on_the_host()
    engine = sys.modules.get("abreast._engine")
    return engine.whole(tensor) if engine else tensor


def _is_unicode(text: str) -> bool:
    """A file name that is no UTF-8 reaches Python with surrogates, which JSON cannot hold."""
    return text.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in text)


def _unstorable(path: str, why: str) -> CheckpointError:
    return CheckpointError(
        f"cannot save `{path}`: {why}\nhint: state may hold numbers, text, tensors, NumPy values "
        "and containers of them; pass any other object by name, with a `state_dict` method"
    )


def _take_apart(value: Any) -> tuple[str, Any] | None:
    kind = type(value)
    where = f"{kind.__module__}:{kind.__qualname__}"
    match value:
        case Tensor() if is_lazy(value):
            return "unset", None
        case Tensor() if value.is_sparse:
            parts = [
                sparse_indices(value),
                sparse_values(value),
                list(value.shape),
                value.is_coalesced(),
            ]
            return "sparse", parts
        case Tensor() if value.dtype is torch.complex128:
            return "complex128", torch.view_as_real(value.resolve_conj())
        case np.generic() | np.ndarray():
            return _take_array_apart(value)
        case enum.Enum():
            return "enum", [where, value.value]
        case int():
            return "int", hex(value)
        case float():
            return "float", float(value)
        case complex():
            return "complex", [value.real, value.imag]
        case str():
            return "str", value.encode(errors="surrogatepass")
        case bytes() | bytearray():
            name = "bytes" if isinstance(value, bytes) else "bytearray"
            return name, torch.from_numpy(np.frombuffer(value, np.uint8).copy())
        case torch.Size():
            return "Size", list(value)
        case torch.dtype() | torch.device():
            return kind.__name__, str(value).removeprefix("torch.")
        case tuple() if hasattr(value, "_fields"):
            return "namedtuple", [where, list(value)]
        case set() | frozenset():
            # Sorted, as the order of a set of strings changes from run to run.
            return "set" if isinstance(value, set) else "frozenset", sorted(value, key=repr)
        case Counter():
            return "Counter", dict(value)
        case defaultdict():
            return "defaultdict", [getattr(value.default_factory, "__name__", None), dict(value)]
        case deque():
            return "deque", [list(value), value.maxlen]
        case range():
            return "range", [value.start, value.stop, value.step]
        case PosixPath():
            return "path", str(value)
    if dataclasses.is_dataclass(kind):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
        return "dataclass", [where, fields]
    return None


def _take_array_apart(value: Any) -> tuple[str, Any] | None:
    array = np.array(value, order="C")
    if array.dtype.hasobject or array.dtype.names or isinstance(value, np.ma.MaskedArray):
        return None
    try:
        content: Any = torch.from_numpy(array)
    except (TypeError, ValueError):  # Text, dates, the other byte order.
        content = [array.dtype.str, list(array.shape), array.tobytes()]
    return "numpy scalar" if isinstance(value, np.generic) else "numpy array", content


def lift(value: Any) -> Any:
    """The inverse of `lower`. Tensors come back on the CPU, in memory of their own."""
    match value:
        case list() | tuple():
            return type(value)(map(lift, value))
        case dict():
            return {lift(key): lift(item) for key, item in value.items()}
        case Plain():
            return value.value()
        case store.Tensor():
            tensor = torch.empty(value.shape, dtype=getattr(torch, value.dtype), device="cpu")
            ctypes.memmove(tensor.data_ptr(), value.address, tensor.nbytes)
            return tensor
        case Typed() if value.name in _ASSEMBLERS:
            return _ASSEMBLERS[value.name](lift(value.content))
        case Typed():
            raise CheckpointError(
                f"the checkpoint holds a value of the unknown type {value.name!r}\n"
                "hint: upgrade abreast"
            )
    return value


def _array(content: Any) -> Any:
    if isinstance(content, Tensor):
        return content.numpy()
    dtype, shape, data = content
    return np.ndarray(shape, dtype, bytearray(data))


def _class(where: str, fits: Callable[[type], bool]) -> Any:
    """A class that the script has already defined. Nothing is imported for a checkpoint."""
    module, _, name = where.partition(":")
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if not (isinstance(found, type) and fits(found)):
        raise CheckpointError(
            f"the checkpoint holds a `{name}`, and the module `{module}` has no such class\n"
            "hint: define or import it at the top of that module, before `abreast.resume`"
        )
    return found


def _dataclass(where: str, fields: dict[str, Any]) -> Any:
    value = object.__new__(_class(where, dataclasses.is_dataclass))
    for name, field in fields.items():
        object.__setattr__(value, name, field)
    return value


def _sparse(indices: Tensor, values: Tensor, shape: list[int], coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, device="cpu", is_coalesced=coalesced, check_invariants=True
    )


_ASSEMBLERS: dict[str, Callable[[Any], Any]] = {
    "unset": lambda _: UNSET,
    "sparse": lambda parts: _sparse(*parts),
    "complex128": torch.view_as_complex,
    "numpy array": _array,
    "numpy scalar": lambda content: _array(content)[()],
    "enum": lambda parts: _class(parts[0], lambda kind: issubclass(kind, enum.Enum))(parts[1]),
    "int": lambda text: int(text, 16),
    "float": float,
    "complex": lambda parts: complex(*parts),
    "str": lambda data: data.decode(errors="surrogatepass"),
    "bytes": lambda tensor: tensor.numpy().tobytes(),
    "bytearray": lambda tensor: bytearray(tensor.numpy()),
    "Size": torch.Size,
    "dtype": lambda name: vars(torch)[name],
    "device": torch.device,
    "namedtuple": lambda parts: tuple.__new__(
        _class(parts[0], lambda kind: issubclass(kind, tuple)), parts[1]
    ),
    "stacked": lambda array: [each.clone() if type(each) is Tensor else each for each in array],
    "set": set,
    "frozenset": frozenset,
    "OrderedDict": OrderedDict,
    "Counter": Counter,
    "defaultdict": lambda parts: defaultdict(_FACTORIES.get(parts[0]), parts[1]),
    "deque": lambda parts: deque(*parts),
    "range": lambda parts: range(*parts),
    "path": Path,
    "dataclass": lambda parts: _dataclass(*parts),
}
