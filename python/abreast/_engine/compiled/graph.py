"""One of dynamo's graphs, and the choice among the three ways to run it.

Best is rewritten for this worker's rows, and compiled. Failing that, it runs uncompiled on shares.
Where that would change the result, it runs compiled and whole, as in the plain script.
"""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import ref

import sympy
import torch
from torch import Tensor, fx, nn
from torch.autograd import Function

from abreast._compat import compiler, dynamo
from abreast._compat.modules import original_of
from abreast._engine import peers
from abreast._engine.compiled import collectives, cutting, draws, program, tracing
from abreast._engine.compiled.axes import size_of, sizes_of
from abreast._engine.compiled.program import Manner, Program, Unfit
from abreast._engine.compiled.rows import Bound
from abreast._engine.module import boundary, call
from abreast._engine.module.marks import unmarked
from abreast._engine.ops.kernels.draws import generator_of, own_stream
from abreast._engine.tensor.joining import joined
from abreast._engine.tensor.layout import Layout
from abreast._engine.tensor.share import Share
from abreast._engine.world import world
from abreast._runtime.place import is_alone, workers
from abreast._runtime.report import note, script_line

Inputs = Sequence[Any]
Way = Callable[[Inputs], Sequence[Any]]

_MOST_WAYS = 1024
_EAGERS, _INDUCTORS, _UNKNOWN = "eager code's", "Inductor's", "unknown"


def _divides() -> bool:
    """Whether any batch is divided, among workers or into chunks."""
    return workers() > 1 or any(model.max_rows for model in call.models.values())


def compile_graph(given: dynamo.Given) -> Callable[..., Sequence[Any]]:
    module, has_layers = cutting.with_cuts(given.gm)
    if not (given.has_subclass or (has_layers and _divides())):
        return given.compile_plainly()
    return Graph(given, module, has_layers).run


class Graph:
    def __init__(self, given: dynamo.Given, module: fx.GraphModule, has_layers: bool) -> None:
        placeholders = given.gm.graph.find_nodes(op="placeholder")
        self.names = [*map(_as_written, placeholders)]
        self.module, self.has_layers = module, has_layers
        self.backend, self.meta = given.backend, dynamo.identity_of(given.gm)
        self.place = f"the compiled code at {script_line()}"
        self.ways: dict[Hashable, Way] = {}
        self.whole_ways: dict[Hashable, Way] = {}
        self.programs: dict[Hashable, list[Program]] = {}
        self.orphan = call.Model(ref(nn.Module()), {}, (), None)
        """Stands for the model in a graph that only computes with its results, such as a loss."""
        self.unnamed = call.Model(self.orphan.root, {}, (), None)
        """And for one that is called nowhere but in compiled code."""

        self.draws = _draws_of(given.backend)
        self.is_eager = dynamo.name_of(given.backend) == "eager"
        self.traced: tracing.Traced | None = None
        self.why_untraced = ""
        self.symbols: dict[sympy.Symbol, Callable[[Inputs], int]] = {}
        if not self.is_eager:
            self._trace([*map(compiler.is_static, placeholders)], given.examples)
        self.plain: Callable[..., Sequence[Any]] | None = None
        """Made only for a graph that can't be rewritten, since it might never run."""
        if self.traced is None or self.traced.obstacle or self._has_unknown_draws():
            self.plain = given.compile_plainly()
            self.is_eager |= getattr(self.plain, "__self__", self.plain) is given.gm
        if not self.is_eager:
            cutting.draw_as_aot_does(self.module)

    def _trace(self, are_static: Sequence[bool], examples: Inputs) -> None:
        decompositions = {}
        try:
            if self.draws == _INDUCTORS:
                decompositions = compiler.inductors_draws()
                compiler.draw_only_the_rows(collectives.drawn_rows)
            self.traced = tracing.trace(self.module, are_static, examples, decompositions)
        except dynamo.StartAgain:
            raise
        except NotImplementedError as reason:
            self.why_untraced = str(reason).partition("\n")[0]
        except Exception as error:
            self.why_untraced = f"its operations can't be listed ({_first_line(error)})"
        else:
            self.symbols = _readers_of_symbols(self.traced)

    def _has_unknown_draws(self) -> bool:
        return self.draws == _UNKNOWN and bool(self.traced and self.traced.first_draw)

    def run(self, *inputs: Any) -> Sequence[Any]:
        with unmarked():
            return self._run(inputs)

    def _run(self, inputs: Inputs) -> Sequence[Any]:
        has_rows = any(map(_layout_of, inputs))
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

    def _numbers(self, inputs: Inputs) -> dict[sympy.Symbol, int]:
        return {symbol: read(inputs) for symbol, read in self.symbols.items()}

    def _run_split(self, name: str, inputs: Inputs) -> Sequence[Any]:
        numbers, layouts = self._numbers(inputs), [*map(_layout_of, inputs)]
        key = world.speeds, _max_rows(), *numbers.values(), *layouts
        if (way := self.ways.get(key)) is None:
            way = _remember(self.ways, key, self._choose(name, inputs, numbers, layouts))
        return way(inputs)

    def _choose(
        self, name: str, inputs: Inputs, numbers: compiler.Numbers, layouts: list[Layout | None]
    ) -> Way:
        if self.is_eager:
            return self._uncompiled(name, "its backend is `eager`")
        if self.traced is None:
            return self._whole(name, self.why_untraced)
        if self._has_unknown_draws() and not world.independent_draws:
            return self._whole_for_its_draws(name)
        if _max_rows() or any(layout and layout.chunks > 1 for layout in layouts):
            return self._uncompiled(name, "`max_rows` replays its operations one by one")
        if self.traced.obstacle:
            return self._uncompiled(name, self.traced.obstacle)
        try:
            bound = self._bind(name, inputs, numbers, layouts)
        except Unfit as reason:
            return self._uncompiled(name, str(reason))
        if not bound.program.axes:
            if any(layouts) or bound.program.too_few:
                return self._uncompiled(name, "the batch has fewer rows than there are workers")
            return self._run_whole  # A single row, say, which there is no dividing.

        failure = ""
        try:
            if not bound.find_compiled():
                bound.compile(self.backend, self.meta)
        except Exception as error:
            failure = _first_line(error)
        if failed := max(peers.exchange(failure.encode(errors="replace"), f"compiling {name}")):
            return self._uncompiled(name, f"it can't be compiled for a share ({failed.decode()})")
        joins = ", ".join(bound.program.joins)
        note(
            f"{name} is split, and runs compiled on each worker's rows"
            + (f"; it joins them for {joins}" if joins else "")
        )
        return bound.split

    def _bind(
        self, name: str, inputs: Inputs, numbers: compiler.Numbers, layouts: list[Layout | None]
    ) -> Bound:
        traced, manner = self.traced, Manner(True, self.draws == _INDUCTORS)
        assert traced
        fused = draws.fused_dropout(traced, manner.draws_as_inductor)
        if fused and not (manner.draws_as_inductor or world.independent_draws):
            raise Unfit("a fused attention kernel draws for the whole batch")
        is_apart = fused or (world.independent_draws and not manner.draws_as_inductor)
        if is_apart and (device := draws.device_of_all(traced)):
            try:
                bound = self._bound(replace(manner, has_own_stream=True), inputs, numbers, layouts)
            except Unfit:
                if fused or self.draws == _UNKNOWN:
                    raise
            else:
                bound.around = partial(own_stream, generator_of(device))
                if not world.independent_draws:
                    note(
                        f"{name} has dropout inside a fused attention kernel, so its draws are the "
                        "plain script's in distribution only, as with `--draws independent`"
                    )
                return bound
        elif fused or self._has_unknown_draws():
            raise Unfit("it draws on several devices")
        return self._bound(manner, inputs, numbers, layouts)

    def _bound(
        self,
        manner: Manner,
        inputs: Inputs,
        numbers: compiler.Numbers,
        layouts: Sequence[Layout | None],
    ) -> Bound:
        """One program serves all sizes, unless the rows arrive in a way that is new to it."""
        assert self.traced
        known = self.programs.setdefault((manner, manner.is_split and world.speeds), [])
        found = next((each for each in known if each.fits(numbers, layouts)), None)
        if found is None:
            if len(known) >= dynamo.recompile_limit():
                raise Unfit("it has been compiled for too many shapes already")
            known.append(found := program.write(self.traced, manner, inputs, numbers, layouts))
        return Bound(self.traced, found, numbers, layouts)

    def _uncompiled(self, name: str, reason: str) -> Way:
        if opaque := tracing.first_operator(self.module):
            return self._whole(name, f"{reason}, and a share can't be taken through `{opaque}`")
        has_own_draws = self.traced and self.traced.first_draw and self.draws != _EAGERS
        if has_own_draws and not (self.is_eager or world.independent_draws):
            return self._whole_for_its_draws(name, f"{reason}, and ")
        note(f"{name} is split, and runs uncompiled, because {reason}")
        return self._run_on_shares

    def _whole_for_its_draws(self, name: str, also: str = "") -> Way:
        assert self.traced
        reason = f"its backend has random draws of its own (`{self.traced.first_draw}`)"
        return self._whole(name, also + reason, "`--draws independent`")

    def _whole(self, name: str, reason: str, remedy: str = "leaving it uncompiled") -> Way:
        note(f"{name} runs compiled and whole, because {reason}; {remedy} would let it split")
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
        inputs = [joined(value) if isinstance(value, Share) else value for value in inputs]
        if self.plain:
            return self.plain(*inputs)
        numbers = self._numbers(inputs)
        if (way := self.whole_ways.get(key := (*numbers.values(),))) is None:
            manner = Manner(False, self.draws == _INDUCTORS)
            bound = self._bound(manner, inputs, numbers, [None] * len(inputs))
            if not bound.find_compiled():
                bound.compile(self.backend, self.meta)
            way = _remember(self.whole_ways, key, bound.whole)
        return way(inputs)


def _remember(ways: dict[Hashable, Way], key: Hashable, way: Way) -> Way:
    if len(ways) >= _MOST_WAYS:
        del ways[next(iter(ways))]
    ways[key] = way
    return way


def _draws_of(backend: Any) -> str:
    """Whose numbers its graphs draw."""
    name = dynamo.name_of(backend)
    if name == "inductor":
        return _EAGERS if dynamo.option_of(backend, "fallback_random") else _INDUCTORS
    return _EAGERS if name in ("eager", "aot_eager") else _UNKNOWN


def _readers_of_symbols(traced: tracing.Traced) -> dict[sympy.Symbol, Callable[[Inputs], int]]:
    """How to tell from the inputs what each size stands for that may vary."""
    readers: dict[sympy.Symbol, Callable[[Inputs], int]] = {}
    for index, node in enumerate(traced.inputs):
        if isinstance(like := node.meta["val"], torch.SymInt):
            readers[size_of(like)] = partial(_read, index, None)
        elif isinstance(like, Tensor):
            for place, size in enumerate(sizes_of([*like.shape, *like.stride()])):
                readers.setdefault(size, partial(_read, index, place))
    return {symbol: reader for symbol, reader in readers.items() if symbol.is_Symbol}


def _read(index: int, place: int | None, inputs: Inputs) -> int:
    value = inputs[index]
    return value if place is None else (*value.shape, *value.stride())[place]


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
    return type(original_of(module)).__name__


def _owner(inputs: Inputs) -> call.Model | None:
    """The parallel model whose weights are among the inputs. Dynamo uses one graph for many."""
    weights = {id(value) for value in inputs if isinstance(value, nn.Parameter)}
    models = call.models.items() if weights else ()
    return next(
        (m for root, m in models if not weights.isdisjoint(map(id, root.parameters()))), None
    )


def _layout_of(value: Any) -> Layout | None:
    return value._spec.layout if isinstance(value, Share) and value._plain is None else None


def _max_rows() -> int | None:
    return world.call.max_rows if world.call else None
