"""The outermost call into a parallel model: entering it together, and leaving it."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from abreast._split import escape, explain, sites, summary, survey
from abreast._split.agreement import Agreement
from abreast._split.autograd import can_cut, cut, join, recut
from abreast._split.kernels.batch_norm import agree_on_running_statistics
from abreast._split.layout import Layout
from abreast._split.operation import Args, Kwargs
from abreast._split.share import Share
from abreast._split.state import state
from abreast._split.trees import replace_tensors, tensors_in


@dataclass
class Model:
    """A model given to `parallel`, and what was asked for it."""

    root: "ref[nn.Module]"
    split: Mapping[str, int]
    whole: Collection[str]
    max_rows: int | None
    agreement: Agreement = field(default_factory=Agreement)


models: WeakKeyDictionary[nn.Module, Model] = WeakKeyDictionary()


def run(
    model: Model,
    name: str,
    module: nn.Module,
    forward: Callable[..., Any],
    args: Args,
    kwargs: Kwargs,
) -> Any:
    """Calls `forward`, which runs `module` on the arguments, with the other workers."""
    mode = "training" if module.training else "evaluating"
    gradients = "" if torch.is_grad_enabled() else ", no grad"
    model.agreement.check(
        model.root() or module, _inputs(module, args, kwargs), f"calling {name} ({mode}{gradients})"
    )
    trail = state.trail
    state.in_call, state.max_rows = True, model.max_rows
    try:
        given = args, kwargs
        if module is model.root() and (model.split or model.whole):
            args, kwargs = _as_asked(model, module, args, kwargs)
        result = survey.watch(name, forward, module, args, kwargs)
        survey.count_rows(args, kwargs, sites.cuts[0].layout if sites.cuts else None)
        if state.explains:
            summary.tell(name, _inputs(module, *given), tensors_in(result, "output"), model.whole)
        if state.trail == trail and module is model.root() and len(state.weights) > 1:
            summary.tell_unsplit(name, _inputs(module, *given))
        if model.max_rows and not _awaits_backward(result):
            escape.store_held()
        result = replace_tensors(result, _Leaving())
    finally:
        state.in_call, state.max_rows = False, None
        explain.tell_joins(sites.learn())
    del args, kwargs
    escape.settle(f"leaving {name}")
    agree_on_running_statistics()
    return result


def _awaits_backward(result: Any) -> bool:
    """Whether the result's other chunks can wait for the replay that backward makes anyway."""
    shares = [t for _, t in tensors_in(result, "") if type(t) is Share and t.cell.is_local]
    return torch.is_grad_enabled() and all(s.requires_grad and s.stays_lazy for s in shares)


class _Leaving:
    """Makes small results plain. Large ones stay shares, so that a loss can take just its rows."""

    def __init__(self) -> None:
        self.plain: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        if type(tensor) is not Share or tensor.stays_lazy:
            return tensor
        if id(tensor) not in self.plain:
            self.plain[id(tensor)] = tensor, join(tensor)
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
        yield from tensors_in(value, name)


def _as_asked(model: Model, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Applies `split=` and `whole=` to the arguments."""

    def treat(name: str, tensor: Tensor) -> Tensor:
        if not can_cut(tensor):
            return tensor
        if name in model.whole:
            return cut(join(tensor), None)
        dim = model.split[name]
        if not -tensor.ndim <= dim < tensor.ndim:
            raise ValueError(
                f"cannot split `{name}` along dimension {dim}: it has shape {list(tensor.shape)}\n"
                "hint: `split=` maps an argument's name to the dimension that holds its batch"
            )
        if tensor.size(dim) < 2:
            return tensor
        layout = Layout.even(tensor.shape, dim % tensor.ndim)
        sites.record(sites.Entry(f"`split={{{name!r}: {dim}}}`", range), tensor, layout)
        return recut("split=", tensor, layout)

    def treated(name: str, value: Any) -> Any:
        if name not in model.split and name not in model.whole:
            return value
        return replace_tensors(value, lambda tensor: treat(name, tensor), in_place=False)

    values = [treated(name, value) for name, value in _named(module, args, kwargs).items()]
    return values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))
