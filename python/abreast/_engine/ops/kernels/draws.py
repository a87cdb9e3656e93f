"""Random draws on shares.

A draw's values depend on the shape and strides that it is made at. So it is made at the whole
tensor's, from generators that are equal on all workers, and then cut: the values and the
generator's next state are the plain script's.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from abreast._engine.ops.operation import Operation
from abreast._engine.ops.recipes import Recipe, planned
from abreast._engine.ops.request import Request, Way
from abreast._engine.tensor.layout import Layout, contiguous_strides, order_of, strides_in_order
from abreast._engine.tensor.share import is_cut
from abreast._engine.world import world
from abreast._runtime.report import note
from abreast._values.arguments import Args, Kwargs, tensors_among

_WORTH_TIMING = 1 << 14
_WORTH_TELLING = 0.05
_SECONDS_BEFORE_TELLING = 3.0
_FLASH, _EFFICIENT = SDPBackend.FLASH_ATTENTION.value, SDPBackend.EFFICIENT_ATTENTION.value
_CUDNN = SDPBackend.CUDNN_ATTENTION.value
_BACKENDS = {"flash": _FLASH, "efficient": _EFFICIENT}
# Flash attention takes so many of the generator's offsets for each head; the others, one a score.
_OFFSETS_A_HEAD = 32
# A GPU's generator moves in steps of this many.
_OFFSETS_A_STEP = 4
# Older versions of the efficient kernel count them in 32 bits.
_MOST_OFFSETS = 1 << 32


@dataclass
class _Cost:
    """The time spent drawing other workers' rows, against the time since the first draw."""

    began: float = 0.0
    wasted: float = 0.0

    def add(self, start: float, others: float) -> None:
        now = time.perf_counter()
        self.began = self.began or start
        self.wasted += (now - start) * others
        elapsed = now - self.began
        if elapsed > _SECONDS_BEFORE_TELLING and self.wasted > _WORTH_TELLING * elapsed:
            note(
                f"exact random draws take {self.wasted / elapsed:.0%} of the time, as each worker "
                "draws for the whole batch; `--draws independent` saves that, but the draws are "
                "then the plain script's in distribution only",
                key=_Cost,
            )


_cost = _Cost()


class WholeDraw:
    """Draws for all of a tensor with this geometry, and keeps this worker's rows."""

    def __init__(self, size: Sequence[int], stride: Sequence[int], cut: Layout) -> None:
        self.size, self.stride, self.cut = size, stride, cut
        self.order = order_of(size, stride)
        self.others = 1 - cut.local_size / cut.whole_size
        self.copy_stride = strides_in_order(size, self.order)
        self.is_timed = math.prod(size) >= _WORTH_TIMING
        self.take: Any = cut.rows_of
        if cut.blocks == 1:
            self.take = methodcaller("narrow", cut.dim, cut.first_row, cut.local_size)

    def rows(self, like: Tensor, stride: Sequence[int], draw: Callable[[Tensor], Tensor]) -> Tensor:
        start = self.is_timed and time.perf_counter()
        drawn = draw(like.new_empty_strided(self.size, stride))
        if start:
            _cost.add(start, self.others)
        return self.take(drawn)

    def dropout(self, rows: Tensor, p: float, *_: Any, **__: Any) -> Tensor:
        """As `torch.dropout`, which has a fused kernel for accelerators alone."""
        if world.independent_draws:
            with own_stream(generator_of(rows.device)):
                return torch.dropout(rows, p, True)
        if rows.is_cpu:
            return rows * self._noise(rows, p)
        return self.native_dropout(rows, p)[0]

    def dropout_(self, rows: Tensor, p: float, *_: Any, **__: Any) -> Tensor:
        if world.independent_draws:
            with own_stream(generator_of(rows.device)):
                return torch.dropout_(rows, p, True)
        return rows.mul_(self._noise(rows, p))

    def _noise(self, rows: Tensor, p: float) -> Tensor:
        return self.rows(rows, self.copy_stride, methodcaller("bernoulli_", 1 - p)) / (1 - p)

    def native_dropout(self, rows: Tensor, p: float, *_: Any) -> tuple[Tensor, Tensor]:
        kept = self.rows(rows, self.stride, lambda blank: torch.native_dropout(blank, p, True)[1])
        kept = kept.clone()  # Autograd would hold all of it.
        return (rows * kept).mul_(1 / (1 - p) if p < 1 else 0), kept


def generator_of(device: torch.device, given: torch.Generator | None = None) -> torch.Generator:
    if given is not None:
        return given
    own = getattr(torch.get_device_module(device), "default_generators", None)
    return own[device.index] if own else torch.default_generator


def generator_of_call(args: Args, kwargs: Kwargs) -> torch.Generator:
    return generator_of(tensors_among(args, kwargs)[0].device, kwargs.get("generator"))


def _dropout(request: Request) -> Way | None:
    given = dict(zip(("input", "p", "train"), request.args, strict=False), **request.kwargs)
    x, layout = request.tensors[0], request.layouts[0]
    if layout is None or len(request.args) < 2 or not (given["train"] and 0 < given["p"] < 1):
        return None
    if request.name == "dropout_" and not is_cut(x):
        return None
    draw = WholeDraw(x.shape, x.stride(), layout)
    recipe = Recipe([layout], [layout], getattr(draw, request.name), generator=generator_of_call)
    recipe.orders, recipe.written = [draw.order], [0] if request.name == "dropout_" else []
    return planned(request, recipe)


def make_exact(op: Operation, request: Request, recipe: Recipe) -> None:
    """Has the recipe of an ATen operation that draws give the plain script's numbers."""
    x, layout = request.tensors[0], recipe.cuts[0]
    assert layout
    recipe.generator = generator_of_call
    if op.name.startswith("_scaled_dot_product"):
        size = *x.shape[:-1], request.tensors[1].size(-2)
        scores = WholeDraw(size, contiguous_strides(size), layout)
        backend = next((code for word, code in _BACKENDS.items() if word in op.name), _CUDNN)
        recipe.call = partial(_attend, op, scores, backend)
        return
    draw = WholeDraw(x.shape, x.stride(), layout)
    recipe.orders = [draw.order]
    if world.independent_draws:
        recipe.call = partial(_on_own_stream, op)
    elif op.name == "native_dropout":
        recipe.call = draw.native_dropout
    else:
        recipe.call = partial(_draw, op, draw)


def _draw(op: Operation, draw: WholeDraw, rows: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    drawn = draw.rows(rows, draw.stride, lambda blank: op.func(blank, *args, **kwargs))
    return rows.copy_(drawn) if op.written else drawn.clone()


def _on_own_stream(op: Operation, /, *args: Any, **kwargs: Any) -> Any:
    with own_stream(generator_of_call(args, kwargs)):
        return op.func(*args, **kwargs)


def _attend(op: Operation, scores: WholeDraw, backend: int, /, *args: Any, **kwargs: Any) -> Any:
    with fused_attention(args[0].device, scores, backend):
        return op.func(*args, **kwargs)


def _offsets_a_row(scores: WholeDraw, backend: int) -> int:
    a_head = _OFFSETS_A_HEAD if backend == _FLASH else math.prod(scores.size[-2:])
    return math.prod(scores.size[1:-2]) * a_head


def rows_ahead(scores: WholeDraw, backend: int) -> int:
    """How many rows before this worker's first there is one at which a generator can start."""
    period = _OFFSETS_A_STEP // math.gcd(_offsets_a_row(scores, backend), _OFFSETS_A_STEP)
    return scores.cut.first_row % period if backend in (_FLASH, _EFFICIENT) else 0


@contextmanager
def fused_attention(
    device: torch.device, scores: WholeDraw, backend: int, is_padded: bool = False
) -> Iterator[None]:
    """Around a kernel that draws by itself. The generator is left where one device's would be.

    Two of the kernels count their draws from the generator's offset, row after row. Started at
    this worker's first row, or padded by `rows_ahead`, they give the plain script's masks.
    """
    generator, cut = generator_of(device), scores.cut
    if generator.device.type == "cpu":
        note_fused_dropout("attention")
        with own_stream(generator):
            yield
        return
    a_row, start = _offsets_a_row(scores, backend), generator.get_offset()
    lines_up = is_padded or all(count * a_row % _OFFSETS_A_STEP == 0 for count in cut.counts[:-1])
    taken = scores.size[0] * a_row
    try:
        is_counted = backend == _FLASH or (backend == _EFFICIENT and taken <= _MOST_OFFSETS)
        if is_counted and lines_up and cut[:2] == (0, 1):
            generator.set_offset(start + (cut.first_row - rows_ahead(scores, backend)) * a_row)
            yield
        else:
            note_fused_dropout("attention")
            with own_stream(generator):
                yield
    finally:
        generator.set_offset(start + taken + -taken % _OFFSETS_A_STEP)


def note_fused_dropout(kernel: str) -> None:
    note(f"dropout inside fused {kernel} kernels is the plain script's in distribution only")


@contextmanager
def own_stream(generator: torch.Generator) -> Iterator[None]:
    """Gives this worker draws of its own, and leaves all workers' generators equal afterwards.

    The seed comes from the generator's state, so a checkpoint's replay draws the same again.
    """
    if generator.device.type == "cpu":
        seed = int(torch.randint(1 << 62, (), generator=generator, device="cpu"))
    else:
        seed = hash((generator.initial_seed(), generator.get_offset()))
        generator.set_offset(generator.get_offset() + _OFFSETS_A_STEP)
    shared = generator.get_state()
    generator.manual_seed(hash((seed, world.rank, world.chunk)) % (1 << 63))
    try:
        yield
    finally:
        generator.set_state(shared)


KERNELS: dict[str, Callable[[Request], Way | None]] = {"dropout": _dropout, "dropout_": _dropout}
