"""Runs a script on workers that share a card, and exchange through NCCL all the same.

NCCL refuses two ranks on one card of one host. Told that each has a host of its own, it takes its
sockets. The card runs one worker at a time, so this shows results and no speed.

    abreast run -n 2 --devices 0 --share-devices tests/gpu/as_if_apart.py SCRIPT [ARGS]
"""

import os
import runpy
import sys
from pathlib import Path

import abreast
from abreast._transport import connect, gpu

own = f"host {abreast.rank()}"
os.environ.update(NCCL_HOSTID=own, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
gpu.card_of = lambda device: gpu.Card(own, str(device), False)

del sys.argv[0]
sys.path[0] = str(Path(sys.argv[0]).parent)
runpy.run_path(sys.argv[0], run_name="__main__")
print("route:", connect().route)
