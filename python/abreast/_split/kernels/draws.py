"""Random draws on shares.

A draw's values depend on the shape and strides that it is made at. So it is made at the whole
tensor's, from generators that are equal on all workers, and then cut: the values and the
generator's next state are the plain script's.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from abreast._errors import AbreastError
from abreast._report import note
from abreast._split import chunks
from abreast._split.kernels.part import Part
from abreast._split.state import state

_WORTH_TELLING = 0.05
_SECONDS_BEFORE_TELLING = 3.0


@dataclass
class _Cost:
    """The time spent drawing other workers' rows, against the time since the first draw."""

    began: float = 0.0
    wasted: float = 0.0

    def add(self, part: Part, start: float) -> None:
        now = time.perf_counter()
        self.began = self.began or start
        self.wasted += (now - start) * (1 - part.cut.local_size / part.cut.whole_size)
        elapsed = now - self.began
        if elapsed > _SECONDS_BEFORE_TELLING and self.wasted > _WORTH_TELLING * elapsed:
            note(
                f"exact random draws take {self.wasted / elapsed:.0%} of the time, as each worker "
                "draws for the whole batch; `--draws independent` saves that, but the draws are "
                "then the plain script's in distribution only",
                key=_Cost,
            )


_cost = _Cost()


def _at_whole_shape(part: Part, rows: Tensor, draw: Callable[[Tensor], Tensor]) -> Tensor:
    start = time.perf_counter()
    drawn = draw(rows.new_empty_strided(part.size, part.strides[0]))
    _cost.add(part, start)
    # A worker without rows was given a blank one, and is expected to return one.
    return part.cut.rows_of(drawn) if part.cut.local_size else drawn.narrow(part.cut.dim, 0, 1)


def _generator(device: torch.device, given: torch.Generator | None = None) -> torch.Generator:
    """The generator that the running operation is about to draw from."""
    is_cuda = device.type == "cuda"
    default = torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator
    chunks.note_generator(given or default)
    return given or default


def _draw(part: Part, rows: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    func, generator = part.op.func, _generator(rows.device, kwargs.get("generator"))
    if state.independent_draws:
        with _own_stream(generator):
            return func(rows, *args, **kwargs)
    drawn = _at_whole_shape(part, rows, lambda whole: func(whole, *args, **kwargs))
    return rows.copy_(drawn) if part.op.written else drawn.clone()


def _dropout(part: Part, rows: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    func, generator = part.op.func, _generator(rows.device)
    if train is False:
        return func(rows, p, train)
    if state.independent_draws:
        with _own_stream(generator):
            return func(rows, p, train)
    kept = _at_whole_shape(part, rows, lambda whole: func(whole, p, train)[1]).clone()
    return torch.ops.aten.native_dropout_backward(rows, kept, 1 / (1 - p) if p < 1 else 0), kept


def _fused_attention(part: Part, query: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not part.op.named((query, *args), kwargs).get("dropout_p"):
        return part.op.func(query, *args, **kwargs)
    note_fused_dropout("attention")
    if part.cut.chunks > 1:
        # Its backward is handed the first chunk's seed as a whole value, and would use it for all.
        raise AbreastError(
            "`max_rows` cannot run a fused attention kernel that has dropout\n"
            "hint: set the attention dropout to 0, or call the model within "
            "`torch.nn.attention.sdpa_kernel(SDPBackend.MATH)`"
        )
    # The kernel numbers its draws by the row within the share, so equal seeds would repeat masks.
    with _own_stream(_generator(query.device)):
        return part.op.func(query, *args, **kwargs)


def note_fused_dropout(kernel: str) -> None:
    note(f"dropout inside fused {kernel} kernels is the plain script's in distribution only")


@contextmanager
def _own_stream(generator: torch.Generator) -> Iterator[None]:
    """Gives this worker draws of its own, and leaves all workers' generators equal afterwards.

    The seed comes from the generator's state, so a checkpoint's replay draws the same again.
    """
    if generator.device.type == "cpu":
        seed = int(torch.randint(1 << 62, (), generator=generator, device="cpu"))
    else:
        seed = hash((generator.initial_seed(), generator.get_offset()))
        generator.set_offset(generator.get_offset() + 4)
    shared = generator.get_state()
    generator.manual_seed(hash((seed, state.rank, state.chunk)) % (1 << 63))
    try:
        yield
    finally:
        generator.set_state(shared)


_IN_PLACE = "bernoulli_ uniform_ normal_ exponential_ random_ cauchy_ log_normal_ geometric_"
KERNELS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys([*_IN_PLACE.split(), "rand_like", "randn_like", "randint_like"], _draw),
    "native_dropout": _dropout,
    "_scaled_dot_product_flash_attention": _fused_attention,
    "_scaled_dot_product_efficient_attention": _fused_attention,
    "_scaled_dot_product_cudnn_attention": _fused_attention,
}
