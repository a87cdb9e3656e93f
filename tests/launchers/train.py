"""A one-device script that never seeds, and builds its data and model before it calls abreast.

    train.py FOLDER [own-group | in-thread | fail | leave | for-ever]

Each rank trains in parallel and then plainly, from the lead's start, and reports the difference.
"""

import copy
import itertools
import json
import random
import sys
import threading
from pathlib import Path

import abreast
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from abreast._native import cluster
from abreast._transport import hall
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate


class Chore:
    """Marks with a file that this rank has loaded a batch, or has pickled it for a save."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, rows):
        (self.folder / f"loaded-{abreast.rank()}").touch()
        return default_collate(rows)

    def __reduce__(self):
        (self.folder / f"saved-{abreast.rank()}").touch()
        return tuple, ()


def train(model, loader, each_step=lambda: None):
    device = next(model.parameters()).device
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    losses = []
    for _ in range(2):
        for x, y in loader:
            each_step()
            noisy = x.to(device) * random.uniform(0.9, 1.1) + np.random.normal()
            loss = F.cross_entropy(model(noisy), y.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses


def main(folder, twist=""):
    folder = Path(folder)
    if twist == "own-group" and not dist.is_initialized():
        dist.init_process_group("gloo")
    fixed = torch.Generator().manual_seed(0)
    inputs = torch.randn(23, 6, dtype=torch.float64, generator=fixed)
    rows = TensorDataset(inputs, inputs[:, :3].argmax(1))
    data, noted = (DataLoader(rows, 7, True, collate_fn=way) for way in (None, Chore(folder)))
    layers = nn.Linear(6, 16, bias=False), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 3)
    model = abreast.parallel(nn.Sequential(*layers).double())
    loader, rank, steps = abreast.loader(noted), abreast.rank(), itertools.count()
    print(f"rank {rank} speaks")

    def each_step():
        if next(steps) == 3:
            (folder / f"training-{rank}").touch()
            if twist == "fail" and rank == 1:
                raise KeyError("rank 1 fails")
            if twist == "leave" and rank == 1:
                sys.exit()

    plain = copy.deepcopy(model)
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    losses = train(model, loader, each_step)
    while twist == "for-ever":
        train(model, loader)
    if twist == "own-group":
        total = torch.ones(1)
        dist.all_reduce(total)
        assert total == abreast.workers()
    torch.save(model.state_dict(), folder / "model.pt")
    torch.save(Chore(folder), folder / "chore.pt")
    saved = torch.load(folder / "model.pt")

    torch.set_rng_state(states[0]), np.random.set_state(states[1]), random.setstate(states[2])
    gaps = [abs(a - b) for a, b in zip(losses, train(plain, data), strict=True)]
    gaps += [float((value - saved[name]).abs().max()) for name, value in plain.state_dict().items()]
    link, job = abreast._transport.connect(), abreast._runtime.place.place().job
    report = {
        "losses": losses,
        "gap": max(gaps),
        "secrets": cluster.Secrets(job, hall._rays_key()).sources if job else "",
        "lead": abreast.once(abreast.rank),
        "transport": type(getattr(link, "host", link)).__name__,
        "sums": abreast._engine.peers.traffic["sum"],
    }
    (folder / f"{rank}.json").write_text(json.dumps(report))


if __name__ == "__main__" and "in-thread" in sys.argv:
    threading.Thread(target=main, args=sys.argv[1:]).start()  # As Ray Train does.
elif __name__ == "__main__":
    main(*sys.argv[1:])
