"""The outermost call into a parallel model: entering it together, and leaving it."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from abreast._engine import meter
from abreast._engine.explain import joins, summary, survey
from abreast._engine.grads import stand_ins
from abreast._engine.guards.agreement import Agreement
from abreast._engine.module import sites
from abreast._engine.module.marks import Mark, Marks
from abreast._engine.ops.kernels.batch_norm import agree_on_running_statistics
from abreast._engine.ops.whole import pin, undo_cuts
from abreast._engine.tensor import escape
from abreast._engine.tensor.joining import joined, whole
from abreast._engine.tensor.layout import Layout
from abreast._engine.tensor.share import Share, can_cut, is_cut, stays_lazy
from abreast._engine.world import Call, dispatcher, world
from abreast._values.arguments import Args, Kwargs, replace_tensors
from abreast._values.nested import find, spelt


@dataclass
class Model:
    """A model given to `parallel`, and what was asked for it."""

    root: "ref[nn.Module]"
    split: Mapping[str, int]
    whole: Collection[str]
    max_rows: int | None
    agreement: Agreement = field(default_factory=Agreement)
    all_come: Callable[[int], bool] | None = None
    """For one that was found instead, tells whether all workers make a call with this digest."""

    def is_called_by_all(self, module: nn.Module, args: Args, kwargs: Kwargs) -> bool:
        if self.all_come is None:
            return True
        with meter.OwnTime():
            return self.agreement.poll(module, _inputs(module, args, kwargs), self.all_come)


models: WeakKeyDictionary[nn.Module, Model] = WeakKeyDictionary()
on_entry: list[Callable[[], None]] = []
"""Each is called before a call that the workers make together."""


def run(
    model: Model,
    name: str,
    module: nn.Module,
    forward: Callable[..., Any],
    args: Args,
    kwargs: Kwargs,
) -> Any:
    """Calls `forward`, which runs `module` on the arguments, with the other workers."""
    for hook in on_entry if world.backward is None else ():
        hook()
    mode = "training" if module.training else "evaluating"
    gradients = "" if torch.is_grad_enabled() else ", no grad"
    root, call = model.root(), Call(torch.is_grad_enabled(), model.max_rows)
    with meter.OwnTime():
        inputs = _inputs(module, args, kwargs)
        tag = f"calling {name} ({mode}{gradients})"
        model.agreement.check(module if root is None else root, inputs, tag)
    if module is root and (model.split or model.whole):
        forward = partial(_as_asked, model, forward)
    trail, is_replay = dispatcher.trail, world.backward is not None
    timing = meter.current.timing(False) if meter.current and not is_replay else nullcontext()
    try:
        with timing, world.within(call=call, is_inside=True):
            if is_replay:
                result = forward(module, args, kwargs)
            else:
                result = survey.watch(name, forward, module, args, kwargs)
                survey.count_rows(args, kwargs, call.cuts[0].layout if call.cuts else None)
            if world.explains:
                inputs, outputs = _inputs(module, args, kwargs), _tensors_in(result, "output")
                summary.tell(name, call.cuts, inputs, outputs, model.whole)
            if dispatcher.trail == trail and module is root and len(world.speeds) > 1:
                summary.tell_unsplit(name, _inputs(module, args, kwargs))
            if world.has_chunks:
                _merge_chunks(result)
            with meter.OwnTime():
                result = replace_tensors(result, _Leaving())
    finally:
        stand_ins.end_call()
        joins.tell_joins(sites.learn(call))
    with meter.OwnTime():
        escape.settle(f"leaving {name}")
        agree_on_running_statistics(call)
    return result


def _merge_chunks(result: Any) -> None:
    """The other chunks of a large result can wait for the replay that backward makes anyway."""
    shares: list[Any] = [tensor for _, tensor in find(Tensor, result) if is_cut(tensor)]
    if not (torch.is_grad_enabled() and all(s.requires_grad and stays_lazy(s) for s in shares)):
        escape.merge_held()


class _Leaving:
    """Makes small results plain. Large ones stay shares, so that a loss can take just its rows."""

    def __init__(self) -> None:
        self.plain: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Share) or stays_lazy(tensor):
            return tensor
        if id(tensor) not in self.plain:
            self.plain[id(tensor)] = tensor, whole(tensor)
        return self.plain[id(tensor)][1]


def _parameter_names(module: nn.Module) -> Sequence[str]:
    forward = module.forward
    if hasattr(forward, "__wrapped__"):
        forward = inspect.unwrap(forward)
    code = getattr(forward, "__code__", None)
    return code.co_varnames[1 : code.co_argcount] if code else ()


def _named(module: nn.Module, args: Args, kwargs: Kwargs) -> Kwargs:
    names = _parameter_names(module)
    return {names[n] if n < len(names) else f"args[{n}]": v for n, v in enumerate(args)} | kwargs


def _inputs(module: nn.Module, args: Args, kwargs: Kwargs) -> Iterator[tuple[str, Tensor]]:
    for name, value in _named(module, args, kwargs).items():
        yield from _tensors_in(value, name)


def _tensors_in(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    return ((name + spelt(path), tensor) for path, tensor in find(Tensor, value))


def _as_asked(
    model: Model, forward: survey.Forward, module: nn.Module, args: Args, kwargs: Kwargs
) -> Any:
    """Calls `forward` with `split=` and `whole=` applied to the arguments."""
    marked: dict[int, Mark] = {}

    def treat(name: str, tensor: Tensor) -> Tensor:
        if not can_cut(tensor):
            return tensor
        if name in model.whole:
            return pin(joined(tensor))
        dim = model.split[name]
        if not -tensor.ndim <= dim < tensor.ndim:
            raise ValueError(
                f"cannot split `{name}` along dimension {dim}: it has shape {list(tensor.shape)}\n"
                "hint: `split=` maps an argument's name to the dimension that holds its batch"
            )
        layout = Layout.even(tensor.shape, dim % tensor.ndim, model.max_rows)
        if tensor.size(dim) < 2 or len(layout.counts) == 1:
            return tensor
        mark = sites.Entry(f"`split={{{name!r}: {dim}}}`", range).mark_as(tensor, layout)
        if is_cut(tensor):
            if tensor._spec.layout == layout:  # type: ignore[attr-defined]
                return tensor
            undo_cuts("split=", [tensor])
            joined(tensor)
        marked[id(tensor)] = mark
        return tensor

    def treated(name: str, value: Any) -> Any:
        if name not in model.split and name not in model.whole:
            return value
        return replace_tensors(value, lambda tensor: treat(name, tensor), in_place=False)

    values = [treated(name, value) for name, value in _named(module, args, kwargs).items()]
    args, kwargs = values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))
    with Marks(marked).in_force() if marked else nullcontext():
        return forward(module, args, kwargs)
