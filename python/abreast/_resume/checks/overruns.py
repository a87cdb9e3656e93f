"""Finds counts that start again and so make a loop run too long, which may show only at its end.

A receipt seldom reaches that far. So the limits in the script's own `for` statements are saved, and
a resumed run warns once a loop is sure to overrun.
"""

import ast
import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from abreast._errors import CheckpointError
from abreast._resume import generators
from abreast._resume.checks import WRAP_IT, warn
from abreast._resume.checks.passes import Passes
from abreast._resume.source import called, has, statements_around
from abreast._runtime.report import describe, script_frame, script_frames, script_line

Limits = dict[str, tuple[list[int], int | None]]
"""For each loop with a limit: its range, and the value of its variable if that is the count."""

_ARITHMETIC = (ast.Constant, ast.Name, ast.Attribute, ast.Subscript, ast.BinOp, ast.UnaryOp)
_ARITHMETIC += (ast.operator, ast.unaryop, ast.Load)  # type: ignore[assignment]
_USE_EPOCHS = "write `for epoch in run.epochs(n)`, with the run that `abreast.resume` returns"


class _Loop(NamedTuple):
    frame: FrameType
    statement: ast.For
    arguments: list[ast.expr]
    is_range: bool

    @property
    def key(self) -> str:
        return f"for {ast.unparse(self.statement.target)} in {ast.unparse(self.statement.iter)}"

    def __str__(self) -> str:
        return f"{describe(self.frame).partition(':')[0]}:{self.statement.lineno} `{self.key}`"


class Overruns:
    def __init__(self, restored: list[object], frame: FrameType | None) -> None:
        """`restored` are the objects that know where the run is."""
        self._restored = {id(each) for each in restored}
        self._outside: set[tuple[Any, int]] = set()
        self._outside = {(frame.f_code, node.lineno) for frame, node in self._statements()}
        self._set_up = {name: id(value) for name, value in generators.variables(frame).items()}
        self._behind: dict[str, tuple[int, int]] = {}
        """For each loop that has started again: by how much, and its count at the last batch."""
        self._reader: FrameType | None = None
        self._resumed_at = 0
        self._tested: dict[str, tuple[int, int]] = {}
        self.passes = Passes()

    def _statements(self) -> Iterator[tuple[FrameType, ast.For | ast.While]]:
        for frame in script_frames():
            for node in statements_around(frame):
                is_inside = (frame.f_code, vars(node)["lineno"]) not in self._outside
                if is_inside and isinstance(node, ast.For | ast.While):
                    yield frame, node

    def _loops(self) -> Iterator[_Loop]:
        for frame, node in self._statements():
            if type(node) is ast.For and (limit := _limit(node.iter)):
                yield _Loop(frame, node, *limit)

    def _range(self, loop: _Loop, variables: dict[str, Any]) -> range | None:
        """None if it is worked out from restored state, or can't be without running code."""
        nodes = [node for argument in loop.arguments for node in ast.walk(argument)]
        if not all(isinstance(n, _ARITHMETIC) or called(n) in ("len", "int") for n in nodes):
            return None

        def value(node: Any) -> Any:
            return eval(compile(ast.Expression(node), "<limit>", "eval"), variables)

        try:
            named = (node for node in nodes if isinstance(node, ast.Name | ast.Attribute))
            if any(id(value(node)) in self._restored for node in named):
                return None
            return range(*map(value, loop.arguments))
        except Exception:
            return None

    def _limits(self) -> Iterator[tuple[_Loop, range, int | None]]:
        for loop in self._loops():
            variables = generators.variables(loop.frame)
            if (span := self._range(loop, variables)) and span.step > 0 and span.stop < 2**63:
                at = variables.get(getattr(loop.statement.target, "id", ""))
                if not loop.is_range or type(at) is int:  # An inner loop may use `_` too.
                    yield loop, span, at if loop.is_range else None

    def limits(self) -> Limits:
        found: Limits = {
            loop.key: ([s.start, s.stop, s.step], at) for loop, s, at in self._limits()
        }
        return found | {key: ([], value) for key, value in self._conditions().items()}

    def _conditions(self) -> dict[str, int]:
        """The counts that `while` loops test."""
        found = {}
        for frame, node in self._statements():
            if type(node) is ast.While and not _is_generator(frame):
                for name in (each.id for each in ast.walk(node.test) if type(each) is ast.Name):
                    if type(value := generators.variables(frame).get(name)) is int:
                        found[f"`while {ast.unparse(node.test)}` tests `{name}`"] = value
        return found

    def refuse_epochs_from_zero(self) -> None:
        """At a save without `run.epochs`: raises if a loop over passes is sure to start again."""
        inside: list[ast.AST] = []
        for frame in script_frames():
            inside += statements_around(frame)
            loops = [loop for loop in self._loops() if loop.frame is frame and loop.is_range]
            for loop in loops:
                variables = generators.variables(frame)
                names = [n.id for a in loop.arguments for n in ast.walk(a) if type(n) is ast.Name]
                is_fixed = all(id(variables.get(n)) == self._set_up.get(n, id(None)) for n in names)
                span = self._range(loop, variables)
                if is_fixed and span and span[1:] and not any(map(_may_end_early, inside)):
                    raise CheckpointError(
                        f"cannot save a checkpoint inside {loop}\n"
                        "  cause: that loop would start again from zero, so a resumed run would "
                        f"train for too long\nhint: {_USE_EPOCHS}"
                    )

    def rejoin(self, saved: Limits, batches: int) -> None:
        self._resumed_at, self._reader = batches, None
        olds = {key: saved[key][1] or 0 for key in self._conditions() if key in saved}
        self._tested = {
            key: (now, olds[key])
            for key, now in self._conditions().items()
            if olds.get(key, now) > now
        }
        for loop, span, at in self._limits():
            old_span, was = saved.get(loop.key, (None, None))
            if old_span != [span.start, span.stop, span.step]:
                continue
            if at is None and batches:
                self._behind[loop.key] = batches, 0
            elif at is not None and was is not None and was > at:
                self._behind[loop.key] = was - at, at
                if not _may_end_early(loop.statement):
                    self._tell(loop, was - at)

    def begin_pass(self) -> None:
        """A limit on batches holds for one pass, unless one generator makes pass after pass."""
        if not self._behind:
            return
        frame = script_frame()
        if self._reader and (frame is not self._reader or not _is_generator(frame)):
            counted = {loop.key for loop in self._loops() if not loop.is_range}
            self._behind = {key: each for key, each in self._behind.items() if key not in counted}
        self._reader = frame

    def _check_conditions(self) -> None:
        """A count is judged when it changes, as the script may then set it from saved state."""
        for key, now in self._conditions().items():
            if key in self._tested and now != self._tested[key][0]:
                start, was = self._tested.pop(key)
                if now < was or now == was == start + 1:
                    warn(
                        f"{key}, which was {was} and has started again, so the loop runs too long\n"
                        f"  at {script_line()}\nhint: {_USE_EPOCHS}, or test `run.step`"
                    )

    def see_batch(self) -> None:
        if self._tested:
            self._check_conditions()
        if not self._behind:
            self._reader = None
            return
        for loop, span, at in self._limits():
            if loop.key not in self._behind:
                continue
            behind, last = self._behind.pop(loop.key)
            if last + behind >= len(span) if at is None else at + behind >= span.stop:
                self._tell(loop, behind)
            elif at is None or at >= last:
                self._behind[loop.key] = behind, last + 1 if at is None else at

    def _tell(self, loop: _Loop, behind: int) -> None:
        self._behind = {}
        self.passes.excuse()
        has_passes = has(ast.Module(loop.statement.body, []), ast.For) or not self._resumed_at
        warn(
            f"{loop} runs for longer than it would have without the stop\n"
            f"  cause: its own count starts again, {behind} behind\n"
            f"hint: {_USE_EPOCHS if loop.is_range and has_passes else WRAP_IT}"
        )

    def end_epoch(self) -> None:
        self._behind, self._tested = {}, {}


def _is_generator(frame: FrameType | None) -> bool:
    return bool(frame and frame.f_code.co_flags & inspect.CO_GENERATOR)


def _limit(iterable: ast.expr, is_alone: bool = True) -> tuple[list[ast.expr], bool] | None:
    """The arguments of the `range` that ends a loop, and whether its variable is that range's."""
    if not isinstance(iterable, ast.Call) or not iterable.args:
        return None
    name, arguments = called(iterable), iterable.args
    if name in ("range", "trange"):
        return arguments, is_alone
    if name == "islice" and len(arguments) == 2:
        return arguments[1:], False
    if name in ("tqdm", "track"):
        return _limit(arguments[0], is_alone)
    if name in ("enumerate", "zip"):
        return next(filter(None, (_limit(each, False) for each in arguments)), None)
    return None


def _may_end_early(statement: ast.AST) -> bool:
    """Whether something other than its own count could end a loop, or skip a part of it."""
    exits = (ast.Break, ast.Continue, ast.Return, ast.Raise, ast.Try, ast.While)
    if isinstance(statement, ast.If):
        return True
    calls = map(called, ast.walk(statement))
    return has(statement, *exits) or any(name in ("exit", "_exit", "suppress") for name in calls)
