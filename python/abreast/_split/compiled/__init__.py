"""`torch.compile` on parallel models.

Dynamo traces at whole shapes, as it does in the plain script, so its guards and side effects are
right as they are. Each graph that it hands to the backend becomes a `graph.Graph`, which is the
boundary of a call: `rows` compiles it again for this worker's rows where that is exact.
"""

from collections.abc import Callable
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

from abreast._split.compiled.aten import blank_like
from abreast._split.compiled.graph import Graph
from abreast._split.share import Share


def install() -> None:
    """Called once the script has imported dynamo, which takes too long to do it unasked."""
    _wrap_backends()
    _trace_shares_as_tensors()
    for package in ("abreast._split", "abreast._transport", "abreast._record", "abreast._tensors"):
        trace_rules.add(package)
    never = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    eval_frame.set_code_exec_strategy(Share.__torch_dispatch__.__code__, never)
    if counters["stats"]["unique_graphs"]:
        torch._dynamo.reset_code_caches()  # What was compiled before would go on running whole.


def _wrap_backends() -> None:
    compile_whole = OutputGraph.call_user_compiler

    def compile_graph(self: Any, gm: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        if self.export:
            return compile_whole(self, gm, examples)
        graph = Graph(gm, examples, self.compiler_fn, lambda: compile_whole(self, gm, examples))
        return graph.run

    OutputGraph.call_user_compiler = compile_graph  # type: ignore[assignment]


def _trace_shares_as_tensors() -> None:
    """Dynamo would break its graph at each use of a subclass that it can't look into."""
    wrap = VariableBuilder._wrap

    def wrap_share(self: Any, value: object) -> Any:
        if type(value) is not Share:
            return wrap(self, value)
        # It traces a plain look-alike, but must guard on the share that the frame has.
        self.install_guards(GuardBuilder.TENSOR_MATCH)
        self.install_guards = lambda *guards: None
        try:
            look_alike: Tensor = blank_like(value)
            return self.wrap_tensor(look_alike)
        finally:
            del self.install_guards

    VariableBuilder._wrap = wrap_share  # type: ignore[method-assign]
