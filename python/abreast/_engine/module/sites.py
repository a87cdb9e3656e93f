"""Where the batch is cut: at each layer with weights whose input is still whole.

Cutting there, and not at the model's arguments, needs no guess about which of them is the batch.
Labels, masks and lists stay whole and cost nothing to read; an operation that combines one with a
share takes the rows that it needs. And after a join, the next such layer cuts again.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from abreast._compat.autograd import is_saving_through_hooks
from abreast._compat.modules import Convolution
from abreast._engine.module.marks import Mark
from abreast._engine.tensor.layout import Layout
from abreast._engine.tensor.share import Origin, Share, can_cut
from abreast._engine.world import Call, kept_apart_by, world
from abreast._native import tracker
from abreast._values.arguments import Args, Kwargs


class Cut(NamedTuple):
    """One cut made in the running call."""

    entry: "Entry"
    tensor_id: int
    shape: Sequence[int]
    layout: Layout
    origin: Origin


class Entry:
    """The input of one layer."""

    count = 1
    """How many of its first arguments are inputs."""

    def __init__(
        self, name: str, dims: Callable[[int], Sequence[int]], *, is_light: bool = False
    ) -> None:
        self.name = name
        self.dims = dims
        """The dimensions that may be the batch's in an input of some rank, likeliest first."""
        self.is_light = is_light
        self.sites: dict[int, tracker.Site] = {}

    def marks(self, args: Args, kwargs: Kwargs, max_rows: int | None) -> dict[int, Mark]:
        """For those of the layer's inputs that are to be cut."""
        inputs = {id(tensor): tensor for tensor in self.inputs(args, kwargs)}
        return {key: mark for key, t in inputs.items() if (mark := self.mark(t, max_rows))}

    def inputs(self, args: Args, kwargs: Kwargs) -> list[Tensor]:
        """The first tensor, wherever it stands among the arguments."""
        return [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)][:1]

    def mark(self, tensor: Tensor, max_rows: int | None) -> Mark | None:
        if isinstance(tensor, Share):
            if origin := tensor._cell.origin:
                origin.was_used |= origin.site is not self
            if tensor._plain is None or (tensor._spec.layout and tensor._spec.layout.is_current):
                return None
        elif isinstance(tensor, nn.Parameter) or (world.marks and id(tensor) in world.marks.marked):
            return None
        if kept_apart_by() or not can_cut(tensor) or (dim := self._choose(tensor.shape)) is None:
            return None
        layout = Layout.even(tensor.shape, dim, max_rows)
        return self.mark_as(tensor, layout) if len(layout.counts) > 1 else None

    def mark_as(self, tensor: Tensor, layout: Layout) -> Mark:
        origin = Origin(self)
        if world.call:
            world.call.cuts.append(Cut(self, id(tensor), tensor.shape, layout, origin))
        return Mark(tensor, tensor.shape, layout, origin)

    def _choose(self, shape: Sequence[int]) -> int | None:
        key = self, *[size > 1 for size in shape]
        if key not in world.choices:
            if (site := self.sites.get(len(shape))) is None:
                site = self.sites[len(shape)] = tracker.Site(self.dims(len(shape)), self.is_light)
            world.choices[key] = site.choose(shape)
        return world.choices[key]


class AttentionEntry(Entry):
    """Query, key and value, whose batch axis the module states."""

    count = 3

    def inputs(self, args: Args, kwargs: Kwargs) -> list[Tensor]:
        given = [*args[:3], *(kwargs.get(name) for name in ("query", "key", "value"))]
        return [value for value in given if isinstance(value, Tensor)]


class _RecurrentEntry(Entry):
    def marks(self, args: Args, kwargs: Kwargs, max_rows: int | None) -> dict[int, Mark]:
        given = args[0] if args else kwargs.get("input")
        if not isinstance(given, PackedSequence):
            return super().marks(args, kwargs, max_rows)
        # The mark only brings the call to its kernel, which deals out whole sequences.
        data, layout = given.data, Layout.even(given.data.shape, 0)
        return {id(data): Mark(data, data.shape, layout, Origin(self))}


def entry_of(name: str, module: Any) -> Entry | None:
    """The entry of a module that does enough work with weights of its own to be worth a cut."""
    if isinstance(module, Convolution):
        batched = len(module.kernel_size) + 2
        return Entry(name, lambda ndim: [0] if ndim == batched else [])
    if isinstance(module, nn.Embedding):
        return Entry(name, range, is_light=True)
    if isinstance(module, nn.RNNBase):
        batch = 0 if module.batch_first else 1
        return _RecurrentEntry(name, lambda ndim: [batch] if ndim == 3 else [])
    if isinstance(module, nn.MultiheadAttention):
        batch = 0 if module.batch_first else 1
        return AttentionEntry(name, lambda ndim: [batch] if ndim == 3 else [])
    if isinstance(module, nn.TransformerEncoderLayer) and module.self_attn.batch_first:
        # Its inference kernel calls none of its children.
        return Entry(name, lambda ndim: [0] if ndim == 3 else [])
    if isinstance(module, nn.Linear | nn.Bilinear | nn.RNNCellBase) or _has_matrices(module):
        return Entry(name, lambda ndim: range(ndim - 1))
    return None


def _has_matrices(module: nn.Module) -> bool:
    """Whether a module of the user's own holds weights that it presumably multiplies by."""
    if type(module).__module__.startswith("torch.nn.modules."):
        return False
    lists = [c for c in module.children() if isinstance(c, nn.ParameterList | nn.ParameterDict)]
    weights = (p for owner in (module, *lists) for p in owner.parameters(recurse=False))
    return any(nn.parameter.is_lazy(weight) or weight.ndim >= 2 for weight in weights)


def learn(call: Call) -> set[Entry]:
    """Ends the call's cuts. Returns the entries that will cut differently next time."""
    changed = {
        entry
        for entry, _, shape, layout, origin in call.cuts
        if origin.bytes_undone
        and (site := entry.sites.get(len(shape)))
        and site.learn(shape, layout.dim, origin.bytes_undone, origin.was_used)
    }
    if changed and not is_saving_through_hooks():  # A checkpoint may span further calls.
        world.choices = {}
    return changed
