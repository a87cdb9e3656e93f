"""Compiled models under `--draws independent`, `--batch-norm local` and a short hang timeout."""

import copy
import time

import abreast
import torch
from torch import nn
from torch._dynamo.backends.debugging import aot_eager

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)


def slow_on_the_lead(gm, examples):
    end = time.monotonic() + 3 * (abreast.rank() == 0)
    while time.monotonic() < end:
        pass
    return aot_eager(gm, examples)


dropping = abreast.parallel(nn.Sequential(nn.Linear(1, 256), nn.Dropout()))
dropping = torch.compile(dropping, backend=slow_on_the_lead)
masks = torch.cat([dropping(torch.ones(4, 1)) == 0 for _ in range(2)])
assert len(masks.unique(dim=0)) == 8 and 0.45 < masks.double().mean() < 0.55

model, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), torch.randn(8, 3)
halves = [copy.deepcopy(model) for _ in range(2)]
want = torch.cat([half(rows) for half, rows in zip(halves, x.chunk(2), strict=True)])
got = torch.compile(abreast.parallel(model), backend="aot_eager", dynamic=False)(x)
for out in (want, got):
    out.sin().sum().backward()
torch.testing.assert_close(got, want)
torch.testing.assert_close(model[0].weight.grad, sum(half[0].weight.grad for half in halves))
means = torch.stack([half[1].running_mean for half in halves])
assert any(torch.allclose(model[1].running_mean, mean) for mean in (means[0], means.mean(0)))
