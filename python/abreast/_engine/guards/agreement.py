"""Checks that the workers enter a call with the same inputs, generator and weights.

Each worker takes its rows from its own copy of the batch, so copies that differ would mix into a
result that is nobody's. Digests are compared at every call, the weights' at intervals. Where they
differ the values are compared: rounding drift is healed from the lead, anything more is an error.
"""

import struct
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from typing import NoReturn

import torch
from torch import Tensor, nn

from abreast._compat.dispatch import unobserved
from abreast._engine import peers
from abreast._engine.guards.witness import sample_of
from abreast._engine.world import dispatcher, world
from abreast._errors import AbreastError, OutOfStep
from abreast._native import fingerprint
from abreast._runtime.place import workers
from abreast._runtime.report import script_line
from abreast._transport import connect
from abreast._values.tensors import is_dense, is_readable, span

Named = Sequence[tuple[str, Tensor]]

_VOTE = struct.Struct("qQQ?")
_MOST_INPUTS = 16
_SECONDS_BETWEEN_CHECKS = 2.0
_MOST_TIME_ON_CHECKS = 0.005
_CAPTURING = (
    "a parallel model can't be captured in a CUDA graph\n"
    "  cause: its workers meet on the host in every call, which a replay would leave out\n"
    "hint: call it without the graph, or run on one worker (`-n 1`)"
)
_HINT = (
    "hint: every worker must compute the same values, by the same path. Look for something that "
    "depends on the rank or the clock, a generator without a seed (`random.SystemRandom()`, "
    "`torch.seed()`), or a leftover `DistributedSampler`; `abreast.once(fn)` gives all workers "
    "one result"
)


class Agreement:
    """The checks of one model."""

    def __init__(self) -> None:
        self.calls = 0
        self.next_check = 0.0
        self.devices: list[torch.device] = []
        """Those of its weights, but for the host."""
        self.is_in_doubt = True
        """Whether the workers may have other weights, as they have not called it together since."""

    def poll(
        self,
        model: nn.Module,
        arguments: Iterable[tuple[str, Tensor]],
        all_come: Callable[[int], bool],
    ) -> bool:
        """Whether all workers make this call on the same values. Any may stay away."""
        inputs = [(name, t) for name, t in islice(arguments, _MOST_INPUTS) if _is_comparable(t)]
        on_host = [(name, tensor) for name, tensor in inputs if tensor.is_cpu]
        with unobserved():
            values = _digest([("", torch.default_generator.get_state()), *on_host])
        shapes = tuple(tensor.shape for _, tensor in inputs)
        if not all_come(hash((values, shapes, model.training, torch.is_grad_enabled()))):
            self.is_in_doubt |= model.training or torch.is_grad_enabled()
            return False
        if any(peers.exchange(b"?" * self.is_in_doubt, "calling a model that was found")):
            with unobserved():
                digest = _digest([*inputs, *_state_of(model)]).to_bytes(8, "little")
            self.is_in_doubt = len(set(peers.exchange(digest, "comparing its weights"))) > 1
        return not self.is_in_doubt

    def check(self, model: nn.Module, arguments: Iterable[tuple[str, Tensor]], tag: str) -> None:
        if workers() == 1:
            return
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise AbreastError(_CAPTURING)
        self.calls += 1
        inputs = [(name, t) for name, t in islice(arguments, _MOST_INPUTS) if _is_comparable(t)]
        if world.state_source is not None:
            source, world.state_source = world.state_source, None
            _take_from(source, _state_of(model))

        # Reading a tensor on a GPU would wait for the device, so that is left to the intervals.
        on_host = [(name, tensor) for name, tensor in inputs if tensor.is_cpu]
        with unobserved():
            shapes = hash(tuple((t.shape, t.itemsize) for _, t in inputs))
            draws = _digest([("", torch.default_generator.get_state())])
            draws ^= hash(tuple(map(_place_in_stream, self.devices))) % (1 << 64)
            is_due = self.calls.bit_count() == 1 or time.monotonic() > self.next_check
            mine = _VOTE.pack(shapes, draws, _digest(on_host), is_due)
        answers = peers.exchange(mine, tag)

        if len({answer[:-1] for answer in answers}) > 1:
            all_shapes, all_draws, _, _ = zip(*map(_VOTE.unpack, answers), strict=True)
            if len(set(all_shapes)) > 1:
                stop("the inputs", ", ".join(f"{name} is {list(t.shape)}" for name, t in inputs))
            _compare(on_host, heals=False)
            if len(set(all_draws)) > 1:
                stop("torch's random generator", f"its state has digest {draws >> 32:08x}")
        world.is_checking = any(answer[-1] for answer in answers)
        if world.is_checking:
            self._check_state(model, [(name, t) for name, t in inputs if not t.is_cpu])
        for device in self.devices:
            connect().prepare(device)

    def _check_state(self, model: nn.Module, on_device: Named) -> None:
        start = time.monotonic()
        tensors = _state_of(model)
        self.devices = [*{tensor.device: None for _, tensor in tensors if not tensor.is_cpu}]
        for group, heals in ((on_device, False), (tensors, True)):
            with unobserved():
                digest = _digest(group, thorough=True).to_bytes(8, "little")
            if len(set(peers.exchange(digest, f"comparing {len(group)} tensors"))) > 1:
                _compare(group, heals=heals)
        end = time.monotonic()
        self.next_check = end + max(_SECONDS_BETWEEN_CHECKS, (end - start) / _MOST_TIME_ON_CHECKS)


def _place_in_stream(device: torch.device) -> tuple[int, ...]:
    """A GPU's generator is on the host, so reading it waits for nothing."""
    own = getattr(torch.get_device_module(device), "default_generators", None)
    return (own[device.index].initial_seed(), own[device.index].get_offset()) if own else ()


def _is_comparable(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and is_dense(tensor)


def _state_of(model: nn.Module) -> Named:
    tensors = chain(model.named_parameters(), model.named_buffers())
    return [(name, tensor) for name, tensor in tensors if _is_comparable(tensor)]


def _digest(tensors: Named, thorough: bool = False) -> int:
    """Hashes small tensors whole; of large ones, a spread and, if `thorough`, their sum."""
    digest = 0
    for _, tensor in tensors:
        pieces = [tensor]
        if tensor.nbytes > fingerprint.READ_WHOLE_BYTES:
            if not is_readable(tensor):
                pieces = [sample_of(tensor.detach(), fingerprint.DIGEST_SAMPLES)]
            if thorough and tensor.itemsize > 1:
                pieces.append(tensor.detach().sum())
        for piece in pieces:
            if not is_readable(piece):
                host = torch.empty(piece.shape, dtype=piece.dtype, device="cpu")
                piece = host.copy_(piece.detach())
            digest = fingerprint.digest(span(piece), piece.itemsize, digest)
    return digest


def _from_worker(root: int, name: str, tensor: Tensor) -> Tensor:
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    peers.broadcast(copy, f"comparing `{name}`", root)
    return copy


def _take_from(root: int, tensors: Named) -> None:
    for name, tensor in tensors:
        tensor.data.copy_(_from_worker(root, name, tensor))


def _compare(tensors: Named, heals: bool) -> None:
    for name, tensor in tensors:
        leads, mine = _from_worker(0, name, tensor), tensor.detach()
        gap = _gap(leads, mine)
        if any(peers.exchange(b"!" if gap else b"", f"judging `{name}`")):
            stop(f"`{name}`", f"off the lead's by up to {gap:.3g}" if gap else "the lead's value")
        if heals:
            tensor.data.copy_(leads)


def _gap(leads: Tensor, mine: Tensor) -> float:
    """The largest difference, or 0 if it is no more than rounding can pile up between checks."""
    differs = (leads != mine) & ~(leads.isnan() & mine.isnan())
    if not differs.any():
        return 0.0
    if not (mine.is_floating_point() or mine.is_complex()):
        return float((leads.double() - mine.double()).abs().max())
    gap = float((leads - mine)[differs].abs().nan_to_num(torch.inf).max())
    scale = float(leads.abs().nan_to_num(0, 0).max())
    return gap if gap > torch.finfo(mine.dtype).eps ** 0.6 * scale else 0.0


def stop(what: str, mine: str = "") -> NoReturn:
    """Raises on every worker, with what each one has and where it is."""
    report = f"{mine and mine + ', '}at {script_line()}"
    reports = peers.exchange(report.encode(), "saying where each worker is")
    dispatcher.restart(dispatcher.cells_made)
    lines = "".join(f"  worker {rank}: {report.decode()}\n" for rank, report in enumerate(reports))
    raise OutOfStep(f"the workers are out of step: they differ in {what}\n{lines}{_HINT}")
