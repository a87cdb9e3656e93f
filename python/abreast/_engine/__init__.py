"""Runs a module on shares of its batch while the script sees whole tensors.

These names are the front door: the rest of the package uses no others. docs/architecture.md follows
a step through the folders.
"""

from abreast._engine import peers
from abreast._engine.grads import owned
from abreast._engine.grads.stand_ins import crossed
from abreast._engine.meter import loading_a_part, updating_a_part
from abreast._engine.module.call import on_entry
from abreast._engine.module.install import find, find_in_graphs, install
from abreast._engine.module.planning import before_shedding
from abreast._engine.peers import traffic
from abreast._engine.tensor.absent import Absent, Owners, rows_in, send_out
from abreast._engine.tensor.escape import catch_up, holds_shares, join_held
from abreast._engine.tensor.handoffs import join_reachable
from abreast._engine.tensor.joining import copy_of, whole
from abreast._engine.world import has_split, kept_apart_by, world

__all__ = [
    "Absent",
    "Owners",
    "before_shedding",
    "catch_up",
    "copy_of",
    "crossed",
    "find",
    "find_in_graphs",
    "has_split",
    "holds_shares",
    "install",
    "join_held",
    "join_reachable",
    "kept_apart_by",
    "loading_a_part",
    "on_entry",
    "owned",
    "peers",
    "rows_in",
    "send_out",
    "traffic",
    "updating_a_part",
    "whole",
    "world",
]
