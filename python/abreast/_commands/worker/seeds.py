"""Gives torch, NumPy and `random` the run's seed, without importing either of the first two."""

import itertools
import os
import random
from types import ModuleType

from abreast._compat import patched
from abreast._compat.imports import after_import
from abreast._runtime.place import place


def sow(seed: int) -> None:
    place().seed, place().seed_request = seed, os.environ.pop("ABREAST_SEED_REQUEST", None)
    random.seed(seed)
    after_import("torch", lambda torch: torch.manual_seed(seed))
    after_import("numpy.random", lambda module: _sow_numpy(module, seed))


def _sow_numpy(module: ModuleType, seed: int) -> None:
    """Seeds the global generator, and each one that the script makes with no seed."""
    worker, made = os.getpid(), itertools.count()

    def entropy(bits: int) -> int:
        # A loader gives each of its processes a state of `random` that is new for every epoch, and
        # alike on all workers. Without it they would all repeat one stream.
        process = 0 if os.getpid() == worker else hash(random.getstate()[1])
        return random.Random(f"{seed} {process} {next(made)}").getrandbits(bits)

    module.seed(seed)
    patched.NUMPY_ENTROPY.put(entropy)
