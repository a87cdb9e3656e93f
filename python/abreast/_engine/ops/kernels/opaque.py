"""Functions that can't be taken apart on some operands, as their C++ looks past the dispatcher."""

from collections.abc import Callable
from functools import partial

from abreast._engine.ops.request import Request, Way
from abreast._engine.ops.whole import run_whole
from abreast._engine.tensor.share import Share

_unknown = partial(run_whole, reason="unknown")


def _tensor_split(request: Request) -> Way | None:
    """It reads its indices straight from their memory."""
    return _unknown if any(isinstance(t, Share) for t in request.tensors[1:]) else None


def _embedding_bag(request: Request) -> Way | None:
    """It asks whether its table has a history, which a share keeps elsewhere."""
    return _unknown if isinstance(request.tensors[0], Share) else None


KERNELS: dict[str, Callable[[Request], Way | None]] = {
    "tensor_split": _tensor_split,
    "embedding_bag": _embedding_bag,
}
