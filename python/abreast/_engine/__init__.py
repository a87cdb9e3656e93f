"""Runs a module on shares of its batch while the script sees whole tensors.

These names are the front door: the rest of the package uses no others. docs/architecture.md follows
a step through the folders.
"""

from abreast._engine.meter import loading_a_part
from abreast._engine.module.install import install
from abreast._engine.peers import traffic
from abreast._engine.tensor.escape import holds_shares, join_held
from abreast._engine.tensor.handoffs import join_reachable
from abreast._engine.tensor.joining import copy_of, whole
from abreast._engine.world import has_split

__all__ = [
    "copy_of",
    "has_split",
    "holds_shares",
    "install",
    "join_held",
    "join_reachable",
    "loading_a_part",
    "traffic",
    "whole",
]
