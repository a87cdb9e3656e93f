"""Installs a patch, once its module is imported and what it replaces has been checked."""

import inspect
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial, reduce, update_wrapper, wraps
from types import FunctionType, ModuleType
from typing import Any

from abreast._compat.checks import UnknownVersion, expect_parameters
from abreast._compat.cpython import set_on_builtin_type
from abreast._compat.imports import after_import

Handler = Callable[..., Any]
"""Is given the plain function, and then the call's arguments."""

_IMMUTABLE_TYPE = 1 << 8


@dataclass(frozen=True)
class Patch:
    owner: str
    """A module, or `module:Class`."""
    names: str
    """`*` stands for all of a class's public methods."""
    takes: str = ""
    """Their parameters, where the replacement relies on those. `...` stands for any more."""
    also: str = ""
    """Other places that keep the same function, each as `module:name`."""
    if_there: bool = False
    """Whether some versions have no such name, and so need no patch."""
    is_optional: bool = False
    """Whether a run goes on if it doesn't fit."""

    def check(self) -> None:
        """Raises unless it fits its module, which has been imported, whoever has wrapped that."""
        for _, _, plain in self._targets(sys.modules[self._module]):
            if self.takes:
                expect_parameters(plain, self.takes)

    def replace(self, make: Callable[[Any], Any]) -> None:
        """Puts `make(what is there)` in each name's place."""
        after_import(self._module, partial(self._install, lambda _, plain: make(plain)))

    def put(self, value: Any) -> None:
        self.replace(lambda _: value)

    def around(self, handler: Handler) -> None:
        """Has `handler` make each call of a module's functions or of a class's methods."""
        after_import(self._module, partial(self._install, partial(_stand_in, handler)))

    @property
    def _module(self) -> str:
        return self.owner.partition(":")[0]

    def _targets(self, module: ModuleType) -> Iterator[tuple[Any, str, Any]]:
        try:
            owner = reduce(getattr, self.owner.split(":")[1:], module)
            names = _public_methods(owner) if self.names == "*" else self.names.split()
            found = [
                (owner, name, getattr(owner, name))
                for name in names
                if not self.if_there or hasattr(owner, name)
            ]
        except AttributeError as error:
            raise UnknownVersion(f"`{self.owner}` has no `{error.name}` to patch") from error
        for target in found:
            # What another library has wrapped may call its parameters anything.
            home = getattr(inspect.unwrap(target[2]), "__module__", "") if self.takes else None
            if home and home.partition(".")[0] == self._module.partition(".")[0]:
                expect_parameters(target[2], self.takes)
            yield target

    def _install(self, make: Callable[[Any, Any], Any], module: ModuleType) -> None:
        try:
            targets = list(self._targets(module))
        except UnknownVersion as error:
            if not self.is_optional:
                raise
            if "-packages/" in (module.__file__ or ""):  # Else the script's own has that name.
                warnings.warn(
                    f"abreast doesn't know this version of {self._module} ({error.cause}), so "
                    "every worker will act through it; put such calls in `abreast.once`",
                    stacklevel=1,
                )
            return
        for owner, name, plain in targets:
            new = make(owner, plain)
            is_builtin = isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE
            (set_on_builtin_type if is_builtin else setattr)(owner, name, new)
            for other, _, alias in (place.partition(":") for place in self.also.split()):
                after_import(other, partial(_follow, alias, new))


@dataclass
class Purpose:
    """The patches that serve one end."""

    when: str
    why: str
    is_optional: bool = False
    patches: list[Patch] = field(default_factory=list)

    def __call__(self, owner: str, names: str, takes: str = "", **more: Any) -> Patch:
        self.patches.append(Patch(owner, names, takes, is_optional=self.is_optional, **more))
        return self.patches[-1]


class StandIn:
    """For a built-in function, which does not become a method where a class keeps it."""

    def __init__(self, plain: Any, handler: Handler) -> None:
        update_wrapper(self, plain)
        self._plain, self._handler = plain, handler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._handler(self._plain, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._plain.__name__


def _stand_in(handler: Handler, owner: Any, plain: Any) -> Any:
    @wraps(plain)
    def function(*args: Any, **kwargs: Any) -> Any:
        return handler(plain, *args, **kwargs)

    if isinstance(owner, type) or isinstance(plain, FunctionType):
        return function
    stand_in = StandIn(plain, handler)
    stand_in.__module__ = owner.__name__
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if plain in able:
            able.add(stand_in)
    return stand_in


def _public_methods(kind: Any) -> list[str]:
    return [name for name, v in vars(kind).items() if inspect.isfunction(v) and name[0] != "_"]


def _follow(name: str, value: Any, module: ModuleType) -> None:
    setattr(module, name, value)
