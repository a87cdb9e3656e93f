"""One of dynamo's graphs, and the choice among the three ways to run it.

Best is compiled on this worker's rows. Where rows meet, as in batch norm, it runs uncompiled on
shares. Where that would change the result, it runs compiled and whole, as in the plain script.
"""

import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import ref

from torch import Tensor, fx, nn
from torch.autograd import Function

from abreast._compat import dynamo
from abreast._engine import peers
from abreast._engine.compiled import aten, cutting
from abreast._engine.compiled.following import NotRowWise, follow
from abreast._engine.compiled.rows import OnRows
from abreast._engine.module import boundary, call
from abreast._engine.module.marks import unmarked
from abreast._engine.tensor.joining import joined
from abreast._engine.tensor.layout import contiguous_strides
from abreast._engine.tensor.share import Share
from abreast._engine.world import world
from abreast._native import tracker
from abreast._place import is_alone, workers
from abreast._report import note, script_line

Inputs = Sequence[Any]
Way = Callable[[Inputs], Sequence[Any]]


def _divides() -> bool:
    """Whether any batch is divided, among workers or into chunks."""
    return workers() > 1 or any(model.max_rows for model in call.models.values())


class Graph:
    def __init__(
        self,
        gm: fx.GraphModule,
        examples: Inputs,
        backend: Any,
        compile_whole: Callable[[], Callable[..., Any]],
    ) -> None:
        # The backend may rewrite `gm`, so it is read first.
        self.names = [_as_written(node) for node in gm.graph.find_nodes(op="placeholder")]
        self.module, self.has_layers = cutting.with_cuts(gm, examples)
        self.whole = compile_whole()
        self.backend = backend
        self.is_eager = getattr(self.whole, "__self__", self.whole) is gm or self._is("eager")
        self.draws_as_eager = (
            self.is_eager
            or self._is("aot_eager")
            or (self._is("inductor") and backend.get_compiler_config()["fallback_random"])
        )
        if not self.is_eager:
            cutting.draw_as_aot_does(self.module)
        self.place = f"the compiled code at {script_line()}"
        self.ways: dict[Hashable, Way] = {}
        self.must_run_whole = False
        self.orphan = call.Model(ref(nn.Module()), {}, (), None)
        """Stands for the model in a graph that only computes with its results, such as a loss."""
        self.unnamed = call.Model(self.orphan.root, {}, (), None)
        """And for one that is called nowhere but in compiled code."""

    def _is(self, backend: str) -> bool:
        return getattr(self.backend, "__name__", None) == backend

    def run(self, *inputs: Any) -> Sequence[Any]:
        with unmarked():
            return self._run(inputs)

    def _run(self, inputs: Inputs) -> Sequence[Any]:
        has_rows = any(map(_has_rows, inputs))
        if not _divides() or world.stays_whole or not (has_rows or self.has_layers):
            return self._run_whole(inputs)
        model = _owner(inputs) or self.orphan
        root = model.root()
        name = self.place if root is None else f"the compiled {_class_of(root)}"
        if boundary.is_inside() and not is_alone():
            return self._run_split(name, inputs)
        if root is None and not has_rows:
            model, self.unnamed.all_come = self.unnamed, world.all_come
            if model.all_come is None:
                return self._run_whole(inputs)
        given = dict(zip(self.names, inputs, strict=True))
        is_joint = boundary.is_in_company() and model.is_called_by_all(self.module, (), given)
        if not (is_joint and boundary.can_split(model)):
            return self._run_whole(inputs)
        batch = {name: v for name, v in given.items() if not isinstance(v, nn.Parameter)}
        return call.run(
            model, name, self.module, lambda *_: self._run_split(name, inputs), (), batch
        )

    def _run_split(self, name: str, inputs: Inputs) -> Sequence[Any]:
        key = (world.speeds, _max_rows(), *map(_signature, inputs))
        way = self.ways.get(key)
        if way is None:
            if len(self.ways) < dynamo.recompile_limit():
                way = self.ways[key] = self._choose(name, inputs)
            elif self.must_run_whole:
                way = self._run_whole
            else:
                way = self._uncompiled(name, "it has been compiled for too many shapes already")
        return way(inputs)

    def _choose(self, name: str, inputs: Inputs) -> Way:
        if opaque := aten.first_opaque(self.module):
            return self._whole(name, f"a share can't be taken through `{opaque}`")
        try:
            traced = aten.trace(self.module, [_look_alike(value) for value in inputs])
        except Exception as error:
            return self._whole(name, f"its operations can't be listed ({_first_line(error)})")
        if draw := aten.first_draw(traced):
            if self.draws_as_eager or world.independent_draws:
                return self._uncompiled(name, f"`{draw}` draws for the whole batch")
            return self._whole(
                name,
                f"its backend has random draws of its own (`{draw}`), which a share can't repeat",
                "`torch._inductor.config.fallback_random = True` or `--draws independent`",
            )
        if _max_rows() or any(v._spec.layout.chunks > 1 for v in inputs if _has_rows(v)):
            return self._uncompiled(name, "`max_rows` replays its operations one by one")
        if beyond := aten.first_beyond_aten(self.module):
            return self._uncompiled(name, f"`{beyond}` may change its gradients")
        tensors = _tensors(inputs)
        try:
            course = follow(traced, [t._spec.layout if _has_rows(t) else None for t in tensors])
        except NotRowWise as reason:
            return self._uncompiled(name, str(reason))
        if not course.layouts:
            return self._run_whole  # A single row, say, which there is no dividing.

        on_rows, failure = OnRows(traced, course), ""
        try:
            on_rows.compile(self.backend, tensors)
        except Exception as error:
            failure = _first_line(error)
        if failed := max(peers.exchange(failure.encode(errors="replace"), f"compiling {name}")):
            return self._uncompiled(name, f"it can't be compiled for a share ({failed.decode()})")
        note(f"{name} is split, and runs compiled on each worker's rows")
        return lambda inputs: on_rows(_tensors(inputs))

    def _uncompiled(self, name: str, reason: str) -> Way:
        note(f"{name} is split, and runs uncompiled, because {reason}")
        return self._run_on_shares

    def _whole(self, name: str, reason: str, remedy: str = "leaving it uncompiled") -> Way:
        note(f"{name} runs compiled and whole, because {reason}; {remedy} would let it split")
        self.must_run_whole = True
        return self._run_whole

    def _run_on_shares(self, inputs: Inputs) -> Sequence[Any]:
        outputs = list(self.module.forward(*inputs))
        tied = [n for n, output in enumerate(outputs) if getattr(output, "requires_grad", False)]
        if len(tied) > 1 and not self.is_eager:
            for n, output in zip(tied, _Tied.apply(*(outputs[n] for n in tied)), strict=True):
                outputs[n] = output
        return outputs

    def _run_whole(self, inputs: Inputs) -> Sequence[Any]:
        """Compiled code reads memory directly, so it must meet no share."""
        return self.whole(*map(_plain, inputs))


class _Tied(Function):
    """A compiled graph has one backward, so an unused result's gradient is zero, and not None."""

    @staticmethod
    def forward(ctx: Any, *results: Tensor) -> tuple[Tensor, ...]:
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def _as_written(placeholder: fx.Node) -> str:
    return re.sub(r"^[LG]_|_$", "", str(placeholder.target)) or placeholder.name


def _class_of(module: nn.Module) -> str:
    return type(dynamo.original_of(module)).__name__


def _owner(inputs: Inputs) -> call.Model | None:
    """The parallel model whose weights are among the inputs. Dynamo uses one graph for many."""
    weights = {id(value) for value in inputs if isinstance(value, nn.Parameter)}
    models = call.models.items() if weights else ()
    return next(
        (m for root, m in models if not weights.isdisjoint(map(id, root.parameters()))), None
    )


def _has_rows(value: Any) -> bool:
    return isinstance(value, Share) and value._plain is None and value._spec.layout is not None


def _plain(value: Any) -> Any:
    return joined(value) if isinstance(value, Share) else value


def _max_rows() -> int | None:
    return world.call.max_rows if world.call else None


def _tensors(inputs: Inputs) -> list[Any]:
    return [v if _has_rows(v) else _plain(v) for v in inputs if isinstance(v, Tensor)]


def _signature(value: Any) -> Hashable:
    """What may differ between calls that pass dynamo's guards."""
    if not isinstance(value, Tensor):
        return value
    return value._spec if _has_rows(value) else (value.shape, value.stride())  # type: ignore[attr-defined]


def _look_alike(value: Any) -> Any:
    if not isinstance(value, Share):
        return value
    if not _has_rows(value):
        return aten.blank_like(value)
    is_dense = tracker.is_dense(value.shape, value.stride())
    return aten.blank_like(value, value.stride() if is_dense else contiguous_strides(value.shape))
