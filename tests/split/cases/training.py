"""What the cases have in common: a few steps of training, and what to compare afterwards."""

import torch
from torch import nn


def rows(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def mlp(width=4):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, width)).double()


def results(model, **others):
    state = {f"state/{name}": value for name, value in model.state_dict().items()}
    grads = {f"grad/{n}": p.grad for n, p in model.named_parameters() if p.grad is not None}
    assert all(type(grad) is torch.Tensor for grad in grads.values())
    return state | grads | others | {"next draw": torch.rand(3)}


def train(model, loss_of, steps=3, lr=0.05):
    """`loss_of(step)` calls the model."""
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    losses = []
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_of(step)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return results(model, losses=torch.stack(losses))


def fit(wrap, model, *shape, **options):
    """Trains a model of one input towards a fixed function of its output."""
    model = wrap.model(model.double(), **options)
    return train(model, lambda step: model(rows(*shape)).sin().square().mean())


class Custom(nn.Module):
    """A model made of a function and the modules that it uses."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def within(tolerance):
    def mark(case):
        case.tolerance = tolerance
        return case

    return mark


def unsplit(case):
    """Marks a case that promises only the same result."""
    case.counts_work = False
    return case
