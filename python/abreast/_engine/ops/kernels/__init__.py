"""The functions that are not judged: they span the batch, or torch chooses their kernel by it.

A kernel plans one of torch's native functions, by its name, or gives None to leave it to be judged.
"""

from collections.abc import Callable

from abreast._engine.ops.kernels import (
    attention,
    batch_norm,
    conversions,
    ctc,
    draws,
    losses,
    opaque,
    pooling,
    recurrent,
)
from abreast._engine.ops.request import Request, Way

KERNELS: dict[str, Callable[[Request], Way | None]] = {
    **attention.KERNELS,
    **batch_norm.KERNELS,
    **conversions.KERNELS,
    **ctc.KERNELS,
    **draws.KERNELS,
    **losses.KERNELS,
    **opaque.KERNELS,
    **pooling.KERNELS,
    **recurrent.KERNELS,
}

BODIES = {
    *("batch_norm", "instance_norm", "dropout", "max_pool2d"),
    *("cross_entropy", "nll_loss", "ctc_loss"),
}
"""The functions of `torch.nn.functional` that only check their arguments and call one of those."""
