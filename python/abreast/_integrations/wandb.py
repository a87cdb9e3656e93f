"""Weights & Biases is left to the lead. On other workers its calls work, and record nothing."""

import os
from typing import Any

from abreast._compat import patched
from abreast._compat.imports import after_import
from abreast._effects.actor import ledger


def prepare() -> None:
    """The others' runs take the name and the settings that the service gave the lead's."""
    after_import("wandb", _adapt)


def disable() -> None:
    os.environ["WANDB_MODE"] = "disabled"
    patched.WANDB.around(_init_disabled)


def _adapt(wandb: Any) -> None:
    if hasattr(wandb, "sdk"):  # The script's own module may have that name.
        patched.WANDB.around(_init)


def _init_disabled(plain: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The `mode` that a script passes would win over the environment."""
    return plain(*args, **kwargs | {"mode": "disabled"})


def _init(plain: Any, /, *args: Any, **kwargs: Any) -> Any:
    runs = []

    def start() -> dict[str, Any]:
        runs.append(run := plain(*args, **kwargs))
        return {"id": run.id, "name": run.name, "config": dict(run.config)}

    done = None if (site := ledger.here()) is None else ledger.meet(site, 0, start, actor=0)
    facts = done.result() if done else {}
    if runs:
        return runs[0]
    run = plain(*args, **kwargs | facts)
    if facts and run.name != facts["name"]:
        # A disabled run makes up its own, and ignores a new one.
        run._settings.run_name = facts["name"]  # noqa: SLF001
    return run
