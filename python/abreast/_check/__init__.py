"""Records the first steps of a script for `abreast check`, which compares the recordings."""

import os
from pathlib import Path


def install() -> None:
    """Called once by each worker, before the script. It does nothing unless the command asks."""
    # Taken out of the environment, so that programs which the script starts are not recorded.
    if folder := os.environ.pop("ABREAST_RECORD", None):
        from abreast._check.hooks import attach
        from abreast._check.recorder import Recorder
        from abreast._resume import divert_to

        divert_to(Path(folder))  # So that each of the check's runs starts afresh, and harms none.
        attach(Recorder(folder, steps=int(os.environ.pop("ABREAST_RECORD_STEPS"))))
