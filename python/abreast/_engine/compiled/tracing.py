"""Takes one of dynamo's graphs down to ATen operations on whole shapes, without running any."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.multiprocessing.reductions import StorageWeakRef

from abreast._compat import compiler
from abreast._compat.autograd import OwnFunction, is_python_node, with_history
from abreast._compat.dispatch import HigherOrderOperator, OpOverload, OpOverloadPacket
from abreast._compat.tensors import version
from abreast._engine.compiled.cutting import name_of
from abreast._engine.ops.operation import operation
from abreast._engine.tensor.share import is_ordinary
from abreast._values.arguments import each_tensor, substitute, tensors_among

_TORCHS_OWN = ("torch", "_operator", "builtins", "math", "abreast")
_UNDERSTOOD = (compiler.CHECKPOINT, compiler.FUNCTION, compiler.FLEX)


@dataclass
class Traced:
    """Each node's `meta` says whether it "has gradient", and whether it is "of a backward"."""

    gm: fx.GraphModule
    are_weights: Sequence[bool]
    are_static: Sequence[bool]
    require_grad: Sequence[bool]
    """These three are by input."""
    leaves_gradients_on: bool
    obstacle: str | None
    """Why its operations alone would not give its result."""
    last_writes: dict[StorageWeakRef, fx.Node] = field(default_factory=dict)

    @property
    def inputs(self) -> Sequence[fx.Node]:
        return self.gm.graph.find_nodes(op="placeholder")

    @property
    def first_draw(self) -> str | None:
        return next((operation(n.target).name for n in self.gm.graph.nodes if draws(n)), None)

    def is_written_after(self, node: fx.Node, tensor: Tensor) -> bool:
        write = self.last_writes.get(memory_of(tensor))
        return write is not None and write > node


def memory_of(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def draws(node: Any) -> bool:
    return isinstance(node.target, OpOverload) and operation(node.target).draws(
        node.args, node.kwargs
    )


def written_by(node: Any) -> list[fx.Node]:
    written: list[fx.Node] = []
    if isinstance(node.target, OpOverload) and not (op := operation(node.target)).changes_geometry:
        given = op.named(node.args, node.kwargs)
        fx.map_arg([given.get(name) for name in op.written], written.append)
    return written


def first_operator(gm: fx.GraphModule, but_for: Sequence[str] = ()) -> str | None:
    """The first call that takes graphs or a kernel of its own, such as `cond`."""
    for node in _calls_in(gm):
        is_opaque = isinstance(node.target, HigherOrderOperator) or node.op == "call_module"
        if is_opaque and name_of(node) not in but_for:
            return name_of(node)
    return None


def _calls_in(gm: fx.GraphModule) -> Iterator[fx.Node]:
    graphs = (module.graph for module in gm.modules() if isinstance(module, fx.GraphModule))
    return (node for graph in graphs for node in graph.nodes if node.op.startswith("call_"))


def blank_like(tensor: Tensor) -> Tensor:
    """A plain tensor that tracing can't tell from `tensor`. Its memory is never written."""
    offset, strides = int(tensor.storage_offset()), tensor.stride()
    span = sum(max(size - 1, 0) * step for size, step in zip(tensor.shape, strides, strict=True))
    with torch.inference_mode(tensor.is_inference()):
        memory = torch.empty(offset + span + 1, dtype=tensor.dtype, device=tensor.device)
        blank = memory.new_empty(0).set_(memory.untyped_storage(), offset, tensor.shape, strides)
        blank.requires_grad_(tensor.requires_grad)
        return blank if tensor.is_leaf else with_history(blank)


def _apart(tensor: Tensor) -> Tensor:
    """With a history of its own. Unlike a leaf, it may be changed in place."""
    return with_history(tensor.detach().requires_grad_()) if tensor.requires_grad else tensor


def trace(
    gm: fx.GraphModule,
    are_static: Sequence[bool],
    examples: Sequence[Any],
    decompositions: Mapping[Any, Any],
) -> Traced:
    """Called as dynamo's backend. Raises `NotImplementedError` for what a share can't pass."""
    if opaque := first_operator(gm, but_for=_UNDERSTOOD):
        raise NotImplementedError(f"a share can't be taken through `{opaque}`")
    if not all(is_ordinary(v) for v in examples if isinstance(v, Tensor)):
        raise NotImplementedError("it is given a tensor that is sparse, or does its own arithmetic")
    fakes, mode = compiler.as_traced(examples)
    tracer, had_gradients = _Tracer(gm), torch.is_grad_enabled()
    try:
        with mode:
            inputs = each_tensor(fakes, _apart)
            operations = compiler.operations_of(tracer.trace, inputs, decompositions)
    finally:
        torch.set_grad_enabled(had_gradients)
    operations.graph.eliminate_dead_code(lambda node: node.is_impure() or draws(node))
    traced = Traced(
        operations,
        [isinstance(value, nn.Parameter) for value in examples],
        are_static,
        [getattr(value, "requires_grad", False) for value in examples],
        tracer.leaves_gradients_on,
        tracer.obstacle,
    )
    for node in operations.graph.nodes:
        traced.last_writes.update((memory_of(n.meta["val"]), node) for n in written_by(node))
    traced.obstacle = traced.obstacle or next(_obstacles(traced), None)
    return traced


def _obstacles(traced: Traced) -> Iterator[str]:
    given = [node.meta["val"] for node in traced.inputs if isinstance(node.meta["val"], Tensor)]
    memories = [*map(memory_of, given)]
    if any(memories.count(memory) > 1 for memory in traced.last_writes):
        yield "it changes an input that shares memory with another"
    for node in traced.gm.graph.nodes:
        value, name = node.meta.get("val"), name_of(node)
        if node.op == "call_function" and value is not None and _depends_on_values(value):
            yield f"a size or a number in it depends on the values of a tensor (`{name}`)"
        if isinstance(node.target, OpOverload):
            op = operation(node.target)
            if op.named(node.args, node.kwargs).get("sparse") is True:
                yield f"`{op.name}` has a sparse gradient"
            is_of_an_input = op.changes_geometry and node.args[0].op == "placeholder"
            if is_of_an_input or op.name in ("set_", "resize_", "resize_as_", "as_strided_"):
                yield f"`{op.name}` gives a tensor another shape"


def _depends_on_values(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_depends_on_values, value))
    is_symbolic = isinstance(value, Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)
    return is_symbolic and bool(free_unbacked_symbols(value))


class _Tracer:
    """Runs a graph, and the backward of each call in it whose gradient is its own affair."""

    def __init__(self, gm: fx.GraphModule) -> None:
        self.gm = gm
        self.obstacle: str | None = None
        self.is_in_backward = self.leaves_gradients_on = False
        for node in _calls_in(gm):
            if name_of(node) in compiler.ABOUT_AUTOGRAD:
                self._give_up_on(name_of(node))

    def _give_up_on(self, name: str) -> None:
        self.obstacle = self.obstacle or f"`{name}` may change its gradients"

    def trace(self, *inputs: Any) -> tuple[Any, ...]:
        tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
        create = tracer.create_node

        def create_node(*args: Any, **kwargs: Any) -> fx.Node:
            node: fx.Node = create(*args, **kwargs)
            node.meta["has gradient"] = torch.is_grad_enabled()
            node.meta["of a backward"] = self.is_in_backward
            return node

        tracer.create_node = create_node
        outputs = self._run(self.gm, *inputs)
        self.leaves_gradients_on = torch.is_grad_enabled()
        return tuple(outputs)

    def _run(self, gm: fx.GraphModule, *inputs: Any) -> Any:
        interpreter: Any = fx.Interpreter(gm)
        interpreter.call_function, interpreter.extra_traceback = self._call, False
        return interpreter.run(*inputs)

    def _call(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(target, "__name__", "")
        if isinstance(target, HigherOrderOperator) and name == compiler.CHECKPOINT:
            return target(self._as_graph(args[0]), *args[1:], **kwargs)
        is_registered = isinstance(target, OpOverload | OpOverloadPacket)
        is_custom = is_registered and not str(target).startswith(("aten.", "prims."))
        if is_custom or name == compiler.FUNCTION:
            return self._with_its_backward(target, args, kwargs)
        if (getattr(target, "__module__", None) or "torch").split(".")[0] in _TORCHS_OWN:
            return target(*args, **kwargs)
        before = {tensor.grad_fn for tensor in tensors_among(args, kwargs)}
        result = target(*args, **kwargs)
        nodes = [tensor.grad_fn for tensor in tensors_among([result], {})]
        for node in nodes:
            if node is not None and node not in before:
                before.add(node)
                nodes += [earlier for earlier, _ in node.next_functions]
                if is_python_node(node):
                    self._give_up_on(name)
        return result

    def _as_graph(self, body: fx.GraphModule) -> fx.GraphModule:
        """A graph that has this tracer run `body`, for an operator that takes only graphs."""
        graph = fx.Graph()
        inputs = [graph.placeholder(node.name) for node in body.graph.find_nodes(op="placeholder")]
        graph.output(graph.call_function(lambda *given: self._run(body, *given), tuple(inputs)))
        outer = fx.GraphModule({}, graph)
        outer.meta.update(body.meta)
        return outer

    @contextmanager
    def _in_backward(self) -> Iterator[None]:
        self.is_in_backward = True
        try:
            yield
        finally:
            self.is_in_backward = False

    def _with_its_backward(
        self, target: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """A user's backward need not be linear, so it can't be run on terms of a gradient."""
        tensors = tensors_among(args, kwargs)
        inputs = [tensor for tensor in tensors if tensor.requires_grad]
        if not (inputs and torch.is_grad_enabled()):
            return target(*args, **kwargs)
        fresh = [*map(_apart, tensors)]
        apart, versions = [t for t in fresh if t.requires_grad], [*map(version, inputs)]
        args, kwargs = substitute(args, kwargs, fresh)
        # Within a checkpoint, reading what it has saved would start the replay.
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
            result = target(*args, **kwargs)
        if versions != [*map(version, inputs)]:
            self._give_up_on("mark_dirty")
        if not (outputs := [t for t in tensors_among([result], {}) if t.requires_grad]):
            return result
        with self._in_backward(), torch.autograd.set_multithreading_enabled(False):
            seeds = [torch.empty_like(output) for output in outputs]
            grads = torch.autograd.grad(outputs, apart, seeds, allow_unused=True)
        tied = iter(_Tied.apply(outputs, seeds, grads, *inputs))
        return each_tensor(result, lambda tensor: next(tied) if tensor.requires_grad else tensor)


@torch.library.custom_op("abreast::tied", mutates_args=())
def _tied(
    outputs: list[Tensor], seeds: list[Tensor], grads: list[Tensor | None], inputs: list[Tensor]
) -> list[Tensor]:
    """Copies of `outputs`. With `seeds` for their gradients, the `inputs` get `grads`."""
    raise NotImplementedError("it is only ever traced")


_tied.register_fake(lambda outputs, *_: [*map(torch.empty_like, outputs)])
TIED = torch.ops.abreast.tied.default


class _Tied(OwnFunction):
    @staticmethod
    def forward(ctx: Any, outputs: Any, seeds: Any, grads: Any, *inputs: Tensor) -> Any:
        return tuple(TIED(outputs, seeds, list(grads), list(inputs)))
