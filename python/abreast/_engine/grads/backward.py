"""Runs autograd's engine for the script: on rows, in one thread, and to its end on all workers."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from abreast._compat.autograd import is_batched
from abreast._engine import meter, peers
from abreast._engine.grads import crossings, hooks, repeats, stand_ins
from abreast._engine.tensor import escape
from abreast._engine.tensor.joining import contiguous_share, joined, rows_as, rows_of
from abreast._engine.tensor.share import Share, is_cut
from abreast._engine.world import TRANSFORMED, Backward, dispatcher, kept_apart_by, world
from abreast._errors import AbreastError, is_out_of_memory


def run(
    engine: Callable[..., Any],
    outputs: Sequence[Any],
    grads: Sequence[Any],
    keeps_graph: bool,
    creates_graph: bool,
    inputs: Sequence[Any],
    *more: Any,
    **options: Any,
) -> Any:
    is_last_worker = len(world.speeds) == 1 and not world.has_chunks
    if world.is_recomputing or (
        is_last_worker and not any(map(_is_share, (*outputs, *grads, *inputs)))
    ):
        return engine(outputs, grads, keeps_graph, creates_graph, inputs, *more, **options)
    whole = [_plain(output) for output in outputs if not is_cut(output)]
    outputs, grads = (
        map(tuple, zip(*map(_seed, outputs, grads), strict=True)) if outputs else ((), ())
    )
    stores = bool(options.get("accumulate_grad"))
    if stores:
        for tensor in inputs:
            if isinstance(tensor, Tensor) and hooks.rows_behind(tensor):
                tensor.retain_grad()
    found = [hooks.rows_behind(tensor) for tensor in inputs]
    edges = tuple(rows[0] if rows else _plain(t) for t, rows in zip(inputs, found, strict=True))

    def run_engine() -> Any:
        return engine(outputs, grads, keeps_graph, creates_graph, edges, *more, **options)

    is_apart = not dispatcher.is_here() or kept_apart_by() not in (None, TRANSFORMED)
    before, is_outermost = world.collectives, world.backward is None
    result = run_engine() if is_apart else _together(run_engine, whole, stores and not inputs)
    if world.collectives > before and not is_apart:
        world.summed_backwards += 1
    elif stores and is_outermost:
        world.lone_backwards += 1
    return result if stores or not any(found) else tuple(map(_gradient_of, inputs, found, result))


def _is_share(value: Any) -> bool:
    return issubclass(type(value), Share)


def _plain(value: Any) -> Any:
    return joined(value) if isinstance(value, Tensor) else value


def _seed(output: Any, grad: Any) -> tuple[Any, Any]:
    if not is_cut(output):
        return _plain(output), _plain(grad)
    layout = output._spec.layout.by_worker
    if grad is None or isinstance(grad, Share):
        return rows_of(output), grad if grad is None else rows_as(grad, layout)
    return rows_of(output), crossings.cut_gradient(grad, layout)


def _gradient_of(tensor: Any, rows: Any, grad: Tensor | None) -> Tensor | None:
    if grad is None or rows is None:
        return grad
    if world.is_inside and isinstance(tensor, Share) and not is_batched(grad):
        return contiguous_share(grad, rows[1])
    with torch.enable_grad():
        return crossings.gather(grad, rows[1].by_worker)


def _together(run_engine: Callable[[], Any], whole: Sequence[Any], stores: bool) -> Any:
    """`whole` has the outputs that are not rows."""
    is_outermost = world.backward is None and world.call is None
    backward, before = Backward(stores), world.collectives
    timing = meter.current.timing(True) if meter.current and is_outermost else nullcontext()
    stand_ins.begin_backward()
    try:
        # With one thread, nodes run in the reverse of the order in which they were made. So the
        # collectives have one order on all workers, also in a model on the host and on a device.
        with (
            timing,
            world.within(backward=backward, is_inside=True, marks=None, is_in_function=False),
            torch.autograd.set_multithreading_enabled(False),
        ):
            result = run_engine()
    except Exception as error:
        _give_up(backward, error)
        raise
    finally:
        stand_ins.end_backward(is_outermost)
    hooks.collect()
    if stores and world.collectives > before:
        repeats.follow(backward, [getattr(output, "grad_fn", None) for output in whole])
        repeats.take_the_leads(backward)
    if is_outermost:
        world.choices = {}
        meter.account_for_dispatch()
        if meter.current and meter.current.saw_split:
            meter.current.end_backward()
        if world.collectives > before and not kept_apart_by():
            with meter.OwnTime():
                escape.merge_held()
                escape.settle("the end of backward")
    return result


def _give_up(backward: Backward, error: Exception) -> None:
    """No sum may still be writing to memory. Those that have not begun go with `backward`."""
    for bucket in backward.started:
        with suppress(AbreastError):
            bucket.wait()
    if is_out_of_memory(error) and crossings.open_crossings and not peers.is_known_to_all(error):
        peers.report_failure(error, "backward")
