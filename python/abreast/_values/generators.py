"""Reads, sets and seeds the random generators of torch, NumPy and `random`.

A state is `bytes`, so that it can be kept, compared and sent cheaply. Checkpoints hold these
bytes, so their layout must not change.
"""

import json
import math
import random
import struct
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from abreast._compat.cpython import global_random
from abreast._compat.dispatch import unobserved
from abreast._compat.tensors import no_overrides

KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_NUMPYS = np.random.rand.__self__  # type: ignore[attr-defined]
_PYTHON_STATE = struct.Struct("<d625I")


def is_generator(value: Any) -> bool:
    # By type, as `isinstance` would ask a lazy proxy for its `__class__`.
    kind: type = type(value)
    return makes_generators(kind)


@lru_cache(maxsize=1024)
def makes_generators(kind: Any) -> bool:
    return issubclass(kind, KINDS) and not issubclass(kind, random.SystemRandom)


def is_usable(generator: Any) -> bool:
    """False for a GPU's generator in a forked loader process, where nothing can draw from it."""
    kind = type(generator)
    if issubclass(kind, torch.Generator) and not (
        kind is torch.Generator and generator.device.type == "cpu"
    ):
        try:
            set_state(generator, state_of(generator))
        except RuntimeError:
            return False
    return True


def of_process() -> dict[str, Any]:
    """The generators behind `torch.rand`, `np.random.rand` and `random.random`."""
    found = {
        "torch": torch.default_generator,
        "numpy": _NUMPYS,
        "python": global_random,
    }
    if torch.cuda.is_initialized():
        found["accelerator"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return found


def states_of_process() -> dict[str, bytes]:
    return {name: state_of(generator) for name, generator in of_process().items()}


def set_states_of_process(states: dict[str, bytes]) -> None:
    """Takes over what `states_of_process` gave on another worker."""
    if "accelerator" in states:
        torch.cuda.init()
    for name, generator in of_process().items():
        if name in states:
            set_state(generator, states[name])


def state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        with unobserved(), no_overrides():
            return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        _, words, gauss = generator.getstate()
        return _PYTHON_STATE.pack(math.nan if gauss is None else gauss, *words)
    if isinstance(generator, np.random.Generator):
        state = dict(generator.bit_generator.state)
    else:
        state = generator.get_state(legacy=False)
    # The Mersenne Twister's 624 words are too many to spell out at every step.
    words = state["state"].pop("key").tobytes() if state["bit_generator"] == "MT19937" else b""
    return json.dumps(state, default=np.ndarray.tolist).encode() + b"\n" + words


def set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        if len(state) != _PYTHON_STATE.size:
            raise ValueError("this is not the state of a `random.Random`")
        gauss, *words = _PYTHON_STATE.unpack(state)
        generator.setstate((3, tuple(words), None if math.isnan(gauss) else gauss))
    else:
        text, _, key = state.partition(b"\n")
        fields = json.loads(text)
        if key:
            fields["state"]["key"] = np.frombuffer(key, np.uint32)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = fields
        else:
            generator.set_state(fields)


def swap_states(states: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """Gives each generator a state, and returns the states that they had."""
    old = [(generator, state_of(generator)) for generator, _ in states]
    for generator, state in states:
        set_state(generator, state)
    return old


def seed(generator: Any, value: int) -> None:
    """Seeds in place, from 64 bits."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(value)
    elif isinstance(generator, random.Random):
        generator.seed(value)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(value).state
    else:
        generator.seed(value % 2**32)
