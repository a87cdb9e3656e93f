"""The patches to dynamo. Import this only once the script has imported dynamo."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch._C._dynamo import eval_frame
from torch._dynamo import trace_rules
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.utils import counters
from torch._dynamo.variables.builder import VariableBuilder

Compiled = Callable[..., Any]


def recompile_limit() -> int:
    return torch._dynamo.config.recompile_limit


def original_of(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` was given."""
    return getattr(module, "_orig_mod", module)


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


def around_backends(
    compile_graph: Callable[[fx.GraphModule, list[Any], Any, Callable[[], Compiled]], Compiled],
) -> None:
    """Has `compile_graph(graph, examples, backend, compile it plainly)` compile each graph."""
    plainly = OutputGraph.call_user_compiler

    def call_user_compiler(self: Any, gm: fx.GraphModule, examples: list[Any]) -> Compiled:
        if self.export:
            return plainly(self, gm, examples)
        return compile_graph(gm, examples, self.compiler_fn, lambda: plainly(self, gm, examples))

    OutputGraph.call_user_compiler = call_user_compiler  # type: ignore[assignment]


def trace_as_tensors(kind: type, look_alike: Callable[[Any], Tensor]) -> None:
    """Dynamo would break its graph at each use of a subclass that it can't look into."""
    wrap = VariableBuilder._wrap

    def wrap_share(self: Any, value: Any) -> Any:
        if type(value) is not kind:
            return wrap(self, value)
        # It traces a plain look-alike, but must guard on the tensor that the frame has.
        self.install_guards(GuardBuilder.TENSOR_MATCH, _guard_on_requires_grad)
        self.install_guards = lambda *guards: None
        try:
            return self.wrap_tensor(look_alike(value))
        finally:
            del self.install_guards

    VariableBuilder._wrap = wrap_share  # type: ignore[method-assign]


def _guard_on_requires_grad(builder: Any, guard: Any) -> None:
    """`TENSOR_MATCH` reads the wrapper's own flag, which is never set."""
    value = builder.get(guard)
    wanted = value.requires_grad
    builder.get_guard_manager(guard).add_lambda_guard(
        lambda tensor: tensor.requires_grad == wanted,
        [f"{guard.name}.requires_grad == {wanted}"],
        guard.user_stack,
    )
