"""The private parts of AOTAutograd and Inductor. Import this only once dynamo is imported."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from abreast._compat.autograd import with_history
from abreast._compat.checks import relied_on

with relied_on():
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.source import ConstantSource
    from torch._guards import TracingContext, tracing
    from torch._library.effects import EffectType
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
    from torch.fx.passes._tensorify_python_scalars import tensorify_python_scalars
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    set_grad_enabled = torch._C._set_grad_enabled

aten = torch.ops.aten

RECOMPUTE_TAGS = ("recompute", "ac_graph_id")
"""The entries of a node's `meta` by which an activation checkpoint has it computed again."""
CHECKPOINT, FUNCTION, FLEX = (
    "tag_activation_checkpoint",
    "autograd_function_apply",
    "flex_attention",
)
"""The names of three operators that take graphs."""
ABOUT_AUTOGRAD = {
    *("_enter_inference_mode", "_get_data_attr", "requires_grad_", "register_hook"),
    *("trace_wrapped", "retain_grad", "grad", "backward"),
}
"""Calls in dynamo's graphs that change gradients, and leave no ATen operation behind."""

Backend = Callable[[fx.GraphModule, list[Any]], Callable[..., Sequence[Any]]]
Numbers = Mapping[sympy.Symbol, Any]


def as_traced(examples: Sequence[Any]) -> tuple[list[Any], AbstractContextManager[Any]]:
    """While dynamo calls its backend: the examples without memory, and the mode that they need."""
    mode: Any = TracingContext.get().fake_mode
    return [mode.from_tensor(v) if isinstance(v, Tensor) else v for v in examples], mode


def operations_of(
    function: Callable[..., Any], inputs: Sequence[Any], decompositions: Mapping[Any, Any]
) -> fx.GraphModule:
    """As AOTAutograd would find them. Floats that vary become tensors, or dynamo starts again."""
    # Left to itself, tracing turns `detach` into `alias`, which lets the gradient through.
    table = {aten.detach.default: lambda tensor: NotImplemented, **decompositions}
    with enable_python_dispatcher():
        traced = make_fx(function, table)(*inputs)
    mode: Any = TracingContext.get().fake_mode
    values = (node.meta.get("val") for node in traced.graph.nodes)
    if any(isinstance(value, torch.SymFloat) for value in values):
        tensorify_python_scalars(traced, mode.shape_env, mode)
    return traced


def is_static(placeholder: fx.Node) -> bool:
    """Whether dynamo has promised CUDA graphs that this input stays at its address."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def computed(expression: sympy.Expr, numbers: Numbers) -> Any:
    """With numbers of any kind for its symbols: integers, symbolic ones, or a graph's proxies."""
    if expression.is_Integer:
        return int(expression)
    return sympy_interp(PythonReferenceAnalysis, dict(numbers), expression)


class Example(NamedTuple):
    """A tensor that a graph will be given."""

    size: Sequence[sympy.Expr]
    stride: Sequence[sympy.Expr]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool = False
    is_static: bool = False
    is_leaf: bool = True


class Compiled(NamedTuple):
    run: Callable[..., Sequence[Any]]
    serves: Callable[[Sequence[int]], bool]
    """Whether it is right for these numbers too."""


def compile_symbolically(
    backend: Backend, gm: fx.GraphModule, examples: Sequence[Example], numbers: Numbers
) -> Compiled:
    """Compiles a graph that takes the numbers and then the tensors, as dynamo would."""
    sizes = ShapeEnv()
    mode = FakeTensorMode(shape_env=sizes)
    symbols: dict[sympy.Symbol, Any] = {}
    for symbol, value in numbers.items():
        source = ConstantSource(symbol.name)
        make = sizes.create_symbol if symbol.is_positive else sizes.create_unspecified_symbol
        made = make(value, source, DimDynamic.DYNAMIC)
        symbols[symbol] = sizes.create_symintnode(made, hint=value, source=source)

    def blank(example: Example) -> Tensor:
        size, stride = ([computed(n, symbols) for n in each] for each in example[:2])
        tensor = torch.empty_strided(size, stride, dtype=example.dtype, device=example.device)
        tensor.requires_grad_(example.requires_grad)
        return tensor if example.is_leaf else with_history(tensor)

    with mode:
        inputs = [*symbols.values(), *map(blank, examples)]
    are_static = [False] * len(symbols) + [example.is_static for example in examples]
    for node, is_static in zip(gm.graph.find_nodes(op="placeholder"), are_static, strict=True):
        node._dynamo_source = None
        node.meta["tensor_dict"] = {"_dynamo_static_input_type": is_static and "unguarded"}
    gm._param_name_to_source = {}  # type: ignore[assignment]
    with tracing(TracingContext(mode)):
        run = backend(gm, inputs)
    guards = sizes.produce_guards_expression([*symbols.values()], ignore_static=False)
    return Compiled(
        run, lambda given: not guards or sizes.evaluate_guards_expression(guards, given)
    )


def keep_in_order(library: torch.library.Library, name: str) -> None:
    """No compiler may drop a call of this operation, repeat it, or move it past another such."""
    library._register_effectful_op(f"{library.ns}::{name}", EffectType.ORDERED)


def inductors_draws() -> dict[Any, Any]:
    """How Inductor makes these out of `rand`, `randn` and `randint`, which it alone draws."""
    from torch._inductor.decomposition import fast_random_decomps

    draws = aten.native_dropout, aten.rand_like, aten.randn_like, aten.randint_like
    table = fast_random_decomps()
    return {op: table[op] for op in table if getattr(op, "overloadpacket", None) in draws}


@cache
def draw_only_the_rows(take: Any) -> None:
    """Has Inductor make `take(a draw, dim, positions)` without the rest of the draw.

    Its numbers are a function of a seed and an index, so that function is called with the indices
    that the rows have in the whole tensor. Anything else is taken as `index_select` would.
    """
    from torch._inductor import inductor_prims, ir, lowering
    from torch._inductor.virtualized import ops

    def lower(whole: Any, dim: int, positions: Any) -> Any:
        buffer = getattr(whole.data, "data", None)
        is_computed = isinstance(buffer, ir.ComputedBuffer) and isinstance(
            buffer.data, ir.Pointwise
        )
        origin = getattr(buffer.get_origin_node(), "target", None) if is_computed else None  # type: ignore[union-attr]
        is_drawn = origin in (inductor_prims.random, inductor_prims.randint)
        value = buffer.data.inner_fn if is_drawn else whole.make_loader()  # type: ignore[union-attr]
        size, position = list(whole.get_size()), positions.make_loader()
        extent, size[dim] = size[dim], positions.get_size()[0]

        def element(index: Sequence[Any]) -> Any:
            row = ops.indirect_indexing(position([index[dim]]), extent, False, False)
            return value([*index[:dim], row, *index[dim + 1 :]])

        rows = ir.Pointwise.create(
            device=whole.get_device(), dtype=whole.get_dtype(), inner_fn=element, ranges=size
        )
        rows.realize()
        return rows

    lowering.register_lowering(take, type_promotion_kind=None)(lower)
