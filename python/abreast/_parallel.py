"""`abreast.parallel`."""

import inspect
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import TypeVar

import torch
from torch import nn

from abreast import _optim
from abreast._cluster import enlist
from abreast._models import finding, make_parallel
from abreast._runtime.place import workers

Module = TypeVar("Module", bound=nn.Module)


def parallel(
    model: Module,
    *,
    split: Mapping[str, int] | None = None,
    whole: Collection[str] = (),
    max_rows: int | None = None,
    accumulate: int = 1,
) -> Module:
    """Has the workers share the work of every call of `model` and of its submodules.

    Returns `model` itself, with its class and its `state_dict` unchanged. The script goes on
    passing whole batches and getting whole results. With one worker, as under plain `python`,
    it changes nothing, unless `max_rows` is given.

    `abreast run` finds models by itself until this is first called. From then on, name them all.

    Args:
        split: For arguments of `forward`, by name, the dimension that holds their batch, as in
            `{"hidden": 1}`. It is found without this, but a wrong first guess costs one slow call.
        whole: The names of submodules that are to run whole, and of arguments of `forward` that
            are to stay whole, with what is computed from them alone.
        max_rows: Run each worker's share at most this many rows at a time, recomputing in
            backward. The result is the same, and memory no longer grows with the batch.
        accumulate: Sum the gradients over the workers once in this many backwards. Reading
            `.grad` earlier still gives the whole gradient, but every worker must then read it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`abreast.parallel` takes a torch.nn.Module, not {type(model).__name__}")
    split = dict(split or {})
    whole = frozenset([whole] if isinstance(whole, str) else whole)
    _check_names(model, split, whole)
    _check_count("accumulate", accumulate)
    if max_rows is not None:
        _check_count("max_rows", max_rows)
    if workers() > 1 or max_rows is not None:
        enlist()
        _optim.install(torch)
    finding.is_on = finding.is_on_for_loaders = False
    make_parallel(model, split, whole, max_rows, accumulate)
    return model


def _check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"`{name}` must be a whole number from 1, not {value!r}")


def _check_names(model: nn.Module, split: Mapping[str, int], whole: Collection[str]) -> None:
    if not split and not whole:
        return
    for name, dim in split.items():
        if isinstance(dim, bool) or not isinstance(dim, int):
            raise ValueError(f"`split` maps `{name}` to {dim!r}, which is not a dimension's number")
        if name in whole:
            raise ValueError(f"`{name}` is in both `split` and `whole`; take it out of one")
    parameters = inspect.signature(model.forward).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return
    arguments = [parameter.name for parameter in parameters]
    modules = [name for name, _ in model.named_modules()]
    for option, names, known in (
        ("split", split, arguments),
        ("whole", whole, arguments + modules),
    ):
        for name in names:
            if name not in known:
                close = get_close_matches(name, known, n=1)
                raise ValueError(
                    f"`{option}` names `{name}`, which {type(model).__name__} doesn't have\n"
                    f"  cause: its forward takes {', '.join(arguments) or 'no arguments'}"
                    + "".join(f"\nhint: did you mean `{match}`?" for match in close)
                )
