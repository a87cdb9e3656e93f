"""The CTC loss, whose targets and lengths are lists or a run of labels, and so not cut as rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast._split import witness
from abreast._split.kernels.part import Part
from abreast._split.state import state

aten = torch.ops.aten
Lengths = list[int] | Tensor


class _Labels(NamedTuple):
    targets: Tensor
    input_lengths: list[int]
    target_lengths: list[int]

    @classmethod
    def of(cls, targets: Tensor, *lengths: Lengths) -> "_Labels":
        return cls(targets, *(n.tolist() if isinstance(n, Tensor) else n for n in lengths))

    @property
    def states(self) -> int:
        """The width of the table of alignments: each label, and a blank around each."""
        return 2 * max(self.target_lengths) + 1

    def here(self, part: Part) -> "_Labels":
        """Those of this worker's sequences. With none it has a blank one, and takes the first's."""
        batch = part.cut.whole_size
        padded = self.targets.ndim == 2
        each = self.targets if padded else self.targets.split(self.target_lengths)
        if {len(each), len(self.input_lengths), len(self.target_lengths)} != {batch}:
            raise ValueError("not one for each sequence")  # Torch then raises its own error.
        rows = part.cut._replace(dim=0).rows_of(torch.arange(batch, device="cpu")).tolist() or [0]
        return _Labels(
            self.targets[rows] if padded else torch.cat([each[row] for row in rows]),
            [self.input_lengths[row] for row in rows],
            [self.target_lengths[row] for row in rows],
        )


def _forward(
    part: Part, scores: Tensor, targets: Tensor, inputs: Lengths, labels: Lengths, *options: Any
) -> tuple[Tensor, Tensor]:
    if not state.in_call:
        witness.see(targets)
    whole = _Labels.of(targets, inputs, labels)
    losses, table = aten._ctc_loss.default(scores, *whole.here(part), *options)
    # All workers' tables must be as wide as the longest target needs.
    return losses, torch.constant_pad_nd(table, (0, whole.states - table.size(2)))


def _backward(
    part: Part,
    grad: Tensor,
    scores: Tensor,
    targets: Tensor,
    inputs: Lengths,
    labels: Lengths,
    losses: Tensor,
    table: Tensor,
    *options: Any,
) -> Tensor:
    own = _Labels.of(targets, inputs, labels).here(part)
    table = table[..., : own.states].contiguous()
    return aten._ctc_loss_backward.default(grad, scores, *own, losses, table, *options)


KERNELS: dict[str, Callable[..., Any]] = {"_ctc_loss": _forward, "_ctc_loss_backward": _backward}
