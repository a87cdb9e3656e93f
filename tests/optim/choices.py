"""Optimizers for `--optimizer-state auto` to judge. Usage: choices.py FOLDER"""

import sys
from unittest import mock

import abreast
import torch
from abreast._native import planner
from abreast._optim import rehearsal
from torch import nn

# A busy machine's clock is no test. What is decided from the times is tested in Rust.
seconds = {"update": 1.0, "sending": 0.1}


def timed(work, _on):
    return seconds["sending" if work() is None and "judge" in work.__qualname__ else "update"]


def train(name, width=3000, reads=False):
    model = abreast.parallel(nn.Linear(width, width))
    optimizer = torch.optim.RMSprop(model.parameters())
    for _ in range(5 if reads else 1):
        optimizer.zero_grad()
        model(torch.ones(2, width)).mean().backward()
        optimizer.step()
        moment = optimizer.state[model.weight]["square_avg"]
        assert not reads or moment.sum() > 0
    print(f"{name}: {type(moment).__name__}")


rehearsal._least_time = timed
train("small", width=10)
train("large")
train("read", reads=True)
with mock.patch.dict(seconds, sending=2.0):
    train("slow link")
abreast.resume(sys.argv[1], counts={})
train("resumable")
with mock.patch.object(planner, "available_memory", lambda: 50 << 20):
    train("full")
