"""The patches to dynamo. Import this only once the script has imported dynamo."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from abreast._compat import patched
from abreast._compat.checks import expect_parameters, relied_on
from abreast._compat.dispatch import with_torch_functions

with relied_on():
    from torch._C._dynamo import eval_frame
    from torch._dynamo import trace_rules
    from torch._dynamo.exc import RestartAnalysis as StartAgain
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.types import FrameAction, FrameExecStrategy
    from torch._dynamo.utils import counters
    from torch._dynamo.variables.builder import VariableBuilder

    expect_parameters(VariableBuilder.wrap_tensor, "self value")
    expect_parameters(VariableBuilder.install_guards, "self guards")
    expect_parameters(GuardBuilder.get_guard_manager, "self guard")

__all__ = ["StartAgain"]

Compiled = Callable[..., Any]

_LOOK_ALIKES = "abreast_look_alikes"


class Given(NamedTuple):
    """What dynamo gives its backend."""

    gm: fx.GraphModule
    examples: list[Any]
    backend: Any
    has_subclass: bool
    """Whether the frame has met a tensor of the kind that `trace_as_tensors` was given."""
    compile_plainly: Callable[[], Compiled]


def check() -> None:
    """Raises unless all that is patched here still takes the arguments that it did."""
    for patch in (patched.BACKEND_CALL, patched.GRAPH_INPUT, patched.COMPILING):
        patch.check()


def name_of(backend: Any) -> str | None:
    return getattr(backend, "__name__", None)


def option_of(inductor: Any, name: str) -> Any:
    return inductor.get_compiler_config()[name]


def identity_of(gm: fx.GraphModule) -> dict[str, Any]:
    """The `meta` by which compilers know that a graph is this one of dynamo's."""
    return {key: value for key, value in gm.meta.items() if key == "dynamo_compile_id"}


def recompile_limit() -> int:
    return torch._dynamo.config.recompile_limit


def leave_alone(packages: Iterable[str], entrances: Iterable[Any]) -> None:
    """Dynamo traces nothing in `packages`, nor anything that one of the `entrances` calls."""
    for package in packages:
        trace_rules.add(package)
    never = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    for function in entrances:
        eval_frame.set_code_exec_strategy(function.__code__, never)


def forget_graphs() -> None:
    if counters["stats"]["unique_graphs"]:
        torch._dynamo.reset_code_caches()


def around_backends(compile_graph: Callable[[Given], Compiled]) -> None:
    def call(plainly: Any, self: Any, gm: fx.GraphModule, examples: list[Any]) -> Compiled:
        compile_plainly = partial(plainly, self, gm, examples)
        if self.export:
            return compile_plainly()
        has_subclass = hasattr(self, _LOOK_ALIKES)
        return compile_graph(Given(gm, examples, self.compiler_fn, has_subclass, compile_plainly))

    patched.BACKEND_CALL.around(call)


def around_compiling(context: Callable[[], AbstractContextManager[Any]]) -> None:
    """For tracing a frame, compiling a backward, and recording a CUDA graph.

    A callback of the usual kind would be forgotten at `torch.compiler.reset()`.
    """

    @contextmanager
    def install_callbacks(plainly: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
        with context(), plainly(*args, **kwargs):
            yield

    patched.COMPILING.replace(lambda plainly: partial(install_callbacks, plainly))


def trace_as_tensors(kind: type, look_alike: Callable[[Any], Tensor]) -> None:
    """Dynamo would break its graph at each use of a subclass that it can't look into."""

    def wrap_share(wrap: Any, self: Any, value: Any) -> Any:
        if type(value) is not kind:
            return wrap(self, value)
        # It traces a plain look-alike, but must guard on the tensor that the frame has.
        # Dynamo may hold its examples weakly, so the graph keeps this one.
        vars(self.tx.output).setdefault(_LOOK_ALIKES, []).append(blank := look_alike(value))
        self.install_guards(GuardBuilder.TENSOR_MATCH, _guard_on_requires_grad)
        self.install_guards = lambda *guards: None
        try:
            return self.wrap_tensor(blank)
        finally:
            del self.install_guards

    patched.GRAPH_INPUT.around(wrap_share)


def _guard_on_requires_grad(builder: Any, guard: Any) -> None:
    """`TENSOR_MATCH` reads the wrapper's own flag, which is never set."""
    wanted = _requires_grad(builder.get(guard))
    builder.get_guard_manager(guard).add_lambda_guard(
        lambda tensor: _requires_grad(tensor) == wanted,
        [f"{guard.name}.requires_grad == {wanted}"],
        guard.user_stack,
    )


def _requires_grad(tensor: Tensor) -> bool:
    with with_torch_functions():  # Dynamo may turn them off, to build guards or to check them.
        return tensor.requires_grad
