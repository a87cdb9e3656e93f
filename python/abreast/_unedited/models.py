"""Makes a module with weights parallel when the script calls it from outside any other."""

from contextlib import suppress
from types import FrameType
from typing import Any

import torch
from torch import nn

from abreast import _models
from abreast._compat import modules
from abreast._compat.cpython import frame_at
from abreast._compat.dispatch import on_the_side
from abreast._compat.imports import DYNAMO, after_import
from abreast._compat.patches import StandIn
from abreast._effects.actor import ledger
from abreast._runtime.place import workers

_STAND_INS = "abreast._effects", "abreast._integrations", "abreast._compat.patches", __package__
_OF_LOADERS = torch.utils.data.__path__[0]


def install() -> None:
    modules.on_unintercepted_calls(_find)
    after_import(DYNAMO, _expect_compiled_code)


def _find(module: nn.Module) -> None:
    if not _models.finding.is_on or workers() == 1:
        return modules.on_unintercepted_calls(None)
    if not ledger.is_in_step() or modules.compiler() is not None:
        return
    if next(module.parameters(), None) is not None and not _is_for_a_loader():
        with on_the_side():  # The script may be in any mode, and the import makes tensors.
            from abreast import _engine

        _engine.find(module, ledger.all_come)


def _is_for_a_loader() -> bool:
    frame: FrameType | None = frame_at()
    while frame and not frame.f_code.co_filename.startswith(_OF_LOADERS):
        frame = frame.f_back
    return frame is not None


def _expect_compiled_code(_dynamo: Any) -> None:
    """A model that is only ever called in a compiled function is found by its graph."""
    with on_the_side():
        from abreast import _engine

    with suppress(ImportError, AttributeError, TypeError):  # The engine says so too.
        from abreast._compat.dynamo import leave_alone

        leave_alone(_STAND_INS, [_find, StandIn.__call__])
    _engine.find_in_graphs(lambda job: _models.finding.is_on and ledger.all_come(job))
