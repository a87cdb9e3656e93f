"""Sends each GPU only its rows of a large batch. It gets the others from its neighbours.

That is a collective, and a script may call `.to(device)` on one worker alone. So it is done as the
batch is loaded, for those tensors whose like the script moved last time before any other use. Its
`.to(device)` then finds the copy ready.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from abreast._compat.tensors import name_of, no_overrides, parse_to, version
from abreast._loader.company import leads
from abreast._native import tracker
from abreast._transport import Transport
from abreast._transport.gpu import WithGpus
from abreast._values.nested import leaves
from abreast._values.tensors import is_dense, is_readable

LARGE_BYTES = 4 << 20
_MOST_MISSES = 2
_QUESTIONS = {"shape", "size", "dim", "ndim", "__len__", "numel", "dtype", "device", "is_cuda"}


def pays(link: Transport) -> bool:
    """Whether the GPUs reach one another faster than the host reaches them."""
    return isinstance(link, WithGpus) and link.route == "NCCL" and not any(leads(link))


@dataclass
class _Watch:
    tensor: Tensor
    version: int
    ready: Tensor | None
    stream: object
    moved_to: torch.device | None = None

    def end(self) -> Tensor | None:
        if _Watched.watches.pop(id(self.tensor), None):
            self.tensor.__class__ = Tensor
        ready, self.ready = self.ready, None
        return ready

    def move(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        ready, device = self.end(), _target(name_of(func), args, kwargs)
        if device and version(self.tensor) == self.version:
            if ready is None:
                ready = func(self.tensor, *args, **kwargs)
                self.moved_to = ready.device
                return ready
            is_there = device.type == ready.device.type and device.index in (
                None,
                ready.device.index,
            )
            if is_there and _stream(ready.device) == self.stream:
                self.moved_to = ready.device
                return func(ready, *args, **kwargs)
        return func(self.tensor, *args, **kwargs)


class _Watched(Tensor):
    """The class of a host tensor from its loading to its first use."""

    watches: ClassVar[dict[int, _Watch]] = {}

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in _QUESTIONS:
            with no_overrides():
                return func(*args, **kwargs)
        if name in ("to", "cuda") and (watch := cls.watches.get(id(args[0]))):
            return watch.move(func, args[1:], kwargs)
        used = [cls.watches[key] for key in map(id, leaves((args, kwargs))) if key in cls.watches]
        for watch in used or [*cls.watches.values()]:
            watch.end()
        return func(*args, **kwargs)


def _target(name: str, args: Any, kwargs: dict[str, Any]) -> torch.device | None:
    """The accelerator that `to` or `cuda` is asked for."""
    if name == "cuda":
        given = args[0] if args else kwargs.get("device")
        return torch.device("cuda" if given is None else given)
    device = parse_to(*args, **{key: value for key, value in kwargs.items() if key != "copy"})[0]
    return None if device is None or device.type in ("cpu", "meta") else device


def _stream(device: torch.device) -> object:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


class Uploads:
    """Those of one loader. A tensor is known by its place in the batch."""

    def __init__(self) -> None:
        self.watches: dict[int, _Watch] = {}
        self.misses: Counter[int] = Counter()
        self.is_sending = False

    def begin(self, batch: Any, link: Transport) -> None:
        """A collective."""
        moved = self._end()
        large = {n: t for n, t in _large_in(batch).items() if self.misses[n] < _MOST_MISSES}
        due = {n: (t.shape, t.dtype, moved[n].type) for n, t in large.items() if n in moved}
        votes = link.exchange(repr(due).encode(), "sending a batch to the GPUs")
        self.is_sending = bool(due) and len(set(votes)) == 1
        for place, tensor in large.items():
            ready = (
                _upload(tensor, moved[place], link) if self.is_sending and place in due else None
            )
            stream = None if ready is None else _stream(ready.device)
            watch = self.watches[place] = _Watch(tensor, version(tensor), ready, stream)
            _Watched.watches[id(tensor)], tensor.__class__ = watch, _Watched

    def _end(self) -> dict[int, torch.device]:
        moved = {place: watch.moved_to for place, watch in self.watches.items() if watch.moved_to}
        for place, watch in self.watches.items():
            watch.end()
            self.misses[place] = 0 if place in moved else self.misses[place] + 1
        self.watches = {}
        return moved

    __del__ = _end


def _large_in(batch: Any) -> dict[int, Tensor]:
    """None at all if something else in the batch may be another way to their memory."""
    found = [*leaves(batch)]
    tensors = {n: t for n, t in enumerate(found) if type(t) is Tensor and is_dense(t)}
    others = [leaf for n, leaf in enumerate(found) if n not in tensors]
    memories = {tensor.untyped_storage().data_ptr() for tensor in tensors.values()}
    if len(memories) < len(tensors) or not all(isinstance(o, int | float | str) for o in others):
        return {}
    large = {n: t for n, t in tensors.items() if t.nbytes >= LARGE_BYTES}
    return {n: t for n, t in large.items() if is_readable(t) and not t.is_inference()}


def _upload(tensor: Tensor, device: torch.device, link: Transport) -> Tensor:
    values, tag = tensor.view(-1), "joining a batch on the GPUs"
    counts = tracker.divide(len(values), [1] * link.workers)
    own = values.narrow(0, sum(counts[: link.rank]), counts[link.rank])
    own = own.pin_memory() if device.type == "cuda" else own
    whole = torch.empty_like(tensor, device=device)
    link.gather(own.to(device, non_blocking=True), whole.view(-1), 1, counts, tag)
    return whole
