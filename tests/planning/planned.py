"""A small training run with the parts that must notice when the other workers leave.

planned.py FOLDER: trains, and writes what came of it to FOLDER/result.json.
"""

import atexit
import json
import multiprocessing
import sys
from pathlib import Path

import abreast
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

multiprocessing.set_start_method("fork")  # This script has no guard against being imported.
folder = Path(sys.argv[1])
atexit.register(lambda: (folder / f"exited-{abreast.rank()}").touch())
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)


class Generator(nn.Module):
    """Its graph outlives a backward, and its wide result is not joined on leaving the call."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.BatchNorm1d(8))
        self.rnn = nn.GRU(4, 8, batch_first=True)
        self.out = nn.Linear(8, 14000)

    def forward(self, x, recurs):
        return self.out(self.rnn(x[:, None])[0][:, 0] if recurs else self.body(x))


generator = abreast.parallel(Generator())
critic = abreast.parallel(nn.Linear(14000, 1))
optimizer = torch.optim.SGD([*generator.parameters(), *critic.parameters()], 1e-4, momentum=0.9)
data = TensorDataset(torch.randn(80, 4))
loader = abreast.loader(DataLoader(data, 10, shuffle=True))
spread = abreast.loader(DataLoader(data, 10, num_workers=1), spread=True)
parts = {"generator": generator, "critic": critic, "optimizer": optimizer, "loader": loader}
run = abreast.resume(folder / "checkpoints", every=5, **parts)

losses, workers, extras = [], [], iter(spread)
for epoch in run.epochs(2):
    for (x,) in loader:
        if epoch == 0:
            x = x + next(extras)[0]
        optimizer.zero_grad()
        fake = generator(x, recurs=len(losses) % 2 == 1)
        F.softplus(critic(fake.detach())).mean().backward()
        loss = F.softplus(-critic(fake)).mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        workers.append(abreast.workers())
    torch.save(generator.state_dict(), folder / "weights.pt")

result = {
    "losses": losses,
    "weights": [p.sum().item() for p in (*generator.parameters(), *critic.parameters())],
    "draw": abreast.once(lambda: torch.rand(()).item()),
    "workers": workers,
    "threads": torch.get_num_threads(),
}
abreast.once(lambda: (folder / "result.json").write_text(json.dumps(result)))
