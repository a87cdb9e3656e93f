"""The exceptions that a script can catch by type."""

from collections.abc import Sequence


class AbreastError(RuntimeError):
    """The base of every error that abreast raises about a run."""


class OutOfStep(AbreastError):
    """The workers no longer do the same thing, so the result would not be the plain script's."""

    tags: Sequence[str] = ()
    """What each worker was about to do, in rank order."""


class WorkerLost(AbreastError):
    """A worker ended while this one needed it."""


class CheckpointError(AbreastError):
    """A checkpoint cannot be saved or restored. Those already saved are as they were."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether torch could not allocate a tensor, on a device or on the host."""
    is_torchs = isinstance(error, RuntimeError)
    return is_torchs and (
        type(error).__name__ == "OutOfMemoryError" or "can't allocate memory" in str(error)
    )
