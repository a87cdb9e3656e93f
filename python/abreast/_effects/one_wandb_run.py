"""Leaves Weights & Biases to the lead: on other workers its calls work, and record nothing."""

import os
from functools import wraps
from typing import Any

from abreast._imports import after_import


def disable() -> None:
    os.environ["WANDB_MODE"] = "disabled"
    after_import("wandb", _override_mode)


def _override_mode(wandb: Any) -> None:
    """The `mode` that a script passes would win over the environment."""
    init = getattr(wandb, "init", None)
    if init is None:
        return

    @wraps(init)
    def disabled_init(*args: Any, **kwargs: Any) -> Any:
        return init(*args, **{**kwargs, "mode": "disabled"})

    wandb.init = disabled_init
