"""What a run began with: its seed, and the data that its set-up made with that seed.

By the time that a script calls `abreast.resume` it has drawn its split. With another seed, samples
that were trained on would now be validated on, and the other way round.
"""

import random
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FrameType
from typing import Any, TypedDict

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from abreast._errors import CheckpointError
from abreast._resume import generators
from abreast._resume.checks import intent, samples
from abreast._runtime.place import place
from abreast._values.generators import set_states_of_process, states_of_process

_SEARCH_DEPTH = 4
_MOST_PLACES = 64
_NAMES_INDICES = re.compile(r"idx|indices|index|perm|split")


class Origin(TypedDict):
    """The fields are part of the format."""

    seed: int | None
    """That of `abreast run`."""
    torch_seed: int
    generators: generators.States
    source: int
    data: dict[str, tuple[int, samples.Digest]]


def take(frame: FrameType | None, loaders: Mapping[str, Any]) -> Origin:
    roots = dict(loaders)
    for name, value in generators.variables(frame).items():
        is_array = type(value) in (torch.Tensor, np.ndarray, list)
        if issubclass(type(value), Dataset | DataLoader) or (is_array and _is_split(name, value)):
            roots.setdefault(f"script.{name}", value)
    seen: set[int] = set()
    data = (each for name in roots for each in _data(name, roots[name], _SEARCH_DEPTH, seen))
    states = states_of_process()
    states.pop("accelerator", None)
    return Origin(
        seed=place().seed,
        torch_seed=torch.initial_seed(),
        generators=states,
        source=intent.checksum_of(frame.f_code.co_filename) if frame else 0,
        data={name: found for (name, found), _ in zip(data, range(_MOST_PLACES), strict=False)},
    )


def _is_split(name: str, value: Any) -> bool:
    return bool(_NAMES_INDICES.search(name.lower())) and _members(value) is not None


def _members(indices: Any) -> tuple[int, samples.Digest] | None:
    """Which samples these are, in whatever order."""
    with suppress(TypeError, ValueError, RuntimeError):
        if type(indices) in (torch.Tensor, np.ndarray, list, tuple):
            numbers = np.asarray(indices)
            if numbers.ndim == 1 and numbers.dtype.kind in "iu":
                members = np.sort(numbers).astype(np.int64)
                return len(numbers), [(str(zlib.crc32(members.tobytes())), 0.0, 0.0)]
    return None


def _data(
    name: str, value: Any, depth: int, seen: set[int]
) -> Iterator[tuple[str, tuple[int, samples.Digest]]]:
    if id(value) in seen or issubclass(type(value), torch.nn.Module):
        return
    seen.add(id(value))
    if name.endswith(".indices") and (members := _members(value)):
        yield name, members
    elif type(value) is np.ndarray or samples.is_plain(value):
        yield name, (len(value) if value.ndim else 0, samples.digest(value))
    elif type(value) in (list, tuple) and len(value) > 8:
        yield name, (len(value), samples.digest(value[:: len(value) // 8]))
    elif depth:
        inner = generators.attributes_of(value)
        inner = dict(enumerate(value)) if type(value) in (list, tuple) else inner
        for key, item in inner.items():
            if not str(key).startswith("_"):
                yield from _data(f"{name}.{key}", item, depth - 1, seen)


def go_on_from(first: Origin, now: Origin, request: str | None) -> Origin:
    """Gives the rest of the set-up the first run's draws, or stops the script."""
    if request and first["seed"] not in (None, now["seed"]):
        raise SystemExit(f"{request}{first['seed']}")
    reseeded = _is_reseeded(first, now)
    for name, (length, digest) in now["data"].items():
        old_length, old = first["data"].get(name, (None, digest))
        is_resplit = name.endswith(".indices") and first["source"] == now["source"]
        if length == old_length and not samples.is_alike(old, digest) and (reseeded or is_resplit):
            raise CheckpointError(
                f"`{name.removeprefix('script.')}` holds other samples than in the run that saved "
                "the checkpoint, so validation samples may have been trained on\n"
                "  cause: the script draws its data or its split without a seed\n"
                f"hint: {_remedy(first, now)}; the checkpoint is untouched"
            )
    set_states_of_process(first["generators"])
    return {**first, "source": now["source"], "data": now["data"]}


def _is_reseeded(first: Origin, now: Origin) -> bool:
    """A generator that has never drawn has a seed of its own too, which does not matter."""
    has_drawn = {
        "numpy": np.random.get_state(legacy=False)["state"]["pos"] not in (623, 624),
        "python": random.getstate()[1][-1] != 624,
    }
    differ = (first["generators"][n] != now["generators"][n] for n in has_drawn if has_drawn[n])
    return first["torch_seed"] != now["torch_seed"] or any(differ)


def _remedy(first: Origin, now: Origin) -> str:
    if first["seed"] not in (None, now["seed"]):
        return f"start it with `abreast run --seed {first['seed']}`"
    if first["torch_seed"] != now["torch_seed"]:
        return f"begin the script with `torch.manual_seed({first['torch_seed']})`"
    return "seed all that it draws from, and name another folder"
