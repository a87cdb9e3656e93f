"""Where the batch is cut: at each layer with weights whose input is still whole.

Cutting there, and not at the model's arguments, needs no guess about which of them is the batch.
Labels, masks and lists stay whole and cost nothing to read; an operation that combines one with a
share takes the rows that it needs. And after a join, the next such layer cuts again.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from abreast._native import tracker
from abreast._split.autograd import can_cut, cut, recut
from abreast._split.layout import Layout
from abreast._split.operation import Args, Kwargs
from abreast._split.share import Origin, Share
from abreast._split.state import state
from abreast._split.trees import replace_tensors


class Cut(NamedTuple):
    """One cut made in the running call."""

    entry: "Entry"
    tensor_id: int
    shape: Sequence[int]
    layout: Layout
    origin: Origin


cuts: list[Cut] = []


class Entry:
    """The input of one layer."""

    def __init__(
        self, name: str, dims: Callable[[int], Sequence[int]], *, is_light: bool = False
    ) -> None:
        self.name = name
        self.dims = dims
        """The dimensions that may be the batch's in an input of some rank, likeliest first."""
        self.is_light = is_light
        self.sites: dict[int, tracker.Site] = {}

    def __call__(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """The arguments with the first tensor cut, wherever it stands among them."""
        first = args[0] if args else None
        if not isinstance(first, Tensor):
            first = next((v for v in (*args, *kwargs.values()) if isinstance(v, Tensor)), None)
        if first is None or (share := self.cut(first)) is first:
            return args, kwargs
        return _swap(args, kwargs, {id(first): share})

    def cut(self, tensor: Tensor) -> Tensor:
        if type(tensor) is Share:
            if origin := tensor.cell.origin:
                origin.was_used |= origin.site is not self
            if (tensor.spec.layout and tensor.spec.layout.is_current) or tensor.cell.is_pinned:
                return tensor
        elif type(tensor) is not Tensor:
            return tensor
        site = self.sites.get(tensor.ndim)
        if site is None:
            site = self.sites[tensor.ndim] = tracker.Site(self.dims(tensor.ndim), self.is_light)
        if not can_cut(tensor) or (dim := site.choose(tensor.shape)) is None:
            return tensor
        layout = Layout.even(tensor.shape, dim)
        if len(layout.counts) == 1:
            return tensor
        return cut(tensor, layout, record(self, tensor, layout))


def record(entry: Entry, whole: Tensor, layout: Layout) -> Origin:
    origin = Origin(entry)
    if state.in_call:
        cuts.append(Cut(entry, id(whole), whole.shape, layout, origin))
    return origin


class AttentionEntry(Entry):
    """Query, key and value, whose batch axis the module states."""

    def __call__(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        given = [*args[:3], *(kwargs.get(name) for name in ("query", "key", "value"))]
        inputs = {id(tensor): tensor for tensor in given if isinstance(tensor, Tensor)}
        return _swap(args, kwargs, {key: self._on_batch(t) for key, t in inputs.items()})

    def _on_batch(self, tensor: Tensor) -> Tensor:
        share = self.cut(tensor)
        if type(share) is Share and (layout := share.spec.layout):
            for dim in self.dims(share.ndim):
                if layout.dim != dim and share.size(dim) > 1:
                    return recut(self.name, share, Layout.even(share.shape, dim))
        return share


class _CellEntry(Entry):
    """A recurrent cell adds its input's product to its state's in place, so both must be cut."""

    def __init__(self, name: str, cell: nn.RNNCellBase) -> None:
        super().__init__(name, lambda ndim: range(ndim - 1))
        self.width = cell.hidden_size
        self.has_two_states = isinstance(cell, nn.LSTMCell)

    def __call__(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        if kwargs or not args or not isinstance(args[0], Tensor):
            return args, kwargs
        x, hidden = self.cut(args[0]), args[1] if len(args) > 1 else None
        if hidden is None and x.ndim == 2:
            zeros = x.new_zeros(len(x), self.width)
            hidden = (zeros, zeros) if self.has_two_states else zeros
        return (x, replace_tensors(hidden, self.cut, in_place=False), *args[2:]), kwargs


def _swap(args: Args, kwargs: Kwargs, new: dict[int, Tensor]) -> tuple[Args, Kwargs]:
    return [new.get(id(v), v) for v in args], {k: new.get(id(v), v) for k, v in kwargs.items()}


def entry_of(name: str, module: Any) -> Entry | None:
    """The entry of a module that does enough work with weights of its own to be worth a cut."""
    if isinstance(module, _ConvNd):
        batched = len(module.kernel_size) + 2
        return Entry(name, lambda ndim: [0] if ndim == batched else [])
    if isinstance(module, nn.Embedding):
        return Entry(name, range, is_light=True)
    if isinstance(module, nn.RNNBase):
        batch = 0 if module.batch_first else 1
        return Entry(name, lambda ndim: [batch] if ndim == 3 else [])
    if isinstance(module, nn.MultiheadAttention):
        batch = 0 if module.batch_first else 1
        return AttentionEntry(name, lambda ndim: [batch] if ndim == 3 else [])
    if isinstance(module, nn.TransformerEncoderLayer) and module.self_attn.batch_first:
        # Its inference kernel calls none of its children.
        return Entry(name, lambda ndim: [0] if ndim == 3 else [])
    if isinstance(module, nn.RNNCellBase):
        return _CellEntry(name, module)
    if isinstance(module, nn.Linear | nn.Bilinear) or _has_matrices(module):
        return Entry(name, lambda ndim: range(ndim - 1))
    return None


def _has_matrices(module: nn.Module) -> bool:
    """Whether a module of the user's own holds weights that it presumably multiplies by."""
    if type(module).__module__.startswith("torch.nn.modules."):
        return False
    lists = [c for c in module.children() if isinstance(c, nn.ParameterList | nn.ParameterDict)]
    weights = (p for owner in (module, *lists) for p in owner.parameters(recurse=False))
    return any(nn.parameter.is_lazy(weight) or weight.ndim >= 2 for weight in weights)


def learn() -> set[Entry]:
    """Ends the call's cuts. Returns the entries that will cut differently next time."""
    changed = {
        entry
        for entry, _, shape, layout, origin in cuts
        if origin.bytes_undone
        and (site := entry.sites.get(len(shape)))
        and site.learn(shape, layout.dim, origin.bytes_undone, origin.was_used)
    }
    cuts.clear()
    return changed
