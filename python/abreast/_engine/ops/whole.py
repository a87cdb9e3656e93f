"""The fallback that is always right: join the operands, and make the call on every worker."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from abreast._compat.tensors import name_of
from abreast._engine.explain import joins
from abreast._engine.tensor.joining import joined, readable
from abreast._engine.tensor.layout import Layout
from abreast._engine.tensor.share import Share, become, can_cut, hold, is_cut
from abreast._engine.world import dispatcher, world
from abreast._values.arguments import Args, Kwargs, each_tensor, substitute, tensors_among


def run_whole(
    func: Any, args: Args, kwargs: Kwargs, reason: str = "", only_reads: bool = False
) -> Any:
    tensors = tensors_among(args, kwargs)
    shares: list[Any] = [tensor for tensor in tensors if isinstance(tensor, Share)]
    if reason and (cut := [s for s in shares if is_cut(s) and s._spec.layout]):
        joins.joined(name_of(func), reason, cut)
    plain = [*map(readable if only_reads else joined, tensors)]
    plain_args, plain_kwargs = substitute(args, kwargs, plain)
    result = func(*plain_args, **plain_kwargs)

    for share in shares:
        spec, now = share._spec, share._plain
        if now is not None and (now.shape, now.stride()) != (spec.size, spec.stride):
            become(share, hold(now))  # It has been resized.
    # The caller must get its own tensors back.
    given = {id(used): tensor for used, tensor in zip(plain, tensors, strict=True)}
    is_pinned = world.is_inside and any(share._spec.is_pinned for share in shares)
    others = pin if is_pinned else lambda tensor: tensor
    return each_tensor(result, lambda out: given[id(out)] if id(out) in given else others(out))


def pin(plain: Tensor) -> Tensor:
    """Marks a whole tensor, and what is computed from it alone, as not to be cut."""
    return hold(plain, pins=True) if can_cut(plain) else plain


def with_hints(hints: Sequence[Layout | None], func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Makes a call that does no work, such as a view, on a joined share. Its results keep hints."""
    origin = next(t for t in tensors_among(args, kwargs) if isinstance(t, Share))._cell.origin
    each = iter(hints)

    def hinted(result: Tensor) -> Tensor:
        hint = next(each, None)
        is_new = not isinstance(result, Share) and can_cut(result)
        return hold(result, hint, origin) if hint and is_new else result

    return each_tensor(run_whole(func, args, kwargs), hinted)


def undo_cuts(user: str, shares: Iterable[Any]) -> None:
    """Charges the cuts that made shares which `user` needs along another axis."""
    for share in shares:
        if is_cut(share):
            joins.joined(user, "other axis", [share])
        if origin := share._cell.origin:
            origin.bytes_undone += share._cell.spec.nbytes


def join_first(
    positions: Sequence[int], cuts: Sequence[Layout | None], func: Any, args: Args, kwargs: Kwargs
) -> Any:
    """Joins the operands that are divided otherwise than `cuts` says, and makes the call again."""
    tensors = tensors_among(args, kwargs)
    undo_cuts(name_of(func), [tensors[position] for position in positions])
    for position in positions:
        tensors[position] = joined(tensors[position])
        if cut := cuts[position]:
            tensors[position] = hold(tensors[position], cut)
    with world.within(is_inside=True):
        return dispatcher.call(func, (), *substitute(args, kwargs, tensors))
