"""A tensor is the same tensor on both sides of a call's boundary."""

import io
import multiprocessing
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import tv_tensors
from training import Custom, fit, mlp, results, rows, train


def two_results():
    def forward(self, x):
        style = self.mapping(x)
        return self.synthesis(style), style

    return Custom(forward, mapping=mlp(), synthesis=mlp())


def case_derivative_of_one_result_by_another(wrap):
    model = wrap.model(two_results())

    def loss(step):
        image, style = model(rows(7, 4))
        (slope,) = torch.autograd.grad((image * rows(7, 4)).sum(), style, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    return train(model, loss)


def case_hook_on_a_result_that_another_depends_on(wrap):
    model, seen = wrap.model(two_results()), []
    image, style = model(rows(7, 4))
    style.retain_grad()
    style.register_hook(lambda grad: seen.append(grad.clone()) or grad.flip(0))
    (image.square().sum() + style.sin().sum()).backward()
    return results(model, kept=style.grad, seen=torch.stack(seen))


def case_a_layer_gets_the_very_tensor(wrap):
    given = []

    class Layer(nn.Linear):
        def forward(self, x):
            assert x is given[-1] and type(x) is torch.Tensor
            x.data, x.seen = x.data.sign(), True
            return super().forward(x.requires_grad_()) * x.scale

    model = wrap.model(Custom(lambda m, x: m.b(m.a(x) + x), a=Layer(4, 4).double(), b=mlp()))

    def loss(step):
        given.append(x := rows(7, 4))
        x.scale = 0.25
        (force,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        assert x.seen
        return (force - x).square().mean()

    return train(model, loss) | {"inputs": torch.cat(given)}


def case_attributes_of_results(wrap):
    def forward(self, x):
        h = self.layer(x)
        h.role = "hidden"
        return h

    model = wrap.model(Custom(forward, layer=mlp()))
    out = model(rows(7, 4))
    assert out.role == "hidden"
    return {"out": out}


class Features(torch.Tensor):
    def doubled(self):
        return self * 2


class Labelled(torch.Tensor):
    """Hands an attribute on to its results, as MONAI's and fastai's types do."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, Labelled) and isinstance(args[0], Labelled):
            result.label = getattr(args[0], "label", None)
        return result


def case_a_type_given_inside_keeps_the_graph(wrap):
    model = Custom(lambda m, x: m.b(m.a(x).as_subclass(Features).doubled()), a=mlp(), b=mlp())
    found = fit(wrap, model, 7, 4)
    assert type(model(rows(7, 4))) is Features
    return found | {"losses": found["losses"].as_subclass(torch.Tensor)}


def case_a_batch_with_a_type_of_its_own(wrap):
    model = wrap.model(mlp())

    def loss(step):
        x = rows(7, 4).as_subclass(Labelled)
        x.label = step
        out = model(x)
        assert type(out) is Labelled and out.label == step
        return out.as_subclass(torch.Tensor).sin().mean()

    return train(model, loss)


def case_a_batch_of_torchvision_images(wrap):
    model = wrap.model(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).double())

    def loss(step):
        out = model(tv_tensors.Image(rows(7, 3, 5, 5)))
        assert type(out) is torch.Tensor
        return out.sin().mean()

    return train(model, loss)


class _Reversible(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer, *weights):
        a, b = x.chunk(2, 1)
        y = torch.cat([a, b + layer(a)], 1)
        ctx.x, ctx.y, ctx.layer = x, y.detach(), layer
        x.untyped_storage().resize_(0)
        return y

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.y.chunk(2, 1)
        ctx.x.untyped_storage().resize_(ctx.y.nbytes)
        ctx.x.data.copy_(torch.cat([a, b - ctx.layer(a)], 1))
        with torch.enable_grad():
            x = ctx.x.detach().requires_grad_()
            a, b = x.chunk(2, 1)
            y = torch.cat([a, b + ctx.layer(a)], 1)
        of_x, *others = torch.autograd.grad(y, [x, *ctx.layer.parameters()], grad)
        return of_x, None, *others


def case_storage_freed_and_built_again(wrap):
    def forward(self, x):
        return self.head(_Reversible.apply(self.stem(x), self.mix, *self.mix.parameters()))

    return fit(wrap, Custom(forward, stem=mlp(8), mix=mlp(), head=nn.Linear(8, 3)), 7, 4)


def _spread(tensor):
    return float(tensor.numpy().std())


def case_large_results_read_by_threads_and_processes(wrap):
    model, found = wrap.model(nn.Linear(4, 20_000).double()), {}

    def result():
        return model(rows(7, 4)).detach()

    with ThreadPoolExecutor(2) as pool:
        found["pool"] = pool.submit(_spread, result()).result()
        found["map"] = sum(pool.map(_spread, [result(), result()]))
    waiting, captured = queue.Queue(), result()
    thread = threading.Thread(target=lambda: found.update(thread=_spread(captured + waiting.get())))
    thread.start()
    waiting.put(result())
    thread.join()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        found["process"] = pool.map(_spread, [result()])[0]
    for name, share in (("loader", lambda loader: loader), ("shared loader", wrap.loader)):
        loader = DataLoader(TensorDataset(result()), 2, num_workers=1)
        found[name] = torch.cat([batch[:, :5] for (batch,) in share(loader)])
    return found


def case_a_pickled_model_names_only_its_own_classes(wrap):
    model = wrap.model(nn.Sequential(nn.Linear(4, 4), nn.GRU(4, 3)).double())
    found = train(model, lambda step: model(rows(5, 7, 4))[0].sin().mean())
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    with torch.serialization.safe_globals([nn.Sequential, nn.Linear, nn.GRU]):
        return found | {"loaded": torch.load(file)(rows(5, 7, 4))[0]}
