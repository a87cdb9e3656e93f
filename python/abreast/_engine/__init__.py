"""Runs a module on shares of its batch while the script sees whole tensors.

These names are the front door: the rest of the package uses no others. docs/architecture.md follows
a step through the folders.
"""

from abreast._engine.meter import loading_a_part
from abreast._engine.module.call import on_entry
from abreast._engine.module.install import find, find_in_graphs, install
from abreast._engine.peers import traffic
from abreast._engine.tensor.escape import catch_up, holds_shares, join_held
from abreast._engine.tensor.handoffs import join_reachable
from abreast._engine.tensor.joining import copy_of, whole
from abreast._engine.world import has_split

__all__ = [
    "catch_up",
    "copy_of",
    "find",
    "find_in_graphs",
    "has_split",
    "holds_shares",
    "install",
    "join_held",
    "join_reachable",
    "loading_a_part",
    "on_entry",
    "traffic",
    "whole",
]
