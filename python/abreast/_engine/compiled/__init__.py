"""`torch.compile` on parallel models.

Dynamo traces at whole shapes, as it does in the plain script, so its guards and side effects are
right as they are. Each graph that it hands to the backend becomes a `graph.Graph`, which is the
boundary of a call: `rows` compiles it again for this worker's rows where that is exact.
"""

from abreast._compat import dynamo
from abreast._engine.compiled.aten import blank_like
from abreast._engine.compiled.graph import Graph
from abreast._engine.grads import backward, functions, stand_ins
from abreast._engine.ops import dispatch, opening
from abreast._engine.tensor.share import Share

_PACKAGES = "_engine", "_compat", "_transport", "_record", "_tensors"
_ENTRANCES = (
    *(dispatch.plan, dispatch.table_for, stand_ins.stand_in, backward.run),
    *(opening.catch, opening.run_body, opening.run_parts, functions.apply_late),
)


def install() -> None:
    """Called once the script has imported dynamo, which takes too long to do it unasked."""
    dynamo.around_backends(lambda *given: Graph(*given).run)
    dynamo.trace_as_tensors(Share, blank_like)
    dynamo.leave_alone([f"abreast.{package}" for package in _PACKAGES], _ENTRANCES)
    dynamo.forget_graphs()  # What was compiled before would go on running whole.
