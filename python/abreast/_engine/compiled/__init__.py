"""`torch.compile` on parallel models.

Dynamo traces at whole shapes, as it does in the plain script, so its guards and side effects are
right as they are. Each graph that it hands to the backend becomes a `graph.Graph`, which is the
boundary of a call. `tracing` takes it down to ATen operations, `rewriting` turns those into a
`program` for this worker's rows with `collectives` in it, and `rows` has that compiled and run.
"""

from functools import partial

import torch

from abreast._compat.checks import UnknownVersion
from abreast._engine.grads import backward, stand_ins
from abreast._engine.grads.functions import apply_late
from abreast._engine.ops import dispatch, opening
from abreast._engine.tensor.share import Share
from abreast._runtime.board import Activity, showing
from abreast._runtime.report import note

_PACKAGES = "_engine", "_compat", "_transport", "_runtime.record", "_values"
_ENTRANCES = (
    *(dispatch.plan, dispatch.table_for, stand_ins.stand_in, backward.run),
    *(opening.catch, opening.run_body, opening.run_parts, apply_late),
)


def install() -> None:
    """Called once the script has imported dynamo, which takes too long to do it unasked."""
    try:
        from abreast._compat import dynamo

        dynamo.leave_alone([f"abreast.{package}" for package in _PACKAGES], _ENTRANCES)
        dynamo.check()
        from abreast._engine.compiled import graph, tracing
    except (ImportError, AttributeError, TypeError) as error:
        cause = error.cause if isinstance(error, UnknownVersion) else error
        note(f"compiled code will run whole, as torch {torch.__version__} is new to us ({cause})")
        return
    dynamo.around_backends(graph.compile_graph)
    dynamo.trace_as_tensors(Share, tracing.blank_like)
    dynamo.around_compiling(partial(showing, Activity.ALONE))  # The others are meant to wait.
    dynamo.forget_graphs()  # What was compiled before would go on running whole.
