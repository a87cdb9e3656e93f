"""Runs a script or a module so that it sees what it would under `python`."""

import builtins
import os
import pkgutil
import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder, SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from types import ModuleType

from abreast._compat.cpython import run_as_main

# Python clears a module that nothing refers to, and the bootstrap's first frame runs in this one.
_bootstrap = sys.modules["__main__"]


@dataclass(frozen=True)
class Program:
    name: str
    args: list[str]
    is_module: bool

    @classmethod
    def from_words(cls, words: list[str]) -> "Program":
        """Reads `SCRIPT [ARGS]` or `-m MODULE [ARGS]`."""
        if words[0] == "-m":
            return cls(words[1], words[2:], is_module=True)
        return cls(words[0], words[1:], is_module=False)

    def take_over_paths(self) -> None:
        """Sets `sys.argv` and the first entry of `sys.path`."""
        sys.argv[:] = ["-m" if self.is_module else self.name, *self.args]
        if self._is_archive():
            sys.path.insert(0, self._absolute())
        elif not getattr(sys.flags, "safe_path", False):
            folder = Path.cwd() if self.is_module else Path(self.name).resolve().parent
            sys.path.insert(0, str(folder))

    def source_files(self) -> list[Path]:
        """The files that will run first, in order, found without running any."""
        if not self.is_module:
            return [Path(self.name, "__main__.py") if self._is_archive() else Path(self.name)]
        files, search = [], sys.path
        for part in [*self.name.split("."), "__main__"]:
            spec = PathFinder.find_spec(part, search)
            if spec is None:
                break
            files += [Path(spec.origin)] if spec.origin else []
            # A namespace package's own list would look for a parent, which is not imported yet.
            locations = spec.submodule_search_locations
            search = [] if locations is None else list(locations)
        return files

    def run(self) -> None:
        sys.orig_argv = [sys.executable, *["-m"] * self.is_module, self.name, *self.args]
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__builtins__=builtins)
        if sys.version_info < (3, 14):
            vars(main).update(__annotations__={})
        if self.is_module or self._is_archive():
            # The interpreter calls this same function. Unlike `run_module`, it leaves `__main__`
            # in place, where pickle and exit handlers look for it.
            name = self.name if self.is_module else "__main__"
            run_as_main(name, self.is_module)
            return
        path = self._absolute()
        if path.endswith(".ipynb"):
            from abreast._commands.notebook.shell import run_file

            return run_file(Path(path))
        vars(main).update(__file__=path)
        if sys.version_info < (3, 15):
            vars(main).update(__cached__=None)
        if path.endswith(".pyc"):
            main.__loader__ = loader = SourcelessFileLoader("__main__", path)
            exec(loader.get_code("__main__") or "", vars(main))
        else:
            main.__loader__ = SourceFileLoader("__main__", path)
            exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))

    def _absolute(self) -> str:
        return os.path.join(Path.cwd(), self.name)  # noqa: PTH118 - Python keeps a `./` too.

    def _is_archive(self) -> bool:
        """Whether it is a folder or a zip file, with a `__main__.py` inside."""
        return not self.is_module and pkgutil.get_importer(self._absolute()) is not None
