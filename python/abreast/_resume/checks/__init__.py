"""What makes a resumed run say so when it is not the run that was stopped."""

from abreast._runtime.report import note

WRAP_IT = "write `for batch in run.batches(...)` around all that the loop reads"


def warn(message: str) -> None:
    """Each run of a process is warned anew, so the caller sees to it that it speaks once."""
    note(f"warning: {message}", key=object())
