"""Hands what came of one worker's call to the others, so that an `except` fires there too."""

import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from abreast._errors import AbreastError
from abreast._runtime.place import rank
from abreast._transport import Transport, pickles


def first_problem(link: Transport, problem: str, tag: str) -> str:
    """The first worker's problem, if any has one. After this, all have read their messages."""
    problems = link.exchange(problem.encode(errors="replace"), tag)
    return next((said.decode() for said in problems if said), "")


@dataclass
class Outcome:
    """What came of a call. It can be pickled whenever its value can, whatever the exception."""

    value: Any = None
    error: BaseException | None = None

    @staticmethod
    def of(call: Callable[[], Any]) -> "Outcome":
        try:
            return Outcome(call())
        except KeyboardInterrupt:
            raise  # Ctrl-C reaches the others by itself.
        except BaseException as error:
            return Outcome(error=error)

    def result(self) -> Any:
        if self.error is None:
            return self.value
        try:
            raise self.error
        finally:
            self.error = None  # Or a cycle through its traceback keeps loader processes alive.

    def __reduce__(self) -> tuple[Any, ...]:
        if self.error is None:
            return Outcome, (self.value,)
        if type(self.error) is StopIteration and not self.error.args:  # The end of a pass.
            return Outcome, (None, StopIteration())
        return _rebuild, _describe(self.error)


def _describe(error: BaseException) -> tuple[Any, ...]:
    """An exception in a form that always travels, though many can't be pickled as they are."""
    return (
        _pickled(error),
        [_name(kind) for kind in type(error).__mro__],
        _pickled(error.args) or pickles.dumps((str(error),)),
        {name: copy for name, value in vars(error).items() if (copy := _pickled(value))},
        f"raised on {f'worker {rank()}' if rank() else 'the lead'}:\n"
        + "".join(traceback.format_exception(error)),
    )


def _pickled(value: Any) -> bytes | None:
    try:
        pickles.loads(message := pickles.dumps(value))
    except Exception:
        return None
    return message


def _rebuild(
    whole: bytes | None, kinds: list[str], args: bytes, attributes: dict[str, bytes], trace: str
) -> Outcome:
    """The exception behind a description, with the traceback that it had as its cause."""
    if whole:
        error = pickles.loads(whole)
    else:
        # A class that this worker has not defined can't be named in its `except` either.
        known = {_name(kind): kind for kind in _subclasses(BaseException)}
        kind = next(known[name] for name in kinds if name in known)
        error = kind.__new__(kind)
        vars(error).update({name: pickles.loads(value) for name, value in attributes.items()})
    if not isinstance(error, OSError) or not whole:
        error.args = pickles.loads(args)  # Unpickling passed them through `__init__` again.
    error.__cause__ = AbreastError(trace)
    return Outcome(error=error)


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _subclasses(kind: type[BaseException]) -> Iterator[type[BaseException]]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _subclasses(subclass)
