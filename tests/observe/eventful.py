"""Twelve steps with a slow worker, a module that runs whole, checkpoints, a fault and a decision.

Every name and message that the record takes from here is an attack on a page or a terminal.
"""

import time

import abreast
import torch
from abreast._runtime import record
from abreast._runtime.report import note
from torch import nn

ATTACK = (
    '</title></pre><img src=x onerror="document.title=1"><script>x()</script>\x1b[2J\x1b]0;x\x07'
)


class Running(nn.Module):
    def forward(self, x):
        x = x.cumsum(0)
        time.sleep(0.02)
        return x


model = nn.Sequential(nn.Linear(8, 8), Running(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
model.add_module(ATTACK.replace(".", " "), type(ATTACK, (nn.Tanh,), {})())
model = abreast.parallel(model, whole=["4"])
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = abreast.loader(torch.utils.data.DataLoader(torch.randn(120, 8), 10))
run = abreast.resume("saved", every=4, model=model, optimizer=optimizer, loader=loader)
note(ATTACK + "\udcff")
record.decision(abreast.workers(), ATTACK)

for _ in run.epochs(1):
    for x in loader:
        if abreast.rank() == 1:
            if run.step == 6 and not run.resumed_from:
                raise RuntimeError(ATTACK)
            time.sleep(0.4)
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
