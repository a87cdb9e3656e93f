"""The simulated device, held to CUDA's contracts.

It has a generator of its own, which counts offsets; copies to the host that land late; sums whose
last bits don't repeat; and, in `fused.py`, CUDA's attention kernels. It counts the host's waits.
"""

import struct
from collections import Counter
from contextlib import contextmanager

import numpy as np
import simulated
import torch
from abreast._runtime.place import place
from simulated import CPU, DEVICE, _alias, _to_host, aten

counts = Counter()
"""The host's `waits` for the device, and the `bytes sent` to it."""
_library = torch.library.Library("aten", "IMPL")


class Philox:
    """A draw is a function of the seed and the offset, and moves the offset by its size."""

    device = DEVICE

    def __init__(self):
        self.manual_seed(0)

    def manual_seed(self, seed):
        self.seed, self.offset = seed, 0

    def initial_seed(self):
        return self.seed

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        assert offset % 4 == 0, "offset must be a multiple of 4"
        self.offset = offset

    def advance(self, count):
        self.offset += count + -count % 4

    def get_state(self):
        state = bytearray(struct.pack("QQ", self.seed, self.offset))
        return torch.frombuffer(state, dtype=torch.uint8)

    def set_state(self, state):
        self.seed, self.offset = struct.unpack("QQ", state.numpy())


generator = Philox()
torch.sim.default_generators = [generator]
torch.sim.manual_seed_all = generator.manual_seed
torch.sim.get_rng_state = lambda *_: generator.get_state()
torch.sim.set_rng_state = lambda state, *_: generator.set_state(state)


@contextmanager
def _drawing():
    hosts = torch.default_generator.get_state()
    torch.default_generator.manual_seed(hash((generator.seed, generator.offset)))
    try:
        yield
    finally:
        torch.default_generator.set_state(hosts)


_WITH_ATOMICS = {aten.embedding_dense_backward, aten.upsample_bilinear2d_backward}
_READ_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_kindly, _own_noise = simulated._run_on_cpu, np.random.default_rng(place().rank)


def _strictly(op, args, kwargs):
    if op.overloadpacket is aten.index:
        counts["waits"] += any(index is not None and index.itemsize == 1 for index in args[1])
    elif _READ_VALUES.intersection(op.tags):
        counts["waits"] += 1
    if torch.Tag.nondeterministic_seeded in op.tags and kwargs.get("generator") is None:
        with _drawing():
            result = _kindly(op, args, kwargs)
        generator.advance((result[0] if isinstance(result, tuple) else result).numel())
        return result
    result = _kindly(op, args, kwargs)
    if op.overloadpacket in _WITH_ATOMICS and result.itemsize > 2:
        values = _to_host(result).numpy()
        values *= 1 + _own_noise.integers(-2, 3, values.shape) * torch.finfo(result.dtype).eps
    return result


_on_their_way = []


def synchronize(*_):
    counts["waits"] += 1
    while _on_their_way:
        target, values = _on_their_way.pop()
        target.data.copy_(values)


def _count_copy(source, target, goes_on):
    counts["bytes sent"] += target.nbytes * source.is_cpu
    if not goes_on:
        synchronize()


def _copy(source, target, non_blocking=False):
    _count_copy(source, target, non_blocking or not (source.is_cpu or target.is_cpu))
    return _copy_at_once(source, target)


def _to_copy(x, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    """Torch's own would ask the device for pinned memory."""
    with torch._C.DisableTorchFunction():
        copy = _to_host(x).to(
            dtype, copy=True, memory_format=memory_format or torch.preserve_format
        )
        if device != CPU:
            _count_copy(x, copy, non_blocking or not x.is_cpu)
            return _alias(copy, DEVICE)
        if not non_blocking:
            synchronize()
            return copy
        _on_their_way.append((torch.full_like(copy, 77), copy))
        return _on_their_way[-1][0]


_copy_at_once = simulated._copy
simulated._run_on_cpu, simulated._copy = _strictly, _copy
torch.sim.synchronize = synchronize
_library.impl("_to_copy", _to_copy, "PrivateUse1")

import fused  # noqa: E402

fused.register(generator)
