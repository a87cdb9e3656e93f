"""What a compiled graph may hold besides layers, for tests/sameness.py."""

import torch
import torch.nn.functional as F
from abreast._engine import peers
from compiled_cases import AOT, Net, mlp, rows, train, two_layers
from sameness import compiled
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint


def trained(wrap, body, batches=None, options=None, **layers):
    model = wrap.model(Net(body, **layers))
    forward = torch.compile(model, **AOT | {"fullgraph": True} | (options or {}))
    return train(model, forward, batches or rows(7, 4))


def watching(graphs):
    """A backend that lists its forward and backward graphs."""

    def note(gm, _):
        graphs.append(gm)
        return torch._functorch.aot_autograd.make_boxed_func(gm)

    return aot_autograd(fw_compiler=note, partition_fn=min_cut_rematerialization_partition)


class Clipped(torch.autograd.Function):
    """Its backward is not linear, and spans the batch."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(ctx, grad):
        x, scale = ctx.saved_tensors
        return (grad * scale).tanh() / (1 + grad.norm()), (grad * x).sum(0).tanh()


@compiled
def case_functions_of_rows_and_of_weights(wrap):
    def body(net, x):
        weight = Clipped.apply(net.b.weight, net.a.bias)
        return F.linear(Clipped.apply(net.a(x), net.a.bias), weight)

    return trained(wrap, body)


@torch.library.custom_op("cases::centred", mutates_args=())
def centred(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean(0)


centred.register_fake(torch.empty_like)
centred.register_autograd(lambda _, grad: grad.tanh())


@compiled
def case_custom_operator(wrap):
    return trained(wrap, lambda net, x: net.b(centred(net.a(x))))


@compiled
def case_checkpoint_computes_again(wrap):
    def part(net, x):
        return net.a(x).sin().sin()

    graphs = []
    body = lambda net, x: net.b(checkpoint(part, net, x, use_reentrant=False))  # noqa: E731
    seen = trained(wrap, body, options={"backend": watching(graphs)})
    _, backward = graphs
    assert backward.graph.find_nodes(op="call_function", target=torch.ops.aten.addmm.default)
    return seen


@compiled
def case_checkpoint_across_the_batch(wrap):
    def part(net, x):
        return F.dropout(F.batch_norm(net.a(x), None, None, training=True), 0.3).sin()

    return trained(wrap, lambda net, x: net.b(checkpoint(part, net, x, use_reentrant=False)))


@compiled
def case_reductions(wrap):
    def body(net, x):
        hidden = net.a(x)
        hidden = (hidden - hidden.mean(0)) / hidden.std(0) + hidden.sum() / 9
        return net.b(hidden / hidden.detach().abs().amax()).var() + hidden.sin().mean()

    return trained(wrap, body)


@compiled
def case_losses(wrap):
    labels, weights = torch.tensor([0, 2, -100, -100, 1, 1, 2]), torch.rand(3)
    wanted = torch.rand(7, 3)

    def body(net, x):
        out = two_layers(net, x)
        return (
            F.cross_entropy(out, labels, weights, label_smoothing=0.1)
            + F.cross_entropy(out, wanted, reduction="sum")
            + F.mse_loss(out, wanted)
            + F.smooth_l1_loss(out, wanted)
            + F.binary_cross_entropy_with_logits(out, wanted)
            + F.kl_div(out.log_softmax(1), wanted, reduction="batchmean")
        )

    return trained(wrap, body)


@compiled
def case_all_pairs(wrap):
    def body(net, x):
        left, right = net.a(x), net.a(x.sin())
        return F.cross_entropy(left @ right.T, torch.arange(len(x))) + net.b(left.cumsum(0))

    return trained(wrap, body)


@compiled
def case_buffers(wrap):
    def body(net, x):
        hidden = net.a(x)
        net.centre.mul_(0.9).add_(hidden.detach().mean(0), alpha=0.1)
        net.queue[: len(x)] = hidden.detach()
        net.calls += 1
        return net.b(hidden - net.centre.clone()) + net.queue.sum()

    model = Net(body)
    for name, shape in {"centre": 8, "queue": (9, 8), "calls": ()}.items():
        model.register_buffer(name, torch.zeros(shape))
    return train(wrap.model(model), torch.compile(model, fullgraph=True, **AOT), rows(7, 4))


@compiled
def case_changes_in_place(wrap):
    def body(net, x):
        hidden, other = net.a(x), net.a(x.cos())
        hidden[:, :2] *= 2
        other[0] = 1
        return net.b(hidden + other)

    return trained(wrap, body)


@compiled
def case_results_that_share_memory(wrap):
    def body(net, x):
        hidden = net.a(x).tanh() * 2
        return hidden, hidden[:, :2].T, x[:, 1]

    model, x = wrap.model(Net(body)), torch.randn(7, 4)
    with torch.no_grad():
        hidden, part, column = torch.compile(model, fullgraph=True, **AOT)(x)
        part.zero_()
        column.add_(1)
    return {"hidden": hidden, "x": x}


@compiled
def case_input_changed_in_place(wrap):
    block = Net(lambda net, x: net.a(x.mul_(2)), a=nn.Linear(8, 8))

    def body(net, x):
        hidden = net.a(x)
        return net.b(net.block(hidden) + hidden)

    layers = {"a": nn.Linear(4, 8), "b": nn.Linear(8, 3), "block": torch.compile(block, **AOT)}
    model = wrap.model(Net(body, **layers))
    return train(model, model, rows(7, 4))


@compiled
def case_autocast(wrap):
    model = wrap.model(mlp(nn.LayerNorm(8)).float())
    forward = torch.autocast("cpu", torch.bfloat16)(torch.compile(model, fullgraph=True, **AOT))
    return train(model, forward, [torch.randn(7, 4).float()], lambda out: out.sum(1).mean())


case_autocast.tolerance = 2e-2


def attending(wrap, backend):
    # At a length of 8, Inductor's CPU kernel gives wrong values in one process too.
    lengths, slopes = torch.tensor([3, 32, 15, 2, 27]), torch.rand(5).float()

    def body(net, x):
        heads = net.a(x).view(5, 32, 2, 16).transpose(1, 2)
        bias = lambda score, row, _, i, j: score + slopes[row] * (i - j)  # noqa: E731
        return flex_attention(heads, heads.sin(), heads.cos(), bias, mask)

    mask = create_block_mask(lambda row, _, i, j: j < lengths[row], 5, None, 32, 32, "cpu")
    model = wrap.model(Net(body, a=nn.Linear(4, 32)).float())
    with torch.no_grad():
        forward = torch.compile(model, fullgraph=True, backend=backend)
        return {"out": forward(torch.randn(5, 32, 4).float())}


@compiled
def case_flex_attention(wrap):
    return attending(wrap, "aot_eager")


case_flex_attention.tolerance = 1e-5


@compiled
def case_shapes_compile_no_more_often(wrap):
    def body(net, tokens):
        hidden = F.dropout(net.a(net.words(tokens)), 0.2).flatten(0, 1)
        return F.cross_entropy(net.b(net.norm(hidden)), tokens.flatten())

    layers = {"words": nn.Embedding(3, 4), "a": nn.Linear(4, 8, bias=False), "b": nn.Linear(8, 3)}
    shapes = (12, 5), (12, 6), (12, 9), (7, 4), (11, 13), (8, 3), (6, 2)
    batches, before = [torch.randint(3, s) for s in shapes], counters["aot_autograd"]["total"]
    seen = trained(wrap, body, batches, norm=nn.BatchNorm1d(8), **layers)
    assert counters["aot_autograd"]["total"] == before + 3
    return seen


@compiled
def case_all_dynamic(wrap):
    model = wrap.model(mlp(nn.BatchNorm1d(8), nn.Dropout(0.3)))
    batches = [torch.randn(size, 4) for size in (7, 10, 4)]
    return train(model, torch.compile(model, dynamic=True, **AOT), batches)


@compiled
def case_sums_start_before_the_backward_ends(wrap):
    sums = []

    def backward_compiler(gm, _):
        def run(inputs):
            before = peers.traffic["sum"]
            grads = gm(*inputs)
            sums.append(peers.traffic["sum"] - before)
            return grads

        run._boxed_call = True
        return run

    box = torch._functorch.aot_autograd.make_boxed_compiler(lambda gm, _: gm)
    backend = aot_autograd(fw_compiler=box, bw_compiler=backward_compiler)
    width = 400
    model = wrap.model(nn.Sequential(*(nn.Linear(width, width) for _ in range(4))))
    seen = train(model, torch.compile(model, backend=backend), rows(6, width))
    assert min(sums) > 0 or not wrap.is_parallel, sums
    return seen


@compiled
def case_an_error_on_one_worker(wrap):
    def body(net, tokens):
        return net.norm(net.words(tokens)).square().mean()

    model = wrap.model(Net(body, words=nn.Embedding(5, 4), norm=nn.BatchNorm1d(4)))
    forward, message = torch.compile(model, **AOT), ""
    try:
        forward(torch.tensor([0, 1, 2, 3, 4, 1, 77])).item()
    except IndexError as error:
        message = str(error)
    assert "out of range" in message
    model.norm.reset_running_stats()
    return train(model, forward, [torch.tensor([0, 1, 2, 3, 4, 1, 2])])


@compiled
def case_cond(wrap):
    def body(net, x):
        hidden = net.a(x)
        return net.b(torch.cond(x.sum() > 0, torch.sin, torch.cos, (hidden,)))

    return trained(wrap, body)


@compiled
def case_a_part_that_is_to_run_whole(wrap):
    part = torch.compile(mlp(nn.BatchNorm1d(8), nn.Dropout()), **AOT)
    layers = torch.compile(nn.Linear(4, 4), **AOT), part
    model = wrap.model(nn.Sequential(*layers), whole=["1"])
    return train(model, model, rows(7, 4))
