"""Measures what doesn't depend on a clock: collectives, bytes and memory. Prints JSON."""

import contextlib
import gc
import io
import json
import weakref
from functools import lru_cache

import abreast
import torch
import torch.nn.functional as F
from abreast._engine import peers
from abreast._engine.ops import dispatch
from abreast._engine.tensor import layout
from abreast._engine.world import world
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

VOCABULARY = 6000

# The real limits take thousands of shapes to reach.
dispatch._MOST_PLANS = 200
for name in ("_interned", "_whole_spec"):
    setattr(layout, name, lru_cache(50)(getattr(layout, name).__wrapped__))


def language_model(**options):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    layers = nn.Embedding(VOCABULARY, 16), layer, nn.Linear(16, VOCABULARY)
    return abreast.parallel(nn.Sequential(*layers), **options)


def next_token(model, rows):
    tokens = torch.randint(VOCABULARY, (rows, 16))
    F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()


def traffic_of(step, warm_up=4, steps=1):
    """Calls 5 to 7 have no periodic check of the weights, unless the machine is very slow."""
    for _ in range(warm_up):
        step()
    peers.traffic.clear()
    for _ in range(steps):
        step()
    return dict(peers.traffic)


class PeakMemory(TorchDispatchMode):
    """The most bytes that tensors made within it held at once."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        plain = [t for t in tree_leaves(result) if type(t) is torch.Tensor and not t.is_meta]
        self.alive.update(tensor.untyped_storage() for tensor in plain)
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


def peak(rows, alone=False, **options):
    model = language_model(**options)
    with PeakMemory() as memory:
        abreast.once(next_token, model, rows) if alone else next_token(model, rows)
    return memory.peak


def objects_left_by(steps):
    model = abreast.parallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()))
    counts = []
    for _ in range(2):
        for _ in range(steps):
            model(torch.randn(6, 4)).sum().backward()
        counts.append(len(gc.get_objects()))
    return counts[1] - counts[0]


def over_new_lengths():
    """The judgements made early on and later, and the objects alive at intervals."""
    layers = nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU(), nn.Dropout(), nn.Linear(4, 4)
    model, objects, judgements = abreast.parallel(nn.Sequential(*layers)), [], []
    for length in range(20, 500):
        model(torch.randn(6, length, 4)).sum().backward()
        if length in (30, 499):
            judgements.append(world.judgements)
        if length % 80 == 0:
            gc.collect()
            objects.append(len(gc.get_objects()))
    return {"objects": objects, "judgements": judgements}


def unrolled():
    class Unrolled(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 8)

        def forward(self, x):
            for _ in range(10):
                x = self.layer(x).tanh()
            return x.square().mean()

    return abreast.parallel(Unrolled())


found = {}
model = language_model()
found["weights"] = sum(parameter.nbytes for parameter in model.parameters())
found["language model"] = traffic_of(lambda: (model.zero_grad(), next_token(model, 12)))
found["adding to gradients"] = traffic_of(lambda: next_token(model, 12), warm_up=0)
model = language_model(accumulate=3)
found["three backwards"] = traffic_of(lambda: next_token(model, 12), warm_up=0, steps=3)
model = unrolled()
found["unrolled"] = traffic_of(lambda: model(torch.randn(6, 8)).backward())
model = abreast.parallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
found["batch norm"] = traffic_of(lambda: model(torch.randn(6, 4)).sum().backward())

found["peak"] = {"alone": peak(48, alone=True), "split": peak(48)}
found["peak"] |= {rows: peak(rows, max_rows=4) for rows in (24, 96)}
model = unrolled()
for _ in range(2):  # The second call has its plans.
    with torch.autocast("cpu"), PeakMemory() as memory:
        loss = model(torch.randn(6, 8))
        found["copies of a weight"] = sum(s.nbytes() == 8 * 8 * 2 for s in memory.alive)
    loss.backward()
found["new lengths"] = over_new_lengths()
gc.collect()
gc.disable()
found["objects left"] = objects_left_by(200)

model = language_model()
with contextlib.redirect_stderr(io.StringIO()) as said:
    model(torch.randint(VOCABULARY, (12, 16))).median()
found["large join"] = said.getvalue()
print(json.dumps(found))
