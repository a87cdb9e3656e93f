"""A steady step's collectives and bytes, with a GPU's buckets, and the seconds that abreast itself
takes of the host. Prints one JSON line."""

import json
import sys

from models import WORKLOADS

import abreast
from abreast._engine import meter, peers
from abreast._engine.grads import buckets

buckets.BUCKET_BYTES[True] = buckets.BUCKET_BYTES[False]
found = {}
for name in sys.argv[1:] or WORKLOADS:
    model, x, y, loss_fn = WORKLOADS[name]()
    model = abreast.parallel(model)
    steps = []
    for _ in range(5):  # The quietest is one without a periodic check.
        model.zero_grad()
        peers.traffic.clear()
        meter.current = measured = meter.Meter(on_gpu=False)
        loss_fn(model(x), y).backward()
        kinds = "sum", "gather", "exchange"
        counts = [sum(peers.traffic[kind + end] for kind in kinds) for end in ("", " bytes")]
        steps.append([*counts, measured.own])
    found[name] = [min(column) for column in zip(*steps, strict=True)]
print(json.dumps(found))
