"""Reads the statements that the script is in. Without its source, there are none."""

import ast
import dis
import inspect
import linecache
from functools import lru_cache
from types import FrameType

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def statements_around(frame: FrameType) -> tuple[ast.AST, ...]:
    """Those of the frame's own function that hold its line, the outermost first."""
    return _around(frame.f_code.co_filename, frame.f_lineno or 0)


def read_anew() -> None:
    """A process may run a script again after it has been edited."""
    linecache.checkcache()
    _around.cache_clear()


@lru_cache(1024)
def _around(file: str, line: int) -> tuple[ast.AST, ...]:
    found: list[ast.AST] = []
    node: ast.AST | None = _tree("".join(linecache.getlines(file)))
    while node := next((each for each in _statements_in(node) if _holds(each, line)), None):
        found = [] if isinstance(node, _SCOPES) else [*found, node]
    return tuple(found)


@lru_cache(32)
def _tree(text: str) -> ast.AST | None:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return None


def _statements_in(node: ast.AST | None) -> list[ast.AST]:
    children = ast.iter_child_nodes(node) if node else ()
    inner = (each.body if isinstance(each, ast.match_case) else [each] for each in children)
    return [
        each for some in inner for each in some if isinstance(each, ast.stmt | ast.ExceptHandler)
    ]


def _holds(node: ast.AST, line: int) -> bool:
    return bool(vars(node)["lineno"] <= line <= vars(node)["end_lineno"])


def called(node: ast.AST) -> str | None:
    """`islice` for `itertools.islice(...)`."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "id", None) or getattr(function, "attr", None)


def nearest_call(frame: FrameType, name: str) -> ast.Call | None:
    """The call of `name` in the head of the frame's loop, or else the last one above its line."""
    around, line = statements_around(frame), frame.f_lineno or 0
    if around and isinstance(around[-1], ast.For):
        line = around[-1].iter.end_lineno or line
    tree = _tree("".join(linecache.getlines(frame.f_code.co_filename)))
    calls = (node for node in (ast.walk(tree) if tree else ()) if isinstance(node, ast.Call))
    above = (call for call in calls if called(call) == name and call.lineno <= line)
    return max(above, key=lambda call: call.lineno, default=None)


def has(node: ast.AST, *kinds: type) -> bool:
    return any(isinstance(each, kinds) for each in ast.walk(node))


def loop_frame(frame: FrameType) -> FrameType:
    """The first frame from here outwards that is no generator, such as a progress bar."""
    while frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_back:
        frame = frame.f_back
    return frame


def identity(frame: FrameType) -> object:
    """Without keeping the frame's variables alive."""
    return id(frame), frame.f_code


def may_leave_loop(frame: FrameType) -> bool:
    """Whether the loop that `frame` is asking an item for can end before its iterator does."""
    around = statements_around(frame)
    loop = around[-1] if around else None
    return not isinstance(loop, ast.For) or has(loop, ast.Break, ast.Return)


def is_leaving_loop(frame: FrameType) -> bool:
    """Whether `frame` drops an iterator by `break` or `return`, and not for an exception.

    The iterator is told nothing but that it is closed, so the instruction must show it.
    """
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")
