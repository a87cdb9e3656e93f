"""Operations whose work on a share is more than the same call on fewer rows.

Each kernel takes a `Part` and the operation's own arguments, already cut.
"""

from collections.abc import Callable
from typing import Any

from abreast._split.kernels import batch_norm, ctc, draws, losses, pooling
from abreast._split.kernels.part import Part

__all__ = ["KERNELS", "ROW_WISE", "Part"]

KERNELS: dict[str, Callable[..., Any]] = (
    batch_norm.KERNELS | ctc.KERNELS | draws.KERNELS | losses.KERNELS | pooling.KERNELS
)
ROW_WISE = pooling.KERNELS.keys()
"""The kernels that are only faster: torch's own would give the same on a worker's rows."""
