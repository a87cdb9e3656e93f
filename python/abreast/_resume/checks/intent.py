"""Tells whether the user has changed the script or its settings since a checkpoint.

A run that goes on differently after such a change gets a note and no warning. Words and whole
numbers on the command line are no proof: they are as often a log's name or a time limit.
"""

import linecache
import math
import os
import sys
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from itertools import islice
from types import FrameType
from typing import Any, TypedDict, cast

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from abreast._resume import generators
from abreast._runtime.report import is_own

_SEARCH_DEPTH = 3
_SEARCH_WIDTH = 256


class Settings(TypedDict):
    sources: dict[str, int]
    values: dict[str, str]
    arguments: list[str]
    """The kind and a checksum of each, as they may be secret."""
    is_approximate: bool


def settings(frame: FrameType | None, loaders: Mapping[str, Any]) -> Settings:
    """To be taken before anything is restored."""
    variables = generators.variables(frame)
    values = dict(_typed_in(variables, "", _SEARCH_DEPTH, set()))
    for name, loader in loaders.items():
        if isinstance(loader, DataLoader):
            values[f"{name}.batch_size"] = str(loader.batch_size)
            values[f"{name} processes"] = str(loader.num_workers)
            if not isinstance(loader.dataset, IterableDataset):
                with suppress(TypeError, NotImplementedError):
                    values[f"len({name}.dataset)"] = str(len(cast(Sized, loader.dataset)))
    files = {
        name: generators.attributes_of(module, of_modules=True).get("__file__")
        for name, module in [*sys.modules.items()]
    }
    files[""] = frame and frame.f_code.co_filename
    words = (word for argument in sys.argv[1:] for word in argument.split("=", 1))
    approximations = {("ABREAST_BATCH_NORM", "local"), ("ABREAST_DRAWS", "independent")}
    return Settings(
        sources={
            name: checksum_of(file)
            for name, file in files.items()
            if type(file) is str and file.endswith(".py") and is_own(file)
        },
        values=values,
        arguments=[f"{_kind(word)} {_checksum(word)}" for word in words],
        is_approximate=any(os.environ.get(name) == value for name, value in approximations),
    )


def checksum_of(file: str) -> int:
    return _checksum("".join(linecache.getlines(file)))


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def _kind(word: str) -> str:
    try:
        float(word)
    except ValueError:
        return "flag" if word.startswith("-") else "word"
    return "word" if word.lstrip("-").isdecimal() else "fraction"


def _typed_in(
    items: Mapping[Any, Any], prefix: str, depth: int, seen: set[int]
) -> Iterator[tuple[str, str]]:
    """Floats that are short enough to have been typed, unlike a time or a score, and the unset
    options that may become such floats."""
    for key, value in islice(items.items(), None if not prefix else _SEARCH_WIDTH):
        if type(key) is not str or key.startswith("__"):
            continue
        if value is None and depth > 1 and not key.startswith("_"):
            yield prefix + key, "None"
        elif type(value) is float:
            if math.isfinite(value) and float(f"{value:.4g}") == value:
                yield prefix + key, repr(value)
        elif depth and id(value) not in seen:
            seen.add(id(value))
            if issubclass(type(value), nn.Module):
                for path, layer in value.named_modules(prefix=prefix + key):
                    yield from _typed_in(vars(layer), f"{path}.", 0, seen)
                continue
            inner = value if type(value) is dict else generators.attributes_of(value)
            inner = value.defaults if issubclass(type(value), Optimizer) else inner
            yield from _typed_in(inner, f"{prefix}{key}.", depth - 1, seen)


def change(old: Settings, new: Settings) -> str | None:
    """What the user has changed for certain."""
    for name, value in new["values"].items():
        if old["values"].get(name, value) != value:
            return f"`{name}` from {old['values'][name]} to {value}"
    for file, checksum in new["sources"].items():
        if old["sources"].get(file, checksum) != checksum:
            return "the script" if file in ("", "__main__") else f"the module `{file}`"
    before, after = Counter(old["arguments"]), Counter(new["arguments"])
    kinds = {argument.split()[0] for argument in (before - after) + (after - before)}
    return "the command line" if "fraction" in kinds or kinds == {"flag"} else None
