"""What the user and the script have asked for."""

from dataclasses import dataclass

HAS_MOMENTS = "_abreast_has_moments"
"""An attribute of an optimizer whose state is not all plain tensors. No pickle or copy has it."""


@dataclass
class _Wishes:
    setting: str = "whole"
    """`--optimizer-state`."""
    is_resumable: bool = False
    """Whether the script has called `abreast.resume`, which saves a lost worker's last step."""


wishes = _Wishes()
