"""The collectives and bytes of one steady step, with a GPU's buckets. Prints one JSON line."""

import json
import sys

from models import WORKLOADS

import abreast
from abreast._engine import peers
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
        loss_fn(model(x), y).backward()
        steps.append(
            [
                sum(peers.traffic[k + end] for k in ("sum", "gather", "exchange"))
                for end in ("", " bytes")
            ]
        )
    found[name] = min(steps)
print(json.dumps(found))
