"""Runs a function right after the script imports a module."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]

DYNAMO = "torch._dynamo"
"""The module that `torch.compile` and the first optimizer import."""

_waiting: dict[str, list[Action]] = {}


def after_import(name: str, action: Action) -> None:
    """Calls `action` with the module: now if it is imported, else before its import returns."""
    if name in sys.modules:
        return action(sys.modules[name])
    _waiting.setdefault(name, []).append(action)
    sys.meta_path[:] = [_FINDER, *(finder for finder in sys.meta_path if finder is not _FINDER)]


class _Finder:
    """Lets the finders after it find the module, and slips `_Loader` into what they found."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                # A folder that merely has the name, as `wandb/` does, has no loader.
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, name)  # type: ignore[assignment]
                return spec
        return None


_FINDER = _Finder()


class _Loader:
    def __init__(self, loader: Any, name: str) -> None:
        self._loader, self._name = loader, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ and module.__spec__.loader is self:  # type: ignore[comparison-overlap]
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        # If one raises, the import fails, and another try must run them all again.
        for action in _waiting.get(self._name, ()):
            action(module)
        _waiting.pop(self._name, None)
