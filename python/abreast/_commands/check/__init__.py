"""Records the first steps of a script for `abreast check`, which compares the recordings."""

import os
from functools import partial
from pathlib import Path
from zlib import crc32

from abreast._commands.check.keeping import keep_what_is_overwritten


def install() -> None:
    """Called once by each worker, before the script. It does nothing unless the command asks."""
    # Taken out of the environment, so that programs which the script starts are not recorded.
    if folder := os.environ.pop("ABREAST_RECORD", None):
        from abreast._commands.check.hooks import attach
        from abreast._commands.check.transcript import Transcript
        from abreast._resume import divert

        divert(partial(_stand_in, Path(folder), os.environ.pop("ABREAST_KEPT_LIST", None)))
        attach(Transcript(folder, steps=int(os.environ.pop("ABREAST_RECORD_STEPS"))))


def _stand_in(scratch: Path, kept_list: str | None, checkpoints: Path) -> Path:
    """So that each of the check's runs starts afresh, and harms no real one."""
    if kept_list:
        keep_what_is_overwritten(checkpoints, Path(kept_list))
    return scratch / f"checkpoints-{crc32(bytes(checkpoints))}"
