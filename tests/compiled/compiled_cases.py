"""Compiled models, for tests/sameness.py. The plain side of each case is compiled too."""

import abreast
import torch
import torch.nn.functional as F
from sameness import compiled
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from torch.utils.checkpoint import checkpoint

torch.set_default_dtype(torch.float64)
AOT = {"backend": "aot_eager"}


def train(model, forward, batches, loss_of=lambda out: out.square().mean()):
    seen = {}
    for step, batch in enumerate(batches):
        model.zero_grad()
        seen[f"loss {step}"] = loss = loss_of(forward(batch))
        loss.backward()
        with torch.no_grad():
            for name, weight in model.named_parameters():
                if weight.grad is not None:
                    seen[f"gradient {step} {name}"] = weight.grad
                    weight -= 0.1 * weight.grad
    return seen | model.state_dict() | {"next draw": torch.rand(3)}


def rows(*shape):
    return [torch.randn(*shape) for _ in range(2)]


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.ReLU(inplace=True), nn.Linear(8, 3))


class Net(nn.Module):
    """A model of the user's own, whose `forward` is given."""

    def __init__(self, body, **layers):
        super().__init__()
        self.body = body
        for name, layer in (layers or {"a": nn.Linear(4, 8), "b": nn.Linear(8, 3)}).items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.body(self, x)


def two_layers(net, x):
    return net.b(net.a(x).tanh())


@compiled
def case_compile_of_parallel(wrap):
    model = wrap.model(Net(two_layers))
    return train(model, torch.compile(model, fullgraph=True, **AOT), rows(7, 4))


@compiled
def case_parallel_of_compile(wrap):
    model = wrap.model(torch.compile(mlp(), fullgraph=True, **AOT))
    return train(model, model, rows(4, 4))


@compiled
def case_method_after(wrap):
    model = wrap.model(Net(two_layers))
    model.compile(**AOT)
    return train(model, model, rows(7, 4))


@compiled
def case_method_before(wrap):
    model = Net(two_layers)
    model.compile(**AOT)
    return train(wrap.model(model), model, rows(7, 4))


@compiled
def case_function_with_loss(wrap):
    model, labels = wrap.model(mlp()), torch.randint(3, (7,))
    step = torch.compile(lambda x: F.cross_entropy(model(x), labels), fullgraph=True, **AOT)
    return train(model, step, rows(7, 4))


@compiled
def case_backend_gets_the_share(wrap):
    ran = []

    def counting(gm, examples):
        def run(*inputs):
            ran.extend(len(t) for t in outputs(*inputs))
            return outputs(*inputs)

        outputs = aot_eager(gm, examples)
        return run

    model = wrap.model(mlp())
    seen = train(model, torch.compile(model, backend=counting), rows(12, 4))
    assert ran == [12 // abreast.workers() if wrap.is_parallel else 12] * 2, ran
    return seen


@compiled
def case_transformer(wrap):
    def body(net, tokens):
        places = net.places(torch.arange(tokens.size(1)))
        return net.head(net.layer(net.words(tokens) + places)).transpose(0, 1)

    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    layers = {"words": nn.Embedding(9, 8), "places": nn.Embedding(6, 8), "head": nn.Linear(8, 9)}
    model = wrap.model(Net(body, layer=layer, **layers))
    batches = [torch.randint(9, (5, 6)) for _ in range(2)]
    loss_of = lambda out: (out * torch.rand_like(out)).sum() / 100  # noqa: E731
    return train(model, torch.compile(model, **AOT), batches, loss_of)


@compiled
def case_whole_results_and_detach(wrap):
    def body(net, x):
        hidden = net.a(x)
        return net.b(hidden * hidden.detach()), net.a.weight.square().sum(), net.c(x)

    model = wrap.model(Net(body, a=nn.Linear(4, 8), b=nn.Linear(8, 3), c=nn.Linear(4, 2)))
    x = torch.randn(7, 4, requires_grad=True)
    seen = train(model, torch.compile(model, **AOT), [x], lambda out: out[0].mean() * out[1])
    return seen | {"input": x.grad}


@compiled
def case_batch_norm_and_an_unused_result(wrap):
    layers = {"a": nn.Linear(4, 8), "norm": nn.BatchNorm1d(8), "b": nn.Linear(4, 2)}
    model = wrap.model(Net(lambda net, x: (net.norm(net.a(x)), net.b(x)), **layers))
    return train(model, torch.compile(model, **AOT), rows(7, 4), lambda out: out[0].sin().sum())


@compiled
def case_convolutions_evaluating(wrap):
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 2)
    forward = torch.compile(wrap.model(nn.Sequential(*layers)).eval(), **AOT)
    with torch.inference_mode():
        return {"out": forward(torch.randn(4, 2, 6, 6))}


@compiled
def case_no_grad_inside(wrap):
    def body(net, x):
        with torch.no_grad():
            target = net.a(x)
        return net.b(net.a(x) * target)

    model = wrap.model(Net(body))
    return train(model, torch.compile(model, **AOT), rows(7, 4))


@compiled
def case_dropout(wrap):
    model = wrap.model(Net(lambda net, x: net.b(F.dropout(net.a(x).transpose(1, 2)).mT)))
    return train(model, torch.compile(model, **AOT), rows(7, 5, 4))


@compiled
def case_draws_of_the_backends_own(wrap):
    def drawing_ahead(gm, examples):
        return lambda *inputs: (torch.rand(1), gm(*inputs))[1]

    model = wrap.model(mlp(nn.Dropout()))
    return train(model, torch.compile(model, backend=drawing_ahead), rows(7, 4))


@compiled
def case_changing_batch_sizes(wrap):
    model = wrap.model(Net(lambda net, x: net.b(net.a(x).view(x.size(0), -1))))
    batches = [torch.randn(size, 4) for size in (6, 7, 1, 9)]
    return train(model, torch.compile(model, **AOT), batches)


@compiled
def case_compiled_blocks(wrap):
    block = lambda: Net(lambda net, x: x + net.a(x).tanh(), a=nn.Linear(8, 8))  # noqa: E731
    blocks = [torch.compile(block(), fullgraph=True, **AOT) for _ in range(2)]
    model = wrap.model(mlp(*blocks))
    return train(model, model, rows(7, 4))


@compiled
def case_layer_thawed_before_a_compiled_block(wrap):
    block = Net(lambda net, x: net.a(x).sin(), a=nn.Linear(8, 8))
    model = wrap.model(mlp(torch.compile(block, **AOT)))
    model[0].requires_grad_(False)
    train(model, model, rows(7, 4))
    model[0].requires_grad_(True)
    return train(model, model, rows(7, 4))


@compiled
def case_graph_break_and_recurrence(wrap):
    def body(net, x):
        return net.b(net.rnn(net.a(x))[0][:, -1])

    rnn = nn.LSTM(8, 8, batch_first=True)
    model = wrap.model(Net(body, a=nn.Linear(4, 8), rnn=rnn, b=nn.Linear(8, 3)))
    return train(model, torch.compile(model, **AOT), rows(7, 2, 4))


@compiled
def case_large_result_into_a_compiled_loss(wrap):
    model, labels = wrap.model(nn.Linear(4, 3000)), torch.randint(3000, (60,))
    loss_of = torch.compile(lambda out: F.cross_entropy(out, labels), fullgraph=True, **AOT)
    return train(model, model, rows(60, 4), loss_of)


@compiled
def case_checkpointing(wrap):
    model = wrap.model(Net(lambda net, x: net.b(checkpoint(net.a, x, use_reentrant=False))))
    return train(model, torch.compile(model, **AOT), rows(7, 4))


@compiled
def case_max_rows(wrap):
    model = wrap.model(mlp(), max_rows=2)
    return train(model, torch.compile(model, **AOT), rows(11, 4))
