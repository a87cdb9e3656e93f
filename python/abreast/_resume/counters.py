"""Makes `for i, batch in enumerate(loader)` count on from where it was.

Scripts step their optimizer at every fourth `i`, or warm up by it. The count is moved only where
each item is known to be one batch. Behind anything else a script may make up for the count itself.
"""

import ast
import gc
from types import GeneratorType
from typing import Any

from abreast._compat.cpython import move_count
from abreast._resume import source
from abreast._resume.checks import WRAP_IT
from abreast._resume.checks.readers import may_read
from abreast._resume.winding import WrappedPass
from abreast._runtime.report import note, script_frame, script_line


def wind_forward(batches: object, count: int) -> None:
    """Called while the script's loop asks `batches` for its first after `count` others."""
    for counter in [each for each in gc.get_objects() if type(each) is enumerate]:
        start, counts_batches = _arguments(counter)[1], _hands_on(counter, batches)
        if not (counts_batches or may_read(counter, batches)):
            continue
        if start not in (0, 1) or (start == count == 1 and _starts_from_saved_count()):
            continue  # That is the script's own way to count on.
        if not (counts_batches and move_count(counter, count)):
            note(
                f"{script_line()} goes on from batch {count}, but an `enumerate` around it starts "
                f"again; it is unchecked whether that matters later. If training depends on it, "
                f"{WRAP_IT}",
                key=object(),
            )


def _arguments(reader: Any) -> Any:
    return reader.__reduce__()[1]


def _hands_on(reader: object, batches: object) -> bool:
    """Whether each item of `reader` is one item of `batches`."""
    if reader is batches:
        return True
    if type(reader) is WrappedPass:
        return _hands_on(reader.followed, batches)
    if type(reader) in (enumerate, zip):
        return any(_hands_on(each, batches) for each in _arguments(reader))
    # A progress bar is a generator, and if it is running then it is what asks for the batch.
    if type(reader) is not GeneratorType or not (reader.gi_running and reader.gi_frame):
        return False
    return str(reader.gi_frame.f_globals.get("__name__")).startswith(("tqdm.", "rich."))


def _starts_from_saved_count() -> bool:
    """Tells `enumerate(loader, run.step)` after one step from `enumerate(loader, 1)`."""
    frame = script_frame()
    call = frame and source.nearest_call(frame, "enumerate")
    starts = [*call.args[1:], *call.keywords] if call else []
    nodes = (node for start in starts for node in ast.walk(start))
    return any(type(node) is ast.Subscript or getattr(node, "attr", "") == "step" for node in nodes)
