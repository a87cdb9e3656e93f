"""Says clearly when a version of torch or Python lacks something that abreast relies on."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from abreast._errors import AbreastError
from abreast._native import __version__


class UnknownVersion(AbreastError, ImportError):
    """The cause is a private name that has gone, or a patched function that has changed."""

    def __init__(self, cause: str) -> None:
        torch = getattr(sys.modules.get("torch"), "__version__", None)
        versions = f"torch {torch} on " * bool(torch) + f"Python {sys.version.split()[0]}"
        super().__init__(
            f"abreast {__version__} cannot work with {versions}\n  cause: {cause}\n"
            "hint: upgrade abreast, or install one of the versions that it is tested on"
        )
        self.cause = cause


@contextmanager
def relied_on() -> Iterator[None]:
    """Around the look-ups of private names."""
    try:
        yield
    except UnknownVersion:
        raise
    except (ImportError, AttributeError, KeyError) as error:
        raise UnknownVersion(f"a private name has gone ({error!r})") from error


def expect_members(kind: type, names: str) -> None:
    """Raises unless the class has each of `names`, or its methods use it on their instances."""
    for name in names.split():
        if not (hasattr(kind, name) or name in _used_by(kind)):
            raise UnknownVersion(f"`{kind.__qualname__}` has no `{name}`")


def _used_by(kind: type) -> Iterator[object]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    for method in filter(inspect.isfunction, members):
        code = getattr(inspect.unwrap(method), "__code__", method.__code__)
        yield from (*code.co_names, *code.co_consts)


def expect_parameters(function: Any, names: str) -> None:
    """Raises unless it takes `names`, which may end with `...` for any more."""
    found, expected = list(inspect.signature(function).parameters), names.rstrip(".").split()
    if (found[: len(expected)] if names.endswith("...") else found) != expected:
        raise UnknownVersion(f"`{function.__qualname__}` takes ({', '.join(found)})")
