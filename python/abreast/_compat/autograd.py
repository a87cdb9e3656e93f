"""Autograd's private parts: its engine, its nodes, custom Functions and checkpoints."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction

from abreast._compat import patched
from abreast._compat.checks import expect_members, relied_on

__all__ = ["BackwardHookFunction"]

with relied_on():
    from torch.autograd.function import _SingleLevelFunction
    from torch.nn.modules._functions import BackwardHookFunction

    graph_task = torch._C._current_graph_task_id
    keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
    will_run: Callable[[Any], bool] = torch._C._will_engine_execute_node
    """Whether the running backward is going to reach a node."""
    nodes_made: Callable[[], int] = torch.autograd._get_sequence_nr
    """How many operations autograd has recorded on this thread."""
    AccumulateGrad: Any = torch._C._functions.AccumulateGrad

    _APPLY = torch._C._FunctionBase.__dict__["apply"]
    _SAVED = torch._C._FunctionBase.__dict__["saved_tensors"]
    _NO_SETUP = _SingleLevelFunction.setup_context
    _is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
    _is_batched = torch._C._functorch.is_batchedtensor
    _saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks
    expect_members(torch._C._FunctionBase, "_set_sequence_nr")


class OwnFunction(Function):
    """A Function on plain tensors, which the patches below leave alone."""

    apply = _APPLY

    def __init_subclass__(cls) -> None:
        cls.apply = _APPLY.__get__(None, cls)


class _NoLeaf(OwnFunction):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()


def with_history(leaf: Tensor) -> Tensor:
    """The same memory as a tensor that is no leaf, for tracing. No backward may reach it."""
    with torch.enable_grad():
        return _NoLeaf.apply(leaf)


def run_last(node: Any) -> None:
    """Has the engine run a node only when no other is ready."""
    node._set_sequence_nr(0)


def is_python_node(node: Any) -> bool:
    return isinstance(node, BackwardCFunction)


def is_saving_through_hooks() -> bool:
    return _saving_hooks(False) is not None


def is_batched(tensor: Tensor) -> bool:
    """Whether it stands for many tensors, as a gradient does under `is_grads_batched`."""
    return _is_legacy_batched(tensor) or _is_batched(tensor)


_unbatched: list[Callable[[Tensor], Tensor]] = []


def for_each(function: Callable[[Tensor], Tensor], batched: Tensor) -> Tensor:
    """Calls `function` on each tensor of a batch, as vmap does with an operation new to it."""
    _unbatched.append(function)
    try:
        _library()
        return torch.ops.abreast.for_each(batched)
    finally:
        _unbatched.pop()


@cache
def _library() -> torch.library.Library:
    library = torch.library.Library("abreast", "DEF")
    library.define("for_each(Tensor tensor) -> Tensor")
    library.impl("for_each", lambda tensor: _unbatched[-1](tensor), "CompositeImplicitAutograd")
    return library


def around_backward(run: Callable[..., Any]) -> None:
    """Has `run(engine, outputs, gradients, keeps, creates, inputs, *more, **options)` stand in for
    autograd's engine."""
    patched.ENGINE.replace(lambda engine: partial(run, engine))


def around_replays(capture: Callable[[], Callable[[], Any]]) -> None:
    """Calls `capture` where a checkpoint begins. Its replay runs in the context that this makes."""

    def begin(plain: Any, self: Any, recompute: Any, /, *args: Any, **kwargs: Any) -> None:
        context = capture()

        def replay(*inputs: Any) -> Any:
            with context():
                return recompute(*inputs)

        plain(self, replay, *args, **kwargs)

    patched.CHECKPOINT.around(begin)


Packed = tuple[Any, Callable[[Any], Any]]
"""What to save in a value's place, and how to get the value back from it."""


def pack_checkpoint_inputs(pack: Callable[[Any], Packed]) -> None:
    """The oldest torch saves them through a Function, and needs none of this."""

    def save_inputs(save: Any, self: Any, *inputs: Any) -> None:
        packed = [pack(value) for value in inputs]
        self.unpackers = [unpack for _, unpack in packed]
        save(self, *(value for value, _ in packed))

    def get_inputs(load: Any, self: Any) -> list[Any]:
        return [unpack(value) for unpack, value in zip(self.unpackers, load(self), strict=True)]

    patched.CHECKPOINT_SAVE.around(save_inputs)
    patched.CHECKPOINT_LOAD.around(get_inputs)


def derived(
    function: Any, forward: Callable[..., Any], backward: Callable[..., Any]
) -> Callable[..., Any]:
    """The `apply` of a Function that is named and made like `function`, with these methods.

    Its context's `saved_tensors` pass through the context's `unpackers`.
    """
    members = {"forward": forward, "backward": backward, "setup_context": _NO_SETUP}
    kind: Any = type(function)(
        function.__name__,
        (function,),
        {name: staticmethod(member) for name, member in members.items()}
        | {"vjp": staticmethod(Function.vjp), "boxed_grads_call": False, "is_own": True},
    )

    def saved_tensors(ctx: Any) -> tuple[Any, ...]:
        saved = zip(ctx.unpackers, _SAVED.__get__(ctx), strict=True)
        return tuple(unpack(value) for unpack, value in saved)

    kind._backward_cls.saved_tensors = property(saved_tensors)
    return _APPLY.__get__(None, kind)


def forward_of(function: Any, ctx: Any, args: Sequence[Any]) -> Any:
    """Runs a Function's forward, in whichever of the two styles it is written."""
    if not has_setup(function):
        return function.forward(ctx, *args)
    result = function.forward(*args)
    function.setup_context(ctx, tuple(args), result)
    return result


def has_setup(function: Any) -> bool:
    return function.setup_context is not _NO_SETUP


def backward_of(function: Any, ctx: Any, grads: Sequence[Any]) -> Any:
    backward = function.backward if function.vjp is Function.vjp else function.vjp
    is_boxed = getattr(function, "boxed_grads_call", False)
    return backward(ctx, list(grads)) if is_boxed else backward(ctx, *grads)


def around_functions(
    apply: Callable[[Any, Callable[..., Any], Sequence[Any], dict[str, Any]], Any],
    is_watched: Callable[[], bool],
    apply_late: Callable[[Any, Sequence[Any]], Any],
) -> None:
    """Has `apply(function, its plain apply, args, kwargs)` stand in for `Function.apply`.

    An `apply` that was looked up before this, as in `swish = Swish.apply`, is noticed when it makes
    its context. `apply_late(function, args)` then gives its forward's result, or `NotImplemented`.
    """
    plain = Function.__dict__["apply"]
    expected: list[Any] = []

    def stand_in(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        def plainly(*args: Any, **kwargs: Any) -> Any:
            expected.append(function)
            try:
                return plain.__get__(None, function)(*args, **kwargs)
            finally:
                expected.pop()

        return apply(function, plainly, args, kwargs)

    def __init__(ctx: Any) -> None:
        function = ctx._forward_cls
        is_known = issubclass(function, OwnFunction) or "is_own" in function.__dict__
        if not (is_known or (expected and expected[-1] is function)) and is_watched():
            _catch_forward(function, apply_late)

    stand_in.__name__ = "apply"
    patched.FUNCTION_APPLY.put(classmethod(stand_in))
    patched.FUNCTION_CONTEXT.put(__init__)


def _catch_forward(function: Any, apply_late: Callable[[Any, Sequence[Any]], Any]) -> None:
    """Stands in for the forward that is about to be called, and only for that call."""
    own, has_gradients = function.__dict__.get("forward"), torch.is_grad_enabled()
    if getattr(function.forward, "is_own", False):
        return

    def forward(*args: Any, **kwargs: Any) -> Any:
        delattr(function, "forward") if own is None else setattr(function, "forward", own)
        given = args if has_setup(function) else args[1:]
        with torch.set_grad_enabled(has_gradients):
            result = NotImplemented if kwargs else apply_late(function, given)
        return function.forward(*args, **kwargs) if result is NotImplemented else result

    forward.is_own = True  # type: ignore[attr-defined]
    forward.__wrapped__ = function.forward  # type: ignore[attr-defined]
    function.forward = staticmethod(forward)
