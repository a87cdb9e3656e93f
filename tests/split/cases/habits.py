"""Things that scripts do around and inside a model."""

import copy
import dataclasses
import io
import pickle
import random
import threading
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from training import Custom, fit, mlp, results, rows, train, unsplit


def case_size_of_the_batch_as_a_number(wrap):
    def forward(self, x):
        hidden = self.layer(x)
        self.seen += len(hidden)
        position = torch.arange(hidden.size(0)).double()[:, None] / hidden.shape[0]
        return (hidden + position + rows(len(hidden), 4)).sum(0) / hidden.numel()

    model = Custom(forward, layer=nn.Linear(4, 4), seen=0)
    return fit(wrap, model, 7, 4) | {"seen": model.seen}


def case_rows_changed_in_place_through_views(wrap):
    def forward(self, x):
        hidden = self.first(x)
        column = hidden[:, 1]
        hidden[:, :2].mul_(2)
        hidden[hidden > 1] = 0.5
        hidden[3].add_(1)  # From here on, the memory is joined.
        column.neg_()
        other = self.second(hidden) + column[:, None]
        other += other.clone().T[:, :1].sum()
        return other.unsqueeze_(0).transpose_(0, 1).relu_()

    return fit(wrap, Custom(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 4)), 7, 4)


def case_mask_that_selects_more_each_step(wrap):
    model = wrap.model(Custom(lambda m, x, keep: m.layer(x)[:, keep], layer=mlp()))
    return train(model, lambda step: model(rows(7, 5, 4), torch.arange(5) < step).sin().sum(), 5)


def case_argument_changed_in_place(wrap):
    model = Custom(lambda m, x: x.relu_() @ m.weight, weight=nn.Parameter(rows(4, 4)))
    model = wrap.model(model)
    source = rows(7, 4).requires_grad_()
    x = source * 2
    (model(x).sum() + x.square().sum()).backward()
    return results(model, x=x, source=source.grad)


def case_initialisation_from_the_first_batch(wrap):
    def forward(self, x):
        hidden = self.layer(x)
        if not self.is_ready:
            self.shift.data = -hidden.mean(0).detach()
            self.codes.data = hidden.detach().tanh()
            hidden.data = hidden.data.flip(0)
            self.is_ready = True
        return hidden + self.shift + self.codes

    parts = {"shift": nn.Parameter(rows(4)), "codes": nn.Parameter(rows(7, 4))}
    return fit(wrap, Custom(forward, layer=nn.Linear(4, 4), **parts, is_ready=False), 7, 4)


def case_reading_values_inside(wrap):
    def forward(self, x):
        hidden = self.layer(x)
        read = [np.median((hidden + 1).detach().numpy()), sum((hidden + 2).tolist()[3])]
        read += [np.asarray((hidden + 3).detach()).std(), (hidden + 4)[5, 1].item()]
        read += [
            float(repr(hidden + 5)[9:15]),
            float(f"{hidden.max():.6f}"),
            torch.tensor(list(hidden[:, 0].detach())).sum(),
        ]
        read += [
            copy.deepcopy((hidden + 6).detach()).sum(),
            pickle.loads(pickle.dumps(hidden.detach())).sum(),
        ]
        read += [torch.from_dlpack((hidden + 7).detach()).sum(), random.random(), np.random.rand()]
        return hidden * (sum(map(float, read)) / 1000)

    random.seed(0), np.random.seed(0)
    return fit(wrap, Custom(forward, layer=nn.Linear(4, 4)), 7, 4)


class _Reverse(torch.autograd.Function):
    """Mixes rows in backward only."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -(grad - grad.mean(0)).flip(0) / ctx.saved_tensors[0].norm()


def case_custom_function(wrap):
    model = Custom(lambda m, x: m.b(_Reverse.apply(m.a(x))), a=mlp(), b=mlp())
    return fit(wrap, model, 7, 4)


@torch.library.custom_op("cases::centre", mutates_args=())
def _centre(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() - x.detach().numpy().mean(0))


_centre.register_autograd(lambda ctx, grad: grad - grad.mean(0))


def case_operation_from_an_extension(wrap):
    return fit(wrap, Custom(lambda m, x: m.b(_centre(m.a(x))), a=mlp(), b=mlp()), 7, 4)


@dataclasses.dataclass(frozen=True)
class _Record:
    scores: torch.Tensor
    extras: dict


_Pair = namedtuple("_Pair", "left right")


def case_results_in_containers(wrap):
    def forward(self, batch):
        h = self.layer(batch["x"][0])
        extras = {"pair": _Pair(h.T, [h.sum(), None, "name"]), "top": h.max(1), "again": h}
        return _Record(h, extras), torch.distributions.Normal(h, 1.0)

    model = wrap.model(Custom(forward, layer=mlp()))
    record, normal = model({"x": (rows(7, 4),)})
    pair, top = record.extras["pair"], record.extras["top"]
    assert record.extras["again"] is record.scores and pair.right[1:] == [None, "name"]
    assert {type(t) for t in (record.scores, pair.left, pair.right[0], *top)} == {torch.Tensor}
    (normal.rsample().sum() + pair.left[0].sum() + top.values.sum() * pair.right[0]).backward()
    return results(model, top=top.indices, hidden=record.scores.detach_())


def case_hooks_on_gradients(wrap):
    model = wrap.model(mlp())
    seen = []
    model[0].weight.register_hook(lambda grad: seen.append(grad) or grad.clamp(-0.01, 0.01))
    model[0].bias.register_hook(lambda grad: seen.append(model[2].weight.grad.norm()))
    model[2].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    model[2].register_full_backward_hook(lambda module, into, out: seen.extend(into + out))
    model[1].register_forward_hook(lambda module, args, out: out.retain_grad() or seen.append(out))
    for _ in range(2):
        model(rows(7, 4)).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    return results(model, retained=seen[0].grad, **{f"seen {n}": t for n, t in enumerate(seen)})


def case_optimizer_steps_inside_backward(wrap):
    model = wrap.model(mlp())

    def step(parameter):
        parameter.data.sub_(0.1 * parameter.grad)
        parameter.grad = None

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    for _ in range(3):
        model(rows(7, 4)).square().mean().backward()
    return results(model)


def case_gradients_kept_in_one_flat_buffer(wrap):
    model = wrap.model(mlp())
    sizes = [parameter.numel() for parameter in model.parameters()]
    flat = torch.zeros(sum(sizes), dtype=torch.float64)
    for parameter, piece in zip(model.parameters(), flat.split(sizes), strict=True):
        parameter.grad = piece.view_as(parameter)
    first = model[0].weight.grad
    for _ in range(3):
        loss = model(rows(7, 4)).square().mean()
        loss.backward(retain_graph=True)
        loss.backward(inputs=[model[0].weight])
    assert model[0].weight.grad is first
    return results(model, flat=flat)


def case_gradient_of_the_input(wrap):
    model = wrap.model(Custom(lambda m, x, y: m.layer(x) + y, layer=mlp()))
    x, y = rows(7, 4).requires_grad_(), rows(7, 4).requires_grad_()
    direction = rows(7, 4)
    for _ in range(2):
        model(x, y).backward(direction)
    assert type(x.grad) is type(y.grad) is torch.Tensor
    return results(model, x=x.grad, y=y.grad, direction=direction)


def case_forces_from_an_energy_inside(wrap):
    def forward(self, x):
        x.requires_grad_()
        return torch.autograd.grad(self.energy(x).sum(), x, create_graph=True)[0]

    return fit(wrap, Custom(forward, energy=mlp(1)), 7, 4)


def case_accumulation_with_one_sum(wrap):
    model = wrap.model(mlp(), accumulate=3)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(11):
        model(rows(7, 4)).square().mean().backward()
        if step in (2, 5, 7, 10):  # One group is cut short.
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad(set_to_none=step != 2)
    return results(model)


def case_inference_mode(wrap):
    layers = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Flatten(), nn.Linear(12, 4)
    model = Custom(
        lambda m, x: m.rnn(m.body(x)[None].softmax(-1).float().double())[0][0, 1:],
        body=nn.Sequential(*layers),
        rnn=nn.GRU(4, 2),
    )
    model, outside = wrap.model(model.double()), rows(7, 4, 3)
    with torch.inference_mode():
        found = {"inside": model(rows(7, 4, 3)), "outside": model(outside)}
    return found | train(model, lambda step: model(outside).square().mean())


def case_large_results_stay_split_and_behave_whole(wrap):
    model = wrap.model(nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 9000)).double())
    tokens = torch.randint(50, (5, 6))
    kept = []

    def loss(step):
        scores = model(tokens)
        assert (type(scores) is not torch.Tensor) == wrap.is_parallel
        kept.append(scores.detach().cpu())
        shifted = scores[:, :-1].contiguous().view(-1, 9000)
        return F.cross_entropy(shifted, tokens[:, 1:].flatten()) + scores[step, 0].square().mean()

    found = train(model, loss)
    with torch.no_grad():
        scores, saved = model(tokens), io.BytesIO()
        torch.save(model(tokens), saved)
    saved.seek(0)
    return found | {
        "best": scores.argmax(-1),
        "last": scores[:, -1].numpy(),
        "kept": torch.cat(kept).median(),
        "saved": torch.load(saved),
    }


def case_error_in_one_workers_rows(wrap):
    model = nn.Sequential(nn.Dropout(0.0), nn.Embedding(9, 4), nn.Dropout(0.3))
    model = wrap.model(model.double())
    with pytest.raises(IndexError, match="index out of range") as _still_held:
        model(torch.tensor([1, 2, 3, 4, 5, 99]))
    if wrap.in_chunks:
        torch.manual_seed(1)  # A later chunk's error comes after the dropout has drawn.
    broken = wrap.model(nn.Sequential(nn.Linear(4, 6), nn.Linear(5, 2)).double())
    with pytest.raises(RuntimeError, match=r"7x6 and 5x2"):
        broken(rows(7, 4))
    return fit(wrap, mlp(), 7, 4) | train(model, lambda step: model(torch.arange(7)).sum())


def case_copies_and_attributes(wrap):
    original = mlp()
    keys = list(original.state_dict())
    model = wrap.model(wrap.model(original))
    assert model is original and type(model) is nn.Sequential and list(model.state_dict()) == keys
    assert b"abreast" not in pickle.dumps(model)
    twin = copy.deepcopy(model)
    twin[0].weight.data.zero_()
    model[2] = nn.Linear(6, 3).double()
    model.append(nn.LazyBatchNorm1d(dtype=torch.float64))
    found = train(model, lambda step: model(rows(7, 4)).sin().mean())
    return found | {"twin": twin(rows(7, 4))}


@unsplit
def case_copies_have_their_own_weights(wrap):
    """These classes copy themselves in their own ways, and so do meta-learning libraries."""
    recurrent = wrap.model(nn.LSTM(4, 4).double())
    normed = wrap.model(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4).double()))
    assert b"abreast" not in pickle.dumps(recurrent)
    twins = copy.deepcopy(recurrent), copy.deepcopy(normed)
    for parameter in (*twins[0].parameters(), *twins[1].parameters()):
        parameter.data.mul_(2)
    layer = wrap.model(nn.Linear(4, 4).double())
    clone = nn.Linear.__new__(nn.Linear)
    clone.__dict__ = layer.__dict__ | {"_parameters": {"weight": layer.weight * 3, "bias": None}}
    x = rows(5, 7, 4)
    return {"twins": twins[1](twins[0](x)[0]), "clone": clone(x), "own": normed(recurrent(x)[0])}


def case_arguments_named_by_the_user(wrap):
    class Matcher(nn.Module):
        def __init__(self):
            super().__init__()
            self.encode, self.mix, self.last = mlp(), nn.Linear(4, 4), nn.Linear(3, 3)

        def forward(self, steps, support, hidden):
            prototypes = self.encode(support[0] * 2).view(3, 2, 4).mean(1)
            return self.last((self.encode(steps) + self.mix(hidden)) @ prototypes.T)

    model = wrap.model(
        Matcher().double(), split={"steps": 1, "hidden": -2}, whole=["support", "last"]
    )
    return train(
        model, lambda step: model(rows(5, 7, 4), [rows(6, 4)], hidden=rows(1, 7, 4)).sin().mean()
    )


@unsplit
def case_function_transforms(wrap):
    model = wrap.model(mlp())
    parameters = {name: value.detach() for name, value in model.named_parameters()}

    def loss(parameters, x):
        return torch.func.functional_call(model, parameters, (x,)).square().sum()

    each = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(parameters, rows(5, 3, 4))
    outer = wrap.model(Custom(lambda m, x: torch.vmap(m.b)(m.a(x)), a=mlp(), b=mlp()))
    return each | {
        "jvp": torch.func.jvp(model, (rows(7, 4),), (rows(7, 4),))[1],
        "jacobian": torch.autograd.functional.jacobian(model, rows(3, 4), vectorize=True),
        "inside": outer(rows(7, 3, 4)),
    }


@unsplit
def case_other_threads_and_tracers(wrap):
    model, x, found = wrap.model(mlp()), rows(7, 4), {}
    thread = threading.Thread(target=lambda: found.update(thread=model(x)))
    thread.start()
    thread.join()
    found["fx"] = torch.fx.symbolic_trace(model)(x)
    found["exported"] = torch.export.export(model, (x,)).module()(x)
    return found
