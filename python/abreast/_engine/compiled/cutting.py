"""Turns one of dynamo's graphs into one that cuts its batch, as the modules in it would have."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from abreast._compat import compiler
from abreast._engine.module import sites
from abreast._engine.tensor.share import hold
from abreast._engine.world import world

_PRODUCTS = {"matmul": 0, "mm": 0, "addmm": 1}
"""Where the batch stands among the operands; the weight follows it."""
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


def name_of(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def with_cuts(gm: fx.GraphModule) -> tuple[fx.GraphModule, bool]:
    """A copy of `gm` that cuts the input of each layer with weights, and whether it has any."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(gm.graph, {}))
    inputs = graph.find_nodes(op="placeholder")
    weights = {node for node in inputs if isinstance(node.meta.get("example_value"), nn.Parameter)}
    has_layers, bodies = False, []
    for node in list(graph.nodes):
        node.meta, node.type = {}, None
        if node.op not in ("call_function", "call_method"):
            continue
        if name_of(node) in (compiler.CHECKPOINT, compiler.FUNCTION):
            bodies.append(node.args[0].target)
        if node.all_input_nodes and weights.issuperset(node.all_input_nodes):
            weights.add(node)
        elif layer := _layer(node, weights):
            entry, batches = layer
            for batch in dict.fromkeys(b for b in batches if isinstance(b, fx.Node)):
                with graph.inserting_before(node):
                    node.replace_input_with(batch, graph.call_function(_cutter(entry), (batch,)))
                has_layers = True
    copy = fx.GraphModule(gm, graph)
    copy.meta.update(gm.meta)
    for name in dict.fromkeys(bodies):
        body, has_any = with_cuts(gm.get_submodule(name))  # type: ignore[arg-type]
        copy.set_submodule(name, body)
        has_layers |= has_any
    return copy, has_layers


def _layer(node: fx.Node, weights: set[fx.Node]) -> tuple[sites.Entry, Sequence[Any]] | None:
    """The entry of a function that does a layer's work, and the arguments that hold the batch."""
    name, args = name_of(node), node.args
    label = f"`{name}` in compiled code"
    if name.startswith("conv") and name[-2:] in ("1d", "2d", "3d"):
        batched = int(name[-2]) + 2
        return sites.Entry(label, lambda ndim: [0] if ndim == batched else []), args[:1]
    if name in _RECURRENT:
        if isinstance(args[3], bool):
            return sites.Entry(label, lambda _: [0 if args[8] else 1]), args[:1]
        return sites.Entry(label, lambda _: [0]), args[:1]  # Packed sequences.
    if node.target is F.embedding:
        return sites.Entry(label, range, is_light=True), args[:1]
    if name == "multi_head_attention_forward":
        return sites.Entry(label, lambda ndim: [1] if ndim == 3 else []), args[:3]
    if name == compiler.FLEX:
        return sites.Entry(label, lambda _: [0]), args[:1]
    if name in ("_native_multi_head_attention", "_transformer_encoder_layer_fwd"):
        return sites.Entry(label, lambda ndim: [0] if ndim == 3 else []), args[:1]
    at = _PRODUCTS.get(name, 0)
    is_by_weight = name in _PRODUCTS and any(a is w for a in args[at + 1 :][:1] for w in weights)
    if name in ("linear", "bilinear") or is_by_weight:
        return sites.Entry(label, lambda ndim: range(ndim - 1)), args[at : at + 1]
    return None


def _cutter(entry: sites.Entry) -> Callable[[Tensor], Tensor]:
    def cut_batch(tensor: Tensor) -> Tensor:
        if (tracing := get_proxy_mode()) is None:
            mark = entry.mark(tensor, world.call.max_rows if world.call else None)
            return hold(tensor, mark.layout, mark.origin) if mark else tensor
        marked = torch.ops.aten.alias.default(tensor)
        next(iter(reversed(tracing.tracer.graph.nodes))).meta["entry"] = entry
        return marked

    return cut_batch


def draw_as_aot_does(gm: fx.GraphModule) -> None:
    """AOTAutograd's dropout has a contiguous mask, where the CPU's follows the input's strides."""
    for node in gm.graph.find_nodes(op="call_function", target=F.dropout):
        node.target = _fused_dropout
    gm.recompile()


def _fused_dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    if inplace or not training or p == 0:
        return F.dropout(input, p, training, inplace)
    return torch.native_dropout(input, p, True)[0]
