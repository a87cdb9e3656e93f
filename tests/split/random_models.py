"""Builds random small models and losses, and compares them with plain PyTorch.

abreast run -n 3 random_models.py FIRST_SEED COUNT
"""

import contextlib
import io
import random
import sys
from functools import partial

import abreast
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

WIDTH = 4

# Each takes and returns [rows, steps, WIDTH].
LAYERS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "dropout": lambda: nn.Dropout(0.3),
    "conv": lambda: Around(nn.Conv1d(WIDTH, WIDTH, 3, padding=1), lambda f, x: f(x.mT).mT),
    "batch norm": lambda: Around(nn.BatchNorm1d(WIDTH), lambda f, x: f(x.mT).mT),
    "flat batch norm": lambda: Around(
        nn.BatchNorm1d(WIDTH), lambda f, x: f(x.flatten(0, 1)).view_as(x)
    ),
    "time-major linear": lambda: Around(
        nn.Linear(WIDTH, WIDTH), lambda f, x: f(x.transpose(0, 1).contiguous()).transpose(0, 1)
    ),
    "gru": lambda: Around(nn.GRU(WIDTH, WIDTH, batch_first=True), lambda f, x: f(x)[0]),
    "gru over the batch": lambda: Around(nn.GRU(WIDTH, WIDTH), lambda f, x: f(x)[0]),
    "attention": lambda: Around(
        nn.MultiheadAttention(WIDTH, 2, 0.2, batch_first=True), lambda f, x: f(x, x, x)[0]
    ),
    "attention over the batch": lambda: Around(
        nn.MultiheadAttention(WIDTH, 2), lambda f, x: f(x, x, x, need_weights=False)[0]
    ),
    "residual": lambda: Around(nn.Linear(WIDTH, WIDTH), lambda f, x: x + f(f(x).tanh())),
    "residual over the batch": lambda: Around(nn.GRU(WIDTH, WIDTH), lambda f, x: x + f(x)[0]),
    "group norm": lambda: Around(nn.GroupNorm(2, WIDTH), lambda f, x: f(x.mT).mT),
    # Its default eps would magnify the rounding of a row that is zero 100 million times.
    "rms norm": lambda: nn.RMSNorm(WIDTH, eps=1e-5),
    "prelu": lambda: Around(nn.PReLU(WIDTH), lambda f, x: f(x.mT).mT),
    "some rows": lambda: Around(
        nn.Linear(WIDTH, WIDTH), lambda f, x: x.index_put((m := x[:, 0, 0] > 0.1,), f(x[m]))
    ),
}
FUNCTIONS = {
    "tanh": torch.tanh,
    "relu in place": lambda x: (x + 0.1).relu_(),
    "noise": lambda x: x + 0.1 * torch.randn_like(x),
    "noise by shape": lambda x: x + 0.1 * torch.rand(len(x), 1, 1),
    "softmax": lambda x: x.softmax(-1),
    "normalise": lambda x: F.layer_norm(x, [WIDTH]),
    "max pool": lambda x: F.max_pool2d(x[:, None], 3, 1, 1)[:, 0],
    "self-attention": lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0],
    "trim": lambda x: F.pad(x[:, 1:], (0, 0, 0, 1)),
    "gather": lambda x: x.gather(1, x.argsort(dim=1, stable=True)),
    "centre": lambda x: x - x.mean(0),
    "scale by the largest": lambda x: x / (1 + x.abs().max()),
    "scale by the size": lambda x: x * 4 / len(x),
    "softmax over the batch": lambda x: x.softmax(0),
    "running sum": lambda x: x.cumsum(0) / 2,
    "reverse": lambda x: x.flip(0),
    "shuffle": lambda x: x[torch.randperm(len(x))],
    "first row": lambda x: x * x[0].cos(),
    "similarities": lambda x: ((x.flatten(1) @ x.flatten(1).T).softmax(1) @ x.flatten(1)).view_as(
        x
    ),
    "gram": lambda x: x @ (x.flatten(0, 1).T @ x.flatten(0, 1)).tanh(),
    "regroup": lambda x: x.reshape(x.size(1), len(x), WIDTH).transpose(0, 1),
    "pairs": lambda x: torch.mul(*torch.cat([x, x.cos()]).chunk(2)),
    "branch": lambda x: x.sin() if x.sum() > 0.123 else x.cos(),
    "positions": lambda x: x + torch.arange(len(x))[:, None, None] / 10,
}
LOSSES = {
    "mean square": lambda y: y.square().mean(),
    "cross entropy": lambda y: F.cross_entropy(y.mean(1), torch.arange(len(y)) % 3, ignore_index=1),
    "contrastive": lambda y: F.cross_entropy(y[:, 0] @ y[:, -1].T, torch.arange(len(y))),
    "ratio": lambda y: y.sigmoid().sum() / (1 + y.square().sum()),
    "huber": lambda y: F.huber_loss(y, torch.ones_like(y)),
}


class Around(nn.Module):
    def __init__(self, layer, use):
        super().__init__()
        self.layer, self.use = layer, use

    def forward(self, x):
        return self.use(self.layer, x)


def train(parts, loss, inside, batches, seed, wrap):
    torch.manual_seed(seed)
    layers = [
        LAYERS[p]() if p in LAYERS else Around(FUNCTIONS[p], lambda f, x: f(x)) for p in parts
    ]
    tail = [Around(LOSSES[loss], lambda f, x: f(x))] if inside else []
    model = wrap(nn.Sequential(*layers, *tail).double())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    found = []
    for shape in batches:
        x = torch.randn(*shape, WIDTH, dtype=torch.float64, requires_grad=True)
        value = model(x) if inside else LOSSES[loss](model(x))
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        found += [value, x.grad]
    return [*found, *(p.grad for p in model.parameters()), model.state_dict(), torch.rand(1)]


class Ties(TorchFunctionMode):
    """Finds a choice between two values that differ by no more than rounding, and are not both an
    exact zero. Rounding then decides which gets the gradient, in one process too."""

    found = None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, x = getattr(func, "__name__", ""), args[0] if args else None
        if name == "max":
            self.look(name, x.flatten().sort().values[-2:])
        elif name == "argsort":
            self.look(name, x.mT.sort().values)
        elif name == "max_pool2d":
            windows = F.pad(x, [1] * 4, value=-1e300).unfold(2, 3, 1).unfold(3, 3, 1)
            self.look(name, windows.flatten(-2).sort().values[..., -2:])
        return func(*args, **(kwargs or {}))

    def look(self, name, ordered):
        low, high = ordered[..., :-1], ordered[..., 1:]
        if ((high - low < 1e-14) & ((low != 0) | (high != 0))).any():
            self.found = name


def compare(got, recipe):
    """Returns the operation whose tie excuses a difference, which the first loss never has."""
    assert_close = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-9)
    want = train(*recipe, lambda model: model)
    try:
        return assert_close(got, want)
    except AssertionError:
        with Ties() as ties:
            train(*recipe, lambda model: model)
        if not ties.found:
            raise
    assert_close(got[0], want[0])
    return ties.found


def main(first, count):
    excused = 0
    abreast.parallel(nn.Identity())  # From here on, no other model is made parallel.
    for seed in range(first, first + count):
        dice = random.Random(seed)
        parts = [
            dice.choice(list(dice.choice([LAYERS, FUNCTIONS]))) for _ in range(dice.randint(2, 6))
        ]
        parts.insert(dice.randrange(2), "linear")
        batches = [(dice.randint(1, 9), dice.randint(2, 4)) for _ in range(3)]
        recipe = parts, dice.choice(list(LOSSES)), dice.random() < 0.5, batches, seed
        max_rows = dice.choice([None, None, None, 1, 2])
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                got = train(*recipe, partial(abreast.parallel, max_rows=max_rows))
            if tie := compare(got, recipe):
                excused += 1
                print(f"model {seed} has a tie in `{tie}`")
        except Exception:
            print(f"{recipe}, max_rows={max_rows}")
            raise
    assert excused <= 1 + count // 100, "ties are rarer than this"
    print(f"{count} models are the same, but for {excused} with a tie")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
