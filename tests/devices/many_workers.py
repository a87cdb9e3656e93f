"""Counts a steady step on the strict device, as the lead of WORKERS. Prints JSON.

many_workers.py WORKERS
"""

import copy
import json
import sys

import counted

link = counted.lead(int(sys.argv[1]))

import abreast  # noqa: E402
import strict  # noqa: E402
import torch  # noqa: E402
from abreast import _optim  # noqa: E402
from abreast._commands.doctor.models import WORKLOADS, Size  # noqa: E402
from abreast._effects.actor import ledger  # noqa: E402
from abreast._engine.guards import agreement  # noqa: E402

agreement._SECONDS_BETWEEN_CHECKS = 3600  # The device is slow, and the checks go by the clock.
DDP_BUCKET_BYTES = 25 << 20


def counts_of(workload, model, batch):
    for _ in range(5):
        model.zero_grad()
        link.counts.clear()
        strict.counts.clear()
        workload.loss(model, batch).backward()
    return link.counts + strict.counts


torch.ones(1, device=strict.DEVICE).item()
found = {"control": strict.counts["waits"]}
for name in ("gpt2", "resnet50"):
    workload, size = WORKLOADS[name], Size(depth=2)
    plain = workload.model(size).to(strict.DEVICE)
    whole = {k: v.to(strict.DEVICE) for k, v in workload.batch(size, 2 * link.workers, 16).items()}
    weights = sum(weight.nbytes for weight in plain.parameters())
    norms = sum(isinstance(module, torch.nn.BatchNorm2d) for module in plain.modules())
    found[name] = {
        "abreast": counts_of(workload, abreast.parallel(copy.deepcopy(plain)), whole),
        # DDP waits as the plain script does. SyncBatchNorm has one collective a layer each way.
        "DDP": {
            "waits": counts_of(workload, plain, {k: v[:2] for k, v in whole.items()})["waits"],
            "gradient bytes": weights,
            "device collectives": 2 * norms - -weights // DDP_BUCKET_BYTES,
        },
    }

ledger.is_in_step, _optim.wishes.setting = lambda: True, "divided"
workload = WORKLOADS["gpt2"]
model = abreast.parallel(workload.model(size).to(strict.DEVICE))
batch = {k: v.to(strict.DEVICE) for k, v in workload.batch(size, 2 * link.workers, 16).items()}
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    optimizer.zero_grad()
    link.counts.clear()
    strict.counts.clear()
    workload.loss(model, batch).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
found["gpt2"]["divided"] = link.counts + strict.counts
print(json.dumps(found))
