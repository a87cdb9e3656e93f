"""Describes a call as a whole: for `--explain`, and when nothing in it was split."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from torch import Tensor

from abreast._engine.explain.joins import size_in_words
from abreast._engine.tensor.share import Share, stays_lazy
from abreast._runtime.report import note, script_line

Named = Iterable[tuple[str, Tensor]]

_MOST_LINES = 12


def tell(
    module: str, cuts: Sequence[Any], inputs: Named, outputs: Named, pinned: Collection[str]
) -> None:
    """Prints how a call was treated, unless it has been treated so before at this line."""
    lines = []
    for name, tensor in inputs:
        own = next((cut for cut in cuts if cut.tensor_id == id(tensor)), None)
        if own:
            cuts = [cut for cut in cuts if cut.tensor_id != own.tensor_id]
            fate = f"split along {own.layout}, at {own.entry.name}"
        elif isinstance(tensor, Share) and tensor._plain is None:
            fate = f"arrives split along {tensor._spec.layout}"
        elif name.split("[")[0] in pinned:
            fate = "whole, as `whole=` asks"
        else:
            fate = "whole; an operation that meets it with a share takes the rows that it needs"
        lines.append(("argument", f"{name} {list(tensor.shape)}", fate))
    lines = _shortened(lines)
    lines += _shortened(
        [
            ("inside", f"{cut.entry.name} input {list(cut.shape)}", f"split along {cut.layout}")
            for cut in cuts
        ]
    )
    lines += _shortened([("result", f"{name} {list(t.shape)}", _leaving(t)) for name, t in outputs])

    where = f"{module} at {script_line()}"
    table = "".join(f"\n  {kind:8} {what}: {fate}" for kind, what, fate in lines)
    # Sizes change from batch to batch without anything new being decided.
    decisions = tuple((kind, fate.split(" as ")[0]) for kind, _, fate in lines)
    note(where + table, key=(where, frozenset(decisions)))


def _leaving(tensor: Tensor) -> str:
    if not isinstance(tensor, Share) or tensor._spec.layout is None:
        return "whole: reduced over all workers' rows, or computed by each"
    if stays_lazy(tensor):
        size = size_in_words(tensor._spec.nbytes)
        return f"stays split along {tensor._spec.layout}; its {size} are joined only if needed"
    return f"joined along {tensor._spec.layout}"


def _shortened(lines: list[tuple[str, str, str]]) -> list[tuple[str, str, str]]:
    if len(lines) <= _MOST_LINES:
        return lines
    return [*lines[:_MOST_LINES], (lines[0][0], f"{len(lines) - _MOST_LINES} more", "not shown")]


def tell_unsplit(module: str, inputs: Named) -> None:
    """Says that a call with a batch ran whole. One of a single row has nothing to divide."""
    if any(tensor.ndim > 0 and not tensor.is_nested and len(tensor) > 1 for _, tensor in inputs):
        note(
            f"{module} runs whole at {script_line()}, because no layer with weights was given a "
            "batch of dense rows; `parallel(model, split={...})` names an argument to cut"
        )
