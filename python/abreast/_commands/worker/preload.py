"""Imports torch before the workers are forked, if the script could not tell the difference.

Libraries read their settings as they load, and some scripts prepare those first. So the script and
the project's own modules are read, in the order in which they would run, up to the first import of
torch. If anything before it could matter, each worker imports torch for itself.
"""

import ast
import gc
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from enum import Enum, auto
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from abreast._compat.imports import DYNAMO

_SWITCH = "ABREAST_PRELOAD"
_MOST_FILES = 100

_NEEDS_TORCH = {"torch", "torchvision", "torchaudio", "timm", "lightning", "pytorch_lightning"}
_INDIFFERENT = sys.stdlib_module_names | {
    *("abreast", "numpy", "scipy", "pandas", "sklearn", "matplotlib", "PIL", "cv2", "h5py"),
    *("tqdm", "rich", "yaml", "click", "typer", "einops", "wandb", "hydra", "omegaconf"),
}
_PREPARATIONS = {
    *("environ", "environb", "putenv", "unsetenv", "sched_setaffinity", "setdlopenflags"),
    *("CDLL", "LoadLibrary", "addsitedir", "import_module", "__import__", "run_path", "exec"),
}
_IMPORT_SETTINGS = {"path", "modules", "meta_path"}


class Sign(Enum):
    """What a piece of source shows."""

    TORCH = auto()
    TORCH_SOMETIME = auto()
    """An import inside a function or a branch, which may come after anything else."""
    TORCHVISION = auto()
    OPTIMIZER = auto()
    PARALLEL = auto()
    PREPARATION = auto()
    UNKNOWN_LIBRARY = auto()


def import_torch(files: list[Path]) -> None:
    """Imports what pays, given the program's first `files`. Starts afresh if that goes wrong."""
    if os.environ.get(_SWITCH) == "0" or os.environ["ABREAST_WORKERS"] == "1":
        return
    try:
        modules = early_imports(files, Path(sys.path[0]))
    except (OSError, RecursionError):
        return
    if os.environ.get("ABREAST_DEVICE") != "cpu":
        # Others may ask whether there is a GPU, and that makes CUDA useless in a forked process.
        modules = modules[:1]
    if not modules or find_spec("torch") is None:
        return
    gc.disable()  # Nearly all that an import makes lives on, so looking for garbage is wasted.
    try:
        for module in modules:
            import_module(module)
        can_fork = threading.active_count() == 1 and not sys.modules["torch"].cuda.is_initialized()
    except Exception:
        can_fork = False  # The script will meet the same error, at its own line.
    finally:
        gc.freeze()
        gc.enable()
    if not can_fork:
        os.execve(sys.executable, sys.orig_argv, {**os.environ, _SWITCH: "0"})


def early_imports(files: list[Path], project: Path) -> list[str]:
    """The modules that can be imported before a program, whose own modules are under `project`."""
    reader = _Reader(project)
    signs = [sign for file in files for sign in reader.read(file)]
    before = signs[: signs.index(Sign.TORCH)] if Sign.TORCH in signs else signs
    if Sign.TORCH not in signs and Sign.TORCH_SOMETIME not in signs:
        return []
    if Sign.PREPARATION in before or Sign.UNKNOWN_LIBRARY in before:
        return []
    if Sign.PREPARATION in signs:
        return ["torch"]
    # Torch imports the first two when they are first needed, and each takes a second or more.
    extras = {
        Sign.OPTIMIZER: DYNAMO,
        Sign.PARALLEL: "torch.distributed.tensor",
        Sign.TORCHVISION: "torchvision",
    }
    return ["torch", *(module for sign, module in extras.items() if sign in signs)]


class _Reader:
    def __init__(self, project: Path) -> None:
        self._project = project
        self._seen: set[Path] = set()

    def read(self, file: Path) -> Iterator[Sign]:
        if file in self._seen:
            return
        self._seen.add(file)
        try:
            # A warning about the source is for when it is compiled to run.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(file.read_bytes()) if len(self._seen) <= _MOST_FILES else None
        except (OSError, SyntaxError, ValueError, RecursionError):
            tree = None
        if tree is None:
            yield Sign.PREPARATION
            return
        for statement in tree.body:
            is_import = isinstance(statement, ast.Import | ast.ImportFrom)
            for sign in (sign for node in _walk(statement) for sign in self._signs(node, file)):
                yield Sign.TORCH_SOMETIME if sign is Sign.TORCH and not is_import else sign

    def _signs(self, node: ast.AST, file: Path) -> Iterator[Sign]:
        match node:
            case ast.Import(names=names):
                for name in names:
                    yield from self._imported(name.name, self._project)
            case ast.ImportFrom(module=module, names=names, level=level):
                root = file.absolute().joinpath(*[".."] * level) if level else self._project
                for name in names:
                    yield from self._signs(ast.Name(name.name), file)
                    dotted = f"{module}.{name.name}" if module else name.name
                    yield from self._imported(dotted, Path(os.path.normpath(root)), bool(level))
            case ast.Attribute(value=ast.Name(id="sys"), attr=name) if name in _IMPORT_SETTINGS:
                yield Sign.PREPARATION
            case ast.Attribute(attr=name) | ast.Name(id=name) if name in _PREPARATIONS:
                yield Sign.PREPARATION
            case ast.Attribute(attr="optim") | ast.Name(id="optim"):
                yield Sign.OPTIMIZER
            case ast.Attribute(attr="parallel") | ast.Name(id="parallel"):
                yield Sign.PARALLEL

    def _imported(self, dotted: str, root: Path, is_relative: bool = False) -> Iterator[Sign]:
        parts = dotted.split(".")
        paths = [root.joinpath(*parts[:end]) for end in range(1, len(parts) + 1)]
        candidates = [f for path in paths for f in (path / "__init__.py", Path(f"{path}.py"))]
        own = [file for file in candidates if file.is_file()]
        for file in own:
            yield from self.read(file)
        if own or is_relative or parts[0] in _INDIFFERENT:
            return
        yield Sign.TORCH if parts[0] in _NEEDS_TORCH else Sign.UNKNOWN_LIBRARY
        if parts[0] == "torchvision":
            yield Sign.TORCHVISION
        if parts[:2] == ["torch", "optim"]:
            yield Sign.OPTIMIZER


def _walk(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, without a mapping that is only looked into, as in `os.environ.get(...)`."""
    yield node
    match node:
        case ast.Attribute(value=looked_into, attr="get" | "copy" | "items" | "keys"):
            pass
        case ast.Subscript(value=looked_into, ctx=ast.Load()):
            pass
        case ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[looked_into]):
            pass
        case _:
            looked_into = ast.Constant(None)
    for child in ast.iter_child_nodes(node):
        if child is not looked_into or not isinstance(child, ast.Attribute | ast.Name):
            yield from _walk(child)
