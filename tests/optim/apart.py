"""Reads an optimizer's state where the other workers don't, and saves all that it has read.

Usage: apart.py FOLDER. Under `--plan`, workers are shed in its first eight steps.
"""

import atexit
import copy
import multiprocessing
import sys
import threading
from pathlib import Path

import abreast
import torch
from torch import nn

folder, seen = Path(sys.argv[1]), {}
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
model = nn.Sequential(nn.Linear(12, 40), nn.Tanh(), nn.Linear(40, 3))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)


def step(before_update=lambda: None):
    optimizer.zero_grad()
    model(torch.randn(7, 12)).square().mean().backward()
    before_update()
    optimizer.step()


def note(name):
    seen[name] = copy.deepcopy(optimizer.state_dict()["state"])


def note_a_gradient():
    if abreast.rank() == 0:
        seen["gradient"] = model[2].weight.grad.clone()


def run(kind, target, *args):
    (helper := kind(target=target, args=args)).start()
    helper.join()


@atexit.register
def save():
    if abreast.rank() == 0:
        note("at exit")
        torch.save({**seen, "weights": model.state_dict()}, folder / "seen.pt")


for _ in range(8):
    step()
seen["in once"] = abreast.once(lambda: optimizer.state_dict()["state"])
step()
run(threading.Thread, note, "in a thread")
step(lambda: (abreast.once(abreast.rank), note_a_gradient()))  # It first asks for its rank here.
for number in range(2):
    step(note_a_gradient)
    if abreast.rank() == 0:
        torch.save(optimizer.state_dict(), folder / f"behind the rank {number}.pt")
        seen[f"norms {number}"] = [state["exp_avg"].norm() for state in optimizer.state.values()]
step()
optimizer.zero_grad()
optimizer.step()
if abreast.rank() == 0:
    fork = multiprocessing.get_context("fork")
    run(fork.Process, lambda: torch.save(optimizer.state_dict(), folder / "in a child.pt"))
    print(*{type(state["exp_avg"]).__name__ for state in optimizer.state.values()})
    step()
