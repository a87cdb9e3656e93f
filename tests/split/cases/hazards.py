"""What is free beneath autograd and must be kept right above it: aliases, hooks, Functions, code
that goes round `__torch_function__`, and workers whose backwards could differ."""

import itertools
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint
from training import Custom, fit, mlp, results, rows, train, unsplit, within


def between(use, **more):
    """A model with `use` between two layers."""
    return Custom(lambda m, x: m.b(use(m.a(x))), a=mlp(), b=mlp(), **more)


def case_views_made_before_a_join_see_later_writes(wrap):
    def use(h):
        left, turned, loose = h[:, :2], h.T, h.detach()
        before = left.sin()
        h.copy_(h.flip(0) * 0.5)
        left.mul_(3)
        turned[3].add_(h.detach().median())
        return h + loose + torch.cat([before.detach(), left], 1)

    return fit(wrap, between(use), 7, 4)


def case_a_write_that_spoils_backward_is_noticed(wrap):
    model = wrap.model(between(lambda h: h.exp().add_(1)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(rows(7, 4)).sum().backward()
    return fit(wrap, mlp(), 7, 4)


def case_a_share_answers_for_the_whole_tensor(wrap):
    seen = {}

    def use(h):
        assert h.requires_grad and not h.is_leaf and "Addmm" in type(h.grad_fn).__name__
        assert h.detach().is_leaf and h.detach().grad_fn is None and not h.data.requires_grad
        assert (h.stride(), h.T.stride(), h[:, 1:].storage_offset()) == ((4, 1), (1, 4), 1)
        seen["leaf"] = leaf = h.detach().requires_grad_()
        seen["kept"] = kept = h.tanh()
        kept.retain_grad()
        h.data.mul_(2)
        return leaf * kept + h

    model = wrap.model(between(use))
    model(rows(7, 4)).square().sum().backward()
    assert seen["leaf"].is_leaf and seen["kept"].retains_grad
    return results(model, **{name: tensor.grad for name, tensor in seen.items()})


def case_a_hook_fires_once_on_the_whole_gradient(wrap):
    norms = []

    def use(h):
        h.register_hook(lambda grad: norms.append(grad.norm()) or grad.flip(0) / grad.norm())
        h.register_hook(lambda grad: 1 / 0).remove()
        return h.tanh() + h

    found = fit(wrap, between(use), 7, 4)
    assert len(norms) == 3
    return found | {"norms": torch.stack(norms)}


def case_hooks_of_modules(wrap):
    model, seen = wrap.model(mlp()), []
    model[2].register_full_backward_pre_hook(lambda _, out: (out[0] / out[0].abs().max(),))
    model[1].register_full_backward_hook(lambda _, into, out: (into[0].roll(1, 0),))
    model[0].register_forward_pre_hook(lambda _, given: seen.append(given[0].sum()))
    return train(model, lambda step: model(rows(7, 4)).sin().mean()) | {"seen": torch.stack(seen)}


@unsplit
def case_old_style_hook_of_a_module(wrap):
    model, seen = wrap.model(mlp()), []
    model[1].register_backward_hook(lambda _, into, out: seen.append(into[0] + out[0]))
    return train(model, lambda step: model(rows(7, 4)).sin().mean()) | {"seen": torch.cat(seen)}


class _Swish(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 2 * grad * x.sigmoid() * (1 + x * (1 - x.sigmoid()))  # Not autograd's answer.


swish = _Swish.apply  # Before any model is made parallel.


def case_function_whose_apply_was_looked_up_early(wrap):
    return fit(wrap, between(swish), 7, 4)


class _Scale(Function):
    @staticmethod
    def forward(x, weight, gain=2.0):
        return x * weight * gain, x.argmax(1), x.sum(0)

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.save_for_backward(*inputs[:2])
        ctx.mark_non_differentiable(outputs[1])

    @staticmethod
    def backward(ctx, grad, _, of_sum):
        x, weight = ctx.saved_tensors
        return grad * weight + of_sum, (grad * x).sum(0) / len(x), None


def case_function_with_a_weight_and_several_results(wrap):
    def forward(self, x):
        scaled, best, total = _Scale.apply(self.layer(x), self.gain)
        assert not best.requires_grad
        return scaled + best[:, None] + total

    return fit(wrap, Custom(forward, layer=mlp(), gain=nn.Parameter(rows(4))), 7, 4)


class _DoubleInPlace(Function):
    @staticmethod
    def forward(ctx, x, mixes):
        ctx.mark_dirty(x)
        return x.copy_(x.flip(0)) if mixes else x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad, None


def case_function_that_changes_its_input(wrap):
    def use(h):
        assert _DoubleInPlace.apply(h, False) is h
        return _DoubleInPlace.apply(h.sin(), True) + h

    return fit(wrap, between(use), 7, 4)


class _ThroughNumpy(Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().numpy().cumsum(0))

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.numpy()[::-1].cumsum(0)[::-1].copy())


def case_function_that_leaves_torch(wrap):
    return fit(wrap, between(_ThroughNumpy.apply), 7, 4)


def case_second_derivative_through_a_function(wrap):
    model = wrap.model(between(_Swish.apply))

    def loss(step):
        x = rows(7, 4).requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    return train(model, loss)


def case_checkpoints_within_checkpoints(wrap):
    def forward(self, x):
        def outer(h):
            return checkpoint(lambda h: F.dropout(self.b(h)), h.sin(), use_reentrant=False) + h

        return checkpoint(outer, self.a(x), use_reentrant=True)

    return fit(wrap, Custom(forward, a=mlp(), b=mlp()), 7, 4)


def case_saved_tensors_pass_through_the_scripts_hooks(wrap):
    model = wrap.model(between(_Swish.apply))

    def loss(step):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.clone()], lambda t: t[0]):
            return model(rows(7, 4)).sin().mean()

    return train(model, loss)


_GATE = """
def gate(x, weight):
    return (x * weight).tanh() * x.sigmoid() + x.size(0) * x.mean(0)
"""


def case_torchscript(wrap):
    gate = torch.jit.CompilationUnit(_GATE).gate
    model = Custom(lambda m, x: m.b(gate(m.a(x), m.gain)), a=mlp(), b=mlp())
    model.gain = nn.Parameter(rows(4))
    model = wrap.model(model)
    # Its optimiser sets in after a few calls.
    return train(model, lambda step: model(rows(7, 4)).sin().mean(), steps=5)


def case_code_that_turns_torch_functions_off(wrap):
    def forward(self, x):
        h = self.a(x)
        with torch._C.DisableTorchFunctionSubclass():
            h = (h * self.gain).tanh()
        with torch._C.DisableTorchFunction():
            h = h + h.sum(0)
        return self.b(h)

    return fit(wrap, Custom(forward, a=mlp(), b=mlp(), gain=nn.Parameter(rows(4))), 7, 4)


@unsplit
def case_workers_without_rows(wrap):
    layers = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Flatten(), nn.Linear(12, 4)
    model = wrap.model(nn.Sequential(*layers).double())
    target = torch.tensor([1, 2, 0, 3])
    return train(model, lambda n: F.cross_entropy(model(rows(n + 1, 4, 3)), target[: n + 1]), 4)


def case_unused_weights_have_no_gradient(wrap):
    def forward(self, x, step):
        h = self.trunk(x)
        self.idle(h)
        return self.heads[step % 2](h)

    heads = nn.ModuleList([mlp(), mlp()])
    model = wrap.model(Custom(forward, trunk=mlp(), idle=mlp(), heads=heads))
    found = train(model, lambda step: model(rows(7, 4), step).sin().mean(), steps=5)
    assert all(p.grad is None for p in (*model.idle.parameters(), *heads[1].parameters()))
    return found


def case_weights_used_inside_and_outside(wrap):
    model = wrap.model(Custom(lambda m, x: m.a(x) @ m.a[2].weight, a=mlp()))

    def loss(step):
        first = model(rows(7, 4))
        with torch.no_grad():
            model.a[0].bias.add_(0.1)  # No graph has saved it.
        penalty = sum(weight.square().sum() for weight in model.parameters())
        return (first @ model.a[0].weight).sin().mean() + model(rows(5, 4)).mean() + penalty / 50

    return train(model, loss)


@within(2e-2)
def case_one_signature_under_several_modes(wrap):
    model, x, found = wrap.model(mlp().float()), torch.randn(7, 4), {}
    for n in range(2):
        with torch.no_grad():
            found[f"no grad {n}"] = model(x)
        with torch.autocast("cpu"):
            found[f"cast {n}"] = model(x)
        with torch.inference_mode():
            found[f"inference {n}"] = model(x)
        found[f"plain {n}"] = model(x)
    flags = [(t.requires_grad, t.is_inference()) for t in found.values()]
    (found["cast 1"].sum() + found["plain 0"].sum()).backward()
    return results(model, flags=torch.tensor(flags), **found)


def case_default_dtype_changes_between_calls(wrap):
    model = wrap.model(Custom(lambda m, x: m.layer(x).argmax(1) / 3, layer=mlp()))
    x, found = rows(7, 4), {}
    for dtype in (torch.float64, torch.float32):
        torch.set_default_dtype(dtype)
        found[str(dtype)] = model(x)
    return found


class _Fails(Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        raise KeyError("in backward")


def case_backward_that_raises_leaves_no_bucket_half_full(wrap):
    def forward(self, x, fails):
        h = self.a(x)
        return self.b(_Fails.apply(h) if fails else h)

    model = wrap.model(Custom(forward, a=mlp(), b=mlp()))

    def loss(step):
        with pytest.raises(KeyError, match="in backward"):
            model(rows(7, 4), True).sum().backward()
        model.zero_grad()
        return model(rows(7, 4), False).sin().mean()

    return train(model, loss)


def case_stock_layers_that_are_changed_after_some_steps(wrap):
    """Rust calls such a layer's function itself, for only as long as nothing stands between."""
    layers = nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4)
    model, found = wrap.model(nn.Sequential(*layers).double()), {}
    _, relu, linear, gelu, norm = layers
    halve = lambda module, _, out: out / 2 if module is norm else None  # noqa: E731
    changes = {
        "nothing": nullcontext,
        "hook": lambda: linear.register_forward_hook(lambda *given: given[2] + 1),
        "pre-hook": lambda: gelu.register_forward_pre_hook(lambda _, args: args[0].flip(0)),
        "global hook": lambda: nn.modules.module.register_module_forward_hook(halve),
        "own forward": lambda: patch.object(relu, "forward", torch.sin),
        "class's forward": lambda: patch.object(nn.GELU, "forward", lambda _, x: x.cos()),
        "functional": lambda: patch.object(F, "layer_norm", lambda x, *_: x * 3),
        "setting": lambda: patch.object(gelu, "approximate", "tanh"),
        "tensor method": lambda: patch.object(torch.Tensor, "mul", torch.Tensor.add),
    }
    model.register_forward_hook(lambda *given: given[2].mul(3))
    for name, change in changes.items():
        for _ in range(2):
            model(rows(7, 4))
        with change():
            found[name] = model(rows(7, 4))
    return found


@unsplit
def case_results_without_elements(wrap):
    def use(h):
        return h + h.T.repeat(0, 2).sum() + h.repeat(2, 0).sum()

    return fit(wrap, between(use), 7, 4)


def case_a_rate_that_draws_after_one_that_does_not(wrap):
    rates = itertools.cycle([1.0, 0.5])
    return fit(wrap, between(lambda h: h + F.alpha_dropout(h, next(rates), True)), 7, 4)
