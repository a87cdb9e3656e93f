"""Ways to write a training loop. Prints what the record counted for each, and the weights' sum."""

import copy
import json
import os
import pickle
import threading
import time
from collections import Counter
from pathlib import Path

import abreast
import torch
from abreast._native import record
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader


def totals():
    record.flush()
    total = Counter()
    for log in Path(os.environ["ABREAST_RUNS_DIR"]).glob("*/events-0.jsonl"):
        for entry in map(json.loads, log.read_text().splitlines()):
            if entry["event"] == "steps":
                total.update({key: entry[key] for key in ("count", "samples", "rows")})
                total.update(entry["seconds"])
    return total


def trainer(module=None):
    model = abreast.parallel(module or nn.Linear(4, 4))
    models.append(model)
    return model, torch.optim.SGD(model.parameters(), 0.01)


def by_hand():
    model = abreast.parallel(nn.Linear(4, 4))
    for _ in range(3):
        model(torch.ones(6, 4)).sum().backward()


def accumulating():
    model, optimizer = trainer()
    optimizer.step()  # The first optimizer takes over the counting from `backward`.
    for _ in range(3):
        for _ in range(2):
            model(torch.ones(6, 4)).sum().backward()
        optimizer.step()
        with torch.no_grad():
            model(torch.ones(100, 4))


def adversarial():
    (critic, first), (maker, second) = trainer(), trainer()
    for _ in range(5):
        critic(maker(torch.ones(6, 4)).detach()).sum().backward()
        first.step()
        critic(maker(torch.ones(6, 4))).sum().backward()
        second.step()


def penalised():
    model, optimizer = trainer()
    for _ in range(3):
        x = torch.ones(6, 4, requires_grad=True)
        (slope,) = torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)
        (slope.sum() + checkpoint(torch.sin, x, use_reentrant=True).sum()).backward()
        optimizer.step()


class Slow:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.ones(4)


def loading():
    model, optimizer = trainer()
    for x in abreast.loader(DataLoader(Slow(), 6)):
        model(x).sum().backward()
        optimizer.step()


def loading_ahead():
    model, optimizer = trainer()
    thread = threading.Thread(target=list, args=[DataLoader(Slow(), 6)])
    thread.start()
    thread.join()
    model(torch.ones(6, 4)).sum().backward()
    optimizer.step()


def copied():
    model, _ = trainer()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        nn.init.zeros_(twin.weight)
        assert torch.equal(twin(torch.ones(6, 4))[0], twin.bias)


def compiled():
    model, optimizer = trainer()
    forward = torch.compile(model, backend="eager", fullgraph=abreast.workers() == 1)
    step = torch.compile(optimizer.step, backend="eager")
    for _ in range(4):
        forward(torch.ones(6, 4)).sum().backward()
        step()


models, counted = [], {}
for case in (
    by_hand,
    accumulating,
    adversarial,
    penalised,
    loading,
    loading_ahead,
    copied,
    compiled,
):
    before = totals()
    case()
    counted[case.__name__] = totals() - before
if abreast.workers() > 1:
    from abreast._engine.peers import traffic

    counted["traffic"] = traffic
counted["weights"] = sum(model.weight.sum().item() for model in models)
print(json.dumps(counted))
