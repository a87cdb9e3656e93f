"""Cases for torch's default backend, which needs a C++ compiler and takes a while."""

import torch
from compiled_cases import mlp, rows, train
from sameness import compiled
from torch import nn


@compiled
def case_on_rows(wrap):
    model = wrap.model(mlp(nn.GELU()))
    return train(model, torch.compile(model, fullgraph=True), rows(7, 4))


@compiled
def case_own_draws(wrap):
    model = wrap.model(mlp(nn.Dropout()))
    return train(model, torch.compile(model), rows(7, 4))


@compiled
def case_fallback_random(wrap):
    model = wrap.model(mlp(nn.Dropout()))
    return train(model, torch.compile(model, options={"fallback_random": True}), rows(7, 4))
