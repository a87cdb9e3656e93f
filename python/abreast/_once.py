"""`abreast.once`."""

from collections.abc import Callable
from multiprocessing import parent_process
from typing import ParamSpec, TypeVar

from abreast._cluster import enlist
from abreast._errors import AbreastError
from abreast._runtime.place import alone, is_alone, rank, workers
from abreast._transport import connect, pickles
from abreast._transport.outcome import Outcome, first_problem

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def once(
    fn: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Calls `fn(*args, **kwargs)` on the lead alone, and gives every worker what came of it.

    The other workers wait, however long it takes. Then each gets a copy of the result, or raises
    the same exception, and takes over the lead's states of the torch, NumPy and `random`
    generators. `fn` must change nothing else that the script goes on to use: return it instead.
    Under plain `python` this is an ordinary call.

        path = abreast.once(download, url)

    Raises:
        AbreastError: The result can't be pickled, or this is a child process, such as a loader's.
    """
    if not callable(fn):
        raise TypeError(
            f"abreast.once needs a function, but got {type(fn).__name__}; "
            "write `abreast.once(fn, x)`, not `abreast.once(fn(x))`"
        )
    enlist()
    if workers() == 1 or is_alone():
        with alone():
            return fn(*args, **kwargs)
    if parent_process() is not None:
        raise AbreastError(
            "abreast.once was called in a child process, such as a loader's, which cannot reach "
            "the other workers; call it in the script itself, before the child starts"
        )

    from abreast._engine import join_held

    transport = connect()
    tag = f"abreast.once({getattr(fn, '__name__', type(fn).__name__)})"
    # Until all are here, some may still be looking at what `fn` is about to change.
    transport.barrier(tag)
    join_held()

    outcome, message, problem = Outcome(), b"", ""
    if rank() == 0:
        with alone():
            outcome = Outcome.of(lambda: fn(*args, **kwargs))
        try:
            message = _encode(outcome)
        except Exception as error:
            problem = (
                f"its result, of type {type(outcome.value).__name__}, can't be pickled ({error})"
            )
    message = transport.exchange(message, f"the result of {tag}")[0]
    if rank() > 0 and message:
        try:
            outcome = _decode(message)
        except Exception as error:
            problem = f"worker {rank()} can't unpickle its result ({error!r})"
    if problem := first_problem(transport, problem, f"the end of {tag}"):
        raise AbreastError(
            f"{tag} ran, but {problem}; return plain data such as a path or a tensor, "
            "and keep open files and connections inside the function"
        )
    return outcome.result()


def _encode(outcome: Outcome) -> bytes:
    from abreast._values.generators import states_of_process

    with alone():
        return pickles.dumps((outcome, states_of_process()))


def _decode(message: bytes) -> Outcome:
    from abreast._values.generators import set_states_of_process

    outcome, states = pickles.loads(message)
    set_states_of_process(states)
    return outcome
