"""The one walk through values nested in sequences, mappings and dataclasses."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from types import UnionType
from typing import Any

Path = tuple[Any, ...]
"""The indices, keys and fields that lead to a value."""

_SCALARS = (int, float, str)


class Field(str):
    """In a path, the name of a dataclass's field."""


def parts_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Each key and item of a container. None for anything else."""
    if isinstance(value, tuple | list):
        return enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(Field(f.name), getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return None


def find(
    kind: type | UnionType, value: Any, depth: int = -1, width: int | None = None, path: Path = ()
) -> Iterator[tuple[Path, Any]]:
    """Each value of a kind, within `depth` containers and among the first `width` items of each."""
    if isinstance(value, kind):
        yield path, value
    elif depth:
        for key, item in islice(parts_of(value) or (), width):
            if isinstance(item, kind):
                yield (*path, key), item
            elif not isinstance(item, _SCALARS):
                yield from find(kind, item, depth - 1, width, (*path, key))


def leaves(value: Any) -> Iterator[Any]:
    """All that is no container, or has attributes and so may hold more than its items."""
    if (parts := None if getattr(value, "__dict__", None) else parts_of(value)) is None:
        yield value
    for _, item in parts or ():
        yield from leaves(item)


def spelt(path: Path) -> str:
    """As Python would write it, such as `[0]['boxes'].area`."""
    return "".join(f".{key}" if type(key) is Field else f"[{key!r}]" for key in path)
