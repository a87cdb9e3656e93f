"""The script that faults are thrown at: shuffling, batch norm, dropout, Adam and a scheduler.

Usage: trainer.py EPOCHS EVERY [RANK STEP]. The last two make that worker die once, in that step,
or in the validation after step -STEP. The lead appends each finished step to steps.txt, the
file `validating` exists while it validates, and it ends by writing weights.json.
"""

import json
import os
import signal
import sys
from pathlib import Path

import abreast
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

epochs, every, *doomed = map(int, sys.argv[1:])
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
data = TensorDataset(torch.randn(130, 16), torch.randint(4, (130,)))
layers = [nn.Linear(16, 64, bias=False), nn.BatchNorm1d(64), nn.Tanh(), nn.Dropout(0.2)]
model = abreast.parallel(nn.Sequential(*layers, nn.Linear(64, 4)))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
loader = DataLoader(data, batch_size=12, shuffle=True)
scores = []
objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scores": scores}
run = abreast.resume("checkpoints", loader=loader, every=every, **objects)


def die_at(step):
    if doomed == [abreast.rank(), step] and not Path("died").exists():
        Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)


for _ in run.epochs(epochs):
    model.train()
    for x, y in loader:
        die_at(run.step + 1)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        scheduler.step()
        if abreast.rank() == 0:
            with Path("steps.txt").open("a") as steps:
                print(run.step + 1, file=steps)

    Path("validating").touch()
    model.eval()
    with torch.no_grad():
        for x, y in DataLoader(data, batch_size=6):
            die_at(-run.step)
            scores.append(nn.functional.cross_entropy(model(x), y).item() + loss.item())
    Path("validating").unlink(missing_ok=True)

weights = torch.cat([tensor.flatten().double() for tensor in model.state_dict().values()])
weights = torch.cat([weights, torch.tensor(scores)])
if abreast.rank() == 0:
    Path("weights.json").write_text(json.dumps(weights.tolist()))
