"""Optimizers, for tests/sameness.py under `--optimizer-state divided`."""

import copy
import io
import os
import threading

import abreast
import torch
import torch.nn.functional as F
from abreast import _engine
from abreast._optim import shelf
from abreast._optim.moments import Moment
from torch import nn, optim
from torch.utils._pytree import tree_map_only

if (DEVICE := os.environ.get("TEST_DEVICE", "cpu")) == "sim":
    import simulated  # noqa: F401
torch.set_default_dtype(torch.float64)


def net(wrap, bias=True):
    """Its first weight dwarfs the rest."""
    layers = nn.Linear(12, 40, bias), nn.Tanh(), nn.Linear(40, 3, bias), nn.Linear(3, 2, bias)
    return wrap.model(nn.Sequential(*layers).to(DEVICE))


def loss_of(model):
    return model(torch.randn(7, 12).to(DEVICE, next(model.parameters()).dtype)).square().mean()


def train(model, *optimizers, steps=4, before_step=lambda: None):
    for _ in range(steps):
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss_of(model).backward()
        before_step()
        for optimizer in optimizers:
            optimizer.step()


def flat(state, name="state"):
    return {
        f"{name} {n} {key}": value
        for n, entry in enumerate(state.values())
        for key, value in entry.items()
    }


def result(wrap, model, *optimizers, is_divided=True, **more):
    for optimizer in optimizers if wrap.is_parallel else ():
        kinds = {type(value) for value in flat(optimizer.state).values()}
        assert (Moment in kinds) == is_divided, kinds
    for n, optimizer in enumerate(optimizers):
        more |= flat(optimizer.state_dict()["state"], f"optimizer {n}")
    return {**model.state_dict(), **more, "next draw": torch.rand(2)}


def variants(name):
    kind = getattr(optim, name)
    options = {
        "Adam": [{"amsgrad": True, "weight_decay": 0.1}, {"maximize": True}, {"fused": True}],
        "AdamW": [{"fused": True}, {"lr": torch.tensor(0.01)}],
        "SGD": [{"nesterov": True, "foreach": True}, {"dampening": 0.1}, {"fused": True}],
        "RMSprop": [{"centered": True, "momentum": 0.5}],
        "Adagrad": [{"lr_decay": 0.1, "initial_accumulator_value": 0.5}],
    }.get(name, [])
    base = {"momentum": 0.9} if name == "SGD" else {}
    foreach = [] if name == "Muon" else [{"foreach": True}]
    return [(kind, {**base, "lr": 0.01, **each}) for each in ({}, *foreach, *options)]


def case_every_optimizer(wrap):
    kinds = [
        k for k in vars(optim).values() if isinstance(k, type) and optim.Optimizer in k.__mro__
    ]
    names = sorted({kind.__name__ for kind in kinds} - {"Optimizer", "LBFGS", "SparseAdam"})
    assert len(names) >= 13
    found = {}
    for n, (kind, options) in enumerate(each for name in names for each in variants(name)):
        model = net(wrap, bias=kind is not optim.Muon)
        train(model, optimizer := kind(model.parameters(), **options))
        grads = {f"gradient {name}": weight.grad for name, weight in model.named_parameters()}
        seen = result(wrap, model, optimizer, **grads)
        found |= {f"{n} {kind.__name__} {key}": value for key, value in seen.items()}
    return found


def case_each_worker_holds_its_part(wrap):
    model, before = net(wrap), set(shelf.rows)
    train(model, optimizer := optim.Adam(model.parameters()))
    if wrap.is_parallel:
        held = sum(rows.nbytes for n, rows in shelf.rows.items() if n not in before and rows.ndim)
        whole = 2 * sum(weight.nbytes for weight in model.parameters())
        assert 0.8 < held * abreast.workers() / whole < 1.1
        moments = flat(optimizer.state).values()
        assert all(moment.norm() > 0 and moment.copy is None for moment in moments)
        assert _engine.traffic["sum to an owner bytes"] == 3 * whole / 2
    return result(wrap, model, optimizer)


def case_those_that_stay_whole(wrap):
    class Coupled(optim.SGD):
        def step(self):
            grads = [weight.grad for weight in self.param_groups[0]["params"]]
            torch._foreach_div_(grads, nn.utils.get_total_norm(grads))
            super().step()

    model = net(wrap)
    train(model, coupled := Coupled(model.parameters(), 0.1, 0.9))
    lbfgs, x = optim.LBFGS(model.parameters(), max_iter=3), torch.randn(7, 12).to(DEVICE)

    def closure():
        lbfgs.zero_grad()
        (loss := model(x).square().mean()).backward()
        return loss

    return result(wrap, model, coupled, is_divided=False, loss=lbfgs.step(closure))


def case_clipping_leaves_gradients_with_their_owners(wrap):
    model, norms = net(wrap), []

    def clip():
        loss_of(model).backward()
        for order in (2, 1, float("inf")):
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.3 / len(str(order)), order))
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
        for weight in model.parameters():
            weight.grad /= 2

    train(model, optimizer := optim.AdamW(model.parameters()), before_step=clip)
    optimizer.zero_grad(set_to_none=False)
    clip()
    optimizer.step()
    assert all(_engine.owned.is_unsent(w.grad) == wrap.is_parallel for w in model.parameters())
    return result(wrap, model, optimizer, norms=torch.stack(norms), grad=model[0].weight.grad)


def case_gradients_that_the_script_uses(wrap):
    def swap(model):
        model[0].weight.grad.data = model[0].weight.grad.flip(0)

    uses = {
        "read": lambda model: model[2].weight.grad.add_(model[0].weight.grad.sum()),
        "through data": lambda model: model[0].weight.grad.data[3:].mul_(2),
        "swapped": swap,
        "replaced": lambda model: setattr(model[3].bias, "grad", torch.ones(2).to(DEVICE)),
        "penalty": lambda model: (loss_of(model) + model[2].weight.square().sum()).backward(),
        "penalty alone": lambda model: model[0].weight.abs().sum().backward(),
        "hook": lambda model: (model[2].bias.register_hook(torch.neg), loss_of(model).backward()),
        "once": lambda model: abreast.once(lambda: model[3].weight.grad.sum().item()),
    }
    found = {}
    for name, use in uses.items():
        model = net(wrap)
        train(model, optimizer := optim.Adam(model.parameters(), 0.01), steps=2)
        train(model, optimizer, steps=2, before_step=lambda model=model, use=use: use(model))
        found |= {f"{name}: {key}": v for key, v in result(wrap, model, optimizer).items()}
    return found


def case_a_gradient_scaler(wrap):
    found = {}
    for fused, unscales in ((False, True), (False, False), (True, False)):
        model, scaler = net(wrap).float(), torch.amp.GradScaler(DEVICE, growth_interval=2)
        optimizer = optim.SGD(model.parameters(), 0.1, 0.9, fused=fused)
        for step in range(6):
            optimizer.zero_grad()
            scaler.scale(loss_of(model)).backward()
            if step == 3:
                model[3].bias.grad.mul_(float("inf"))
            if unscales:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        seen = result(wrap, model, optimizer, scale=scaler.get_scale(), grad=model[0].weight.grad)
        found |= {f"{fused} {unscales} {key}": value for key, value in seen.items()}
    return found


case_a_gradient_scaler.tolerance = 1e-5


def case_schedulers_hooks_and_closures(wrap):
    model, seen = net(wrap), []
    optimizer = optim.Adam(model.parameters())
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)

    def look(given, args, _kwargs):
        assert given is args[0] is optimizer
        assert len(optimizer.param_groups[0]["params"]) == 6
        seen.extend(weight.detach().sum() for weight in model.parameters())
        seen.extend(state["exp_avg"].sum() for state in optimizer.state.values())

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        return loss

    optimizer.register_step_pre_hook(look)
    optimizer.register_step_post_hook(look)
    for _ in range(4):
        seen.append(optimizer.step(closure=closure).detach())
        scheduler.step()
    return result(wrap, model, optimizer, seen=torch.stack(seen))


def case_later_groups_and_absent_gradients(wrap):
    model, outside = net(wrap), torch.ones((), device=DEVICE, requires_grad=True)
    model[2].bias.requires_grad_(False)
    first = optim.AdamW([*model[2].parameters(), outside], 0.01)
    second = optim.SGD(model[3].parameters(), 0.1, 0.9)
    for step in range(6):
        model.zero_grad()
        if step == 2:
            first.add_param_group({"params": model[0].parameters(), "lr": 0.1})
        model[2].bias.requires_grad_(step > 2)
        model[2].weight.requires_grad_(step != 3)
        (loss_of(model) * outside).backward()
        first.step()
        second.step()
    return result(wrap, model, first, second, outside=outside)


def case_tied_and_strided_weights(wrap):
    layers = [nn.Conv2d(4, 4, 3, padding=1) for _ in range(4)]
    model = nn.Sequential(nn.Unflatten(1, (4, 3, 1)), *layers).to(DEVICE)
    model.to(memory_format=torch.channels_last)
    layers[1].weight, layers[3].bias.data = layers[0].weight, layers[2].bias.data
    layers[3].weight.data = layers[3].weight.data.contiguous().transpose(0, 1)
    nn.utils.parametrizations.weight_norm(layers[2])
    train(wrap.model(model), optimizer := optim.Adam(model.parameters(), 0.01))
    strides = [state["exp_avg"].stride()[0] for state in optimizer.state.values()]
    return result(wrap, model, optimizer, strides=strides)


def case_one_weight_in_two_optimizers(wrap):
    model = net(wrap)
    optimizers = optim.Adam(model.parameters()), optim.RMSprop([*model.parameters()][::-1])
    train(model, *optimizers)
    return result(wrap, model, *optimizers)


def case_sparse_gradients(wrap):
    tables = [nn.Embedding(30, 4, sparse=True) for _ in range(2)]
    model = wrap.model(nn.ModuleList([*tables, nn.Linear(4, 50)]).to(DEVICE))
    sparse, mixed = optim.SparseAdam(model[0].parameters()), optim.Adagrad(model[1:].parameters())
    for _ in range(3):
        model.zero_grad()
        ids = torch.randint(30, (7,)).to(DEVICE)
        F.cross_entropy(model[2](model[0](ids) * model[1](ids)), ids).backward()
        sparse.step()
        mixed.step()
    return result(wrap, model, mixed) | result(wrap, model, sparse, is_divided=False)


def case_state_that_the_script_changes(wrap):
    def entry(optimizer):
        return next(iter(optimizer.state.values()))

    def move(optimizer):
        for state in optimizer.state.values():
            state.update(
                {key: value.to(value.device).cpu().to(value.device) for key, value in state.items()}
            )

    changes = {
        "in place": lambda o: [state["exp_avg"].mul_(0.5) for state in o.state.values()],
        "rows": lambda o: entry(o)["exp_avg_sq"].__setitem__(slice(10, 35), 1),
        "through data": lambda o: entry(o)["exp_avg"].data.zero_(),
        "into": lambda o: torch.abs(entry(o)["exp_avg"], out=entry(o)["exp_avg_sq"]),
        "count": lambda o: entry(o)["step"].add_(5),
        "replaced": lambda o: entry(o).update(exp_avg=entry(o)["exp_avg"].flip(0)),
        "own key": lambda o: entry(o).update(slow=torch.ones(3), count=1),
        "cleared": lambda o: o.state.clear(),
        "moved": move,
        "loaded": lambda o: o.load_state_dict(o.state_dict()),
    }
    found = {}
    for name, change in changes.items():
        model = net(wrap)
        train(model, optimizer := optim.Adam(model.parameters(), 0.01), steps=2)
        change(optimizer)
        train(model, optimizer, steps=2)
        found |= {f"{name}: {key}": v for key, v in result(wrap, model, optimizer).items()}
    return found


def case_state_that_the_script_keeps(wrap):
    model = net(wrap)
    train(model, optimizer := optim.Adam(model.parameters(), 0.01), steps=2)
    live, frozen = optimizer.state_dict(), copy.deepcopy(optimizer.state_dict())
    view = optimizer.state[model[0].weight]["exp_avg"][5:30]
    train(model, optimizer, steps=2)
    seen = {"view": view.clone(), **flat(copy.deepcopy(live["state"]), "live")}
    del view
    optimizer.load_state_dict(copy.deepcopy(frozen))
    train(model, optimizer, steps=2)
    seen |= flat(live["state"], "replaced") | flat(frozen["state"], "frozen")
    return result(wrap, model, optimizer, **seen)


def case_a_saved_state_is_plain(wrap):
    model, file = net(wrap), io.BytesIO()
    train(model, first := optim.Adam(model.parameters(), 0.01), steps=2)
    torch.save(first.state_dict(), file)
    assert b"abreast" not in file.getvalue()
    second = optim.Adam(model.parameters())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), "cpu"))
    train(model, second, steps=2)
    model, third = copy.deepcopy((model, second))
    train(wrap.model(model), third, steps=2)
    return result(wrap, model, first, second, third)


def case_the_whole_state_never_stands_on_a_device(wrap):
    model = net(wrap)
    train(model, first := optim.Adam(model.parameters(), 0.01), steps=2)
    saved = tree_map_only(torch.Tensor, lambda t: t.detach().cpu().clone(), first.state_dict())
    second = optim.Adam(model.parameters())
    second.load_state_dict(saved)
    if wrap.is_parallel and DEVICE != "cpu":
        assert all(state["exp_avg"].copy.is_cpu for state in second.state.values())
        assert first.state[model[0].weight]["exp_avg"].copy.is_cpu
    del saved
    train(model, second, steps=2)
    return result(wrap, model, first, second)


def case_an_optimizer_that_is_gone(wrap):
    model, before = net(wrap), set(shelf.rows)
    train(model, optimizer := optim.Adam(model.parameters()), steps=2)
    state, made = optimizer.state_dict()["state"], set(shelf.rows) - before
    train(model, optimizer := optim.Adam(model.parameters()), steps=1)
    seen = flat(copy.deepcopy(state))
    del state
    loss_of(model)
    assert not made & set(shelf.rows)
    return result(wrap, model, optimizer, **seen)


def case_weights_that_grow_or_are_converted(wrap):
    model = net(wrap)
    train(model, optim.Adam(model.parameters(), 0.01), steps=2)
    model.zero_grad()
    for weight, dim in ((model[0].weight, 0), (model[0].bias, 0), (model[2].weight, 1)):
        weight.data = torch.cat([weight.data, weight.data / 2], dim)
    train(model, optimizer := optim.Adam(model.parameters(), 0.01), steps=2)
    model.float()
    for moment in flat(optimizer.state).values():
        moment.data = moment.data.float()
    seen = {"gradient": model[0].weight.grad, **flat(copy.deepcopy(optimizer.state), "converted")}
    del moment
    train(model, optimizer, steps=3)
    return result(wrap, model, optimizer, **seen)


case_weights_that_grow_or_are_converted.tolerance = 1e-5


def case_a_thread_that_reads_while_it_trains(wrap):
    model, is_over = net(wrap), threading.Event()
    train(model, optimizer := optim.Adam(model.parameters(), 0.01), steps=1)

    def watch():
        while not is_over.is_set():
            optimizer.state[model[0].weight]["exp_avg"].detach().cpu().clone()

    (thread := threading.Thread(target=watch)).start()
    train(model, optimizer, steps=6)
    is_over.set()
    thread.join()
    train(model, optimizer, steps=1)
    return result(wrap, model, optimizer)


def case_an_update_that_fails(wrap):
    model = net(wrap)
    train(model, optimizer := optim.Adam(model.parameters()), steps=2)
    count = optimizer.state[model[3].bias].pop("step")
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    try:
        train(model, optimizer, steps=1)
    except KeyError:
        before[1]["state"][5]["step"] = count.clone()
        model.load_state_dict(before[0])
        optimizer.load_state_dict(before[1])
    del before
    train(model, optimizer, steps=2)
    return result(wrap, model, optimizer)


def case_a_step_that_is_compiled_later(wrap):
    model = net(wrap)
    train(model, optimizer := optim.SGD(model.parameters(), 0.1, 0.9), steps=2)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    train(model, optimizer, steps=2)
    return result(wrap, model, optimizer, is_divided=False)


for name in [name for name in globals() if name.startswith("case_")]:
    globals()[name].counts_work = False
