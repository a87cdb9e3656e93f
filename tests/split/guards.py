"""Falls out of step, or misuses `parallel`, in many ways, and prints each error as JSON."""

import contextlib
import io
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import abreast
import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

RANK = abreast.rank()


def model_of(forward=None, **options):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.other = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return forward(self, x) if forward else self.layer(x)

    torch.manual_seed(0)
    return abreast.parallel(Net(), **options)


def unseeded_data():
    model_of()(
        torch.from_numpy(np.frombuffer(bytearray(os.urandom(24)), np.uint8)).view(6, 4).float()
    )


def batches_of_other_sizes():
    model_of()(torch.ones(6 + RANK, 4))


def seed_by_rank():
    model = model_of()
    torch.manual_seed(RANK)
    model(torch.ones(6, 4))


def weights_by_rank():
    model = model_of()
    model.layer.bias.data += RANK
    model(torch.ones(6, 4))


def branch_by_rank_inside():
    model_of(lambda m, x: m.layer(x).tanh() if RANK else m.layer(x).relu())(torch.ones(6, 4))


def evaluation_on_the_lead():
    model = model_of()
    if RANK == 0:
        model.eval()(torch.ones(6, 4))
    else:
        model(torch.ones(6, 4))


def targets_by_rank():
    scores = model_of()(torch.ones(6, 4))
    nn.functional.cross_entropy(scores, torch.arange(6).roll(RANK) % 4).backward()


def targets_of_a_large_result_by_rank():
    scores = model_of()(torch.ones(90_000, 4))
    nn.functional.cross_entropy(scores, (torch.arange(90_000) + RANK) % 4 // 3 * RANK).backward()


def one_wrong_label_of_many():
    scores, labels = model_of()(torch.ones(90_000, 4)), torch.arange(90_000) % 4
    labels[45_001] += RANK > 0
    nn.functional.cross_entropy(scores, labels).backward()


def loss_scaled_by_rank():
    (model_of(lambda m, x: m.layer(x).mean())(torch.ones(6, 4)) * (1 + RANK)).backward()


def rounding_drift():
    model = model_of()
    model.layer.weight.data *= 1 + RANK * 2e-7
    model(torch.ones(6, 4))
    assert torch.equal(model.layer.weight, abreast.once(model.layer.weight.detach))


class _Full(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        if RANK == 1 and func is torch.ops.aten.tanh.default:
            raise torch.OutOfMemoryError("no room for tanh")
        return func(*args, **(kwargs or {}))


def out_of_memory_on_one_worker():
    model = model_of(lambda m, x: nn.functional.dropout(m.layer(x).tanh()))
    try:
        with _Full():
            model(torch.ones(6, 4))
    except torch.OutOfMemoryError:
        model(torch.ones(6, 4)).sum().backward()  # All workers are here, and go on together.
        raise


def _native(module, x):
    return module.other(module.layer(x))


def _reads_memory(x):
    return torch.utils.dlpack.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach())) + x


def native_code():
    model = model_of(_native)
    model.other.forward = _reads_memory
    model(torch.ones(6, 4))


def native_code_run_whole():
    model = model_of(_native, whole=["other"])
    model.other.forward = _reads_memory
    model(torch.ones(6, 4)).sum().backward()


def native_code_that_hides_its_operations():
    def forward(module, x):
        hidden = module.layer(x)
        with torch.no_grad():  # As in a Function that is written in C++.
            return torch._C._dispatch_call_boxed(torch.ops.aten.tanh.default._handle, hidden)

    model_of(forward)(torch.ones(6, 4))


def read_by_a_thread_that_was_not_handed_it():
    shared, is_there = [], threading.Event()
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(lambda: is_there.wait(60) and shared[0].numpy())
        shared.append(model_of()(torch.ones(90_000, 4)).detach())
        is_there.set()
        reading.result()


def split_along_no_dimension():
    model_of(split={"x": 2})(torch.ones(6, 4))


def changed_under_max_rows():
    x = torch.ones(6000, 4)
    model = model_of(lambda m, x: m.layer(x)[:, None].expand(-1, 99, -1) + x[:, None], max_rows=999)
    y = model(x)
    x += 1
    y.sum()


found = {}
for case in (
    unseeded_data,
    batches_of_other_sizes,
    seed_by_rank,
    weights_by_rank,
    branch_by_rank_inside,
    evaluation_on_the_lead,
    targets_by_rank,
    targets_of_a_large_result_by_rank,
    one_wrong_label_of_many,
    loss_scaled_by_rank,
    rounding_drift,
    out_of_memory_on_one_worker,
    native_code,
    native_code_run_whole,
    native_code_that_hides_its_operations,
    read_by_a_thread_that_was_not_handed_it,
    split_along_no_dimension,
    changed_under_max_rows,
):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            case()
            found[case.__name__] = "no error"
        except Exception as error:
            found[case.__name__] = f"{type(error).__name__}: {error}\n{said.getvalue()}"
print(json.dumps(found))
