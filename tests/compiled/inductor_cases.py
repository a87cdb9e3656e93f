"""Cases for torch's default backend, which needs a C++ compiler and takes a while."""

import re

import torch
import torch.nn.functional as F
from compiled_cases import Net, mlp, rows, train
from graph_cases import Clipped, attending
from sameness import compiled
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint


@compiled
def case_own_draws_at_every_size(wrap):
    def body(net, x):
        hidden = F.dropout(net.norm(net.a(x).mT).permute(2, 0, 1), 0.3)
        noise = torch.randn_like(hidden) * torch.randint(3, (len(x), 1)) + torch.rand(8)
        return net.b(hidden + noise).square().mean()

    layers = {"a": nn.Linear(4, 8), "norm": nn.BatchNorm1d(8), "b": nn.Linear(8, 3)}
    model = wrap.model(Net(body, **layers))
    batches = [torch.randn(*shape, 4) for shape in ((7, 5), (9, 6), (6, 11))]
    return train(model, torch.compile(model, fullgraph=True), batches)


@compiled
def case_only_the_rows_are_drawn(wrap):
    model = wrap.model(mlp(nn.Dropout()))
    out, (code,) = run_and_get_code(torch.compile(model.requires_grad_(False)), torch.randn(42, 4))
    has_whole_draw = bool(re.search(r"empty_strided_cpu\(\(42, 8\)", code))
    assert has_whole_draw != wrap.is_parallel, code
    return {"out": out}


@compiled
def case_fallback_random(wrap):
    model = wrap.model(mlp(nn.Dropout()))
    return train(model, torch.compile(model, options={"fallback_random": True}), rows(7, 4))


@compiled
def case_function_in_a_checkpoint_with_less_overhead(wrap):
    def part(net, x):
        return F.dropout(Clipped.apply(net.a(x), net.a.bias).sin(), 0.2)

    model = wrap.model(Net(lambda net, x: net.b(checkpoint(part, net, x, use_reentrant=False))))
    return train(model, torch.compile(model, mode="reduce-overhead"), rows(7, 4))


@compiled
def case_flex_attention(wrap):
    return attending(wrap, "inductor")


case_flex_attention.tolerance = 1e-5
