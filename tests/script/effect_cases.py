"""Runs every case on every worker, in the current folder, and leaves each worker's findings."""

import errno
import fcntl
import gzip
import io
import json
import os
import random
import resource
import sys
import threading
import time
import traceback
from pathlib import Path
from unittest.mock import patch

import abreast
import numpy as np
import pytest
import torch
from torch import nn, save
from torch.utils._python_dispatch import TorchDispatchMode

RANK = abreast.rank()
CASES = []


def case(function):
    CASES.append(function)
    return function


def append(path, text):
    with Path(path).open("a") as file:
        file.write(text)
    return os.getpid()


class Counted:
    """Leaves a mark each time that it is pickled."""

    def __init__(self, marks):
        self.marks = marks

    def __reduce__(self):
        os.mkdir(f"{self.marks}/{RANK}")  # noqa: PTH102
        return int, (RANK,)


class Fussy(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code, self.lock = code, threading.Lock()


def fail(error):
    raise error


def convnet():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Dropout()).double()


@case
def what_comes_through_once_lands_on_the_workers_own_card():
    """As under torchrun, where each sees all cards. Tensors of ten floats stand for a card's."""
    card, places = f"cuda:{RANK}", {}

    def land(storage, location):
        places[storage.data_ptr()] = location
        return storage

    registry = [(0, lambda storage: card if storage.nbytes() == 40 else "cpu", land)]
    cuda = {"is_initialized": lambda: True, "init": lambda: None, "current_device": lambda: RANK}
    tensor, devices = torch.arange(10.0), [torch.device(card), torch.device("cuda:77")]
    with (
        patch.object(torch.serialization, "_package_registry", registry),
        patch.multiple(torch.cuda, default_generators=[torch.Generator()] * 3, **cuda),
    ):
        whole, half, small, named = abreast.once(
            lambda: (tensor, tensor[5:], torch.ones(3), devices)
        )
        with pytest.raises(ValueError) as raised:
            abreast.once(fail, ValueError(tensor))
    assert named == devices and whole[5:].data_ptr() == half.data_ptr()
    if RANK > 0:
        landed = [places[each.data_ptr()] for each in (whole, small, raised.value.args[0])]
        assert landed == [card, "cpu", card]


@case
def once_runs_once_and_all_get_its_result():
    pid = abreast.once(append, "calls.txt", text="x")
    assert Path("calls.txt").read_text() == "x"
    assert (pid == os.getpid()) == (RANK == 0)
    assert abreast.once(dict, fn=1) == {"fn": 1}


@case
def once_keeps_tensors_that_share_memory():
    whole, part = abreast.once(lambda: (x := torch.arange(1e6), x[1:]))
    whole[1] = -1
    assert part[0] == -1 and part[-1] == 999_999


@case
def once_hands_over_the_generators():
    def draws():
        return torch.rand(1).item(), np.random.rand(), random.random()

    def seed():
        torch.manual_seed(1), np.random.seed(1), random.seed(1)

    seed()
    expected = draws(), draws()
    seed()
    assert (abreast.once(draws), draws()) == expected


@case
def once_raises_everywhere():
    class Local(KeyError):
        pass

    with pytest.raises(FileNotFoundError) as missing:
        abreast.once(open, "absent")
    assert (missing.value.errno, missing.value.filename) == (errno.ENOENT, "absent")
    with pytest.raises(Fussy, match=r"^7: no$") as fussy:
        abreast.once(fail, Fussy(7, "no"))
    assert fussy.value.code == 7
    with pytest.raises(Local):
        abreast.once(fail, Local("key"))
    with pytest.raises(SystemExit) as stop:
        abreast.once(sys.exit, 3)
    assert stop.value.code == 3
    with pytest.raises(StopIteration, match="spent"):
        abreast.once(fail, StopIteration("spent"))


@case
def once_refuses_what_cannot_travel():
    class Unreadable:
        def __reduce__(self):
            return int, ("not a number",)

    with pytest.raises(abreast.AbreastError, match=r"of type lock, can't be pickled"):
        abreast.once(threading.Lock)
    with pytest.raises(abreast.AbreastError, match=r"worker 1 can't unpickle"):
        abreast.once(Unreadable)
    with pytest.raises(TypeError, match="needs a function"):
        abreast.once(None)


@case
def once_may_hold_another_once_a_save_and_a_model_call():
    model, x = abreast.parallel(convnet().eval()), torch.randn(6, 1, 4, 4).double()

    def inside():
        torch.save(model(x).detach(), "inside.pt")
        return abreast.once(torch.load, "inside.pt")

    torch.testing.assert_close(abreast.once(inside), model(x).detach())


@case
def once_can_read_an_output_that_is_still_shared():
    x = torch.randn(6, 1, 256, 256).double()
    expected = convnet()(x).sum().item()
    output = abreast.parallel(convnet())(x)
    assert abreast.once(lambda: output.sum().item()) == pytest.approx(expected)


@case
def save_is_written_once_by_the_lead():
    Path("marks").mkdir(exist_ok=True)
    save(Counted("marks"), Path("counted.pt"))
    assert torch.load("counted.pt", weights_only=False) == 0
    assert [mark.name for mark in Path("marks").iterdir()] == ["0"]


@case
def save_is_readable_at_once_and_not_overwritten_early():
    for number in range(30):
        torch.save(torch.full((1000,), number), "again.pt")
        assert torch.load("again.pt")[-1] == number


@case
def save_to_a_path_of_each_workers_own():
    torch.save(RANK, f"own-{RANK}.pt")
    assert torch.load(f"own-{RANK}.pt") == RANK


@case
def save_to_open_files_and_to_memory():
    with Path("two.pt").open("wb") as file:
        for number in 1, 2:
            torch.save(number, file, _use_new_zipfile_serialization=False)
    with Path("two.pt").open("rb") as file:
        assert [torch.load(file, weights_only=False) for _ in range(2)] == [1, 2]
        assert file.read() == b""
    memory = io.BytesIO()
    with gzip.open(memory, "wb") as zipped:
        torch.save(RANK, zipped)
    assert torch.load(io.BytesIO(gzip.decompress(memory.getvalue()))) == RANK


@case
def save_on_only_some_workers_neither_hangs_nor_dawdles():
    start = time.monotonic()
    for saver in range(abreast.workers()):
        if saver == RANK:
            torch.save(saver, "some.pt")
        assert abreast.once(torch.load, "some.pt") == saver
    assert time.monotonic() - start < 5 * abreast.workers()


@case
def save_under_a_file_lock_does_not_hang():
    with Path("cache.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not Path("cache.pt").exists():
            torch.save("cached", "cache.pt")
    assert torch.load("cache.pt") == "cached"


@case
def save_that_fails_leaves_the_old_file_and_raises_everywhere():
    Path("full").mkdir(exist_ok=True)
    torch.save("old", "full/model.pt")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises((OSError, RuntimeError)):
            torch.save(torch.zeros(1_000_000), "full/model.pt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(RuntimeError, match="does not exist"):
        torch.save(1, "absent/model.pt")
    assert torch.load("full/model.pt") == "old"
    assert [path.name for path in Path("full").iterdir()] == ["model.pt"]


@case
def save_keeps_a_link_and_the_mode():
    torch.save(1, "target.pt")
    abreast.once(os.chmod, "target.pt", 0o600)
    abreast.once(os.symlink, "target.pt", "link.pt")
    torch.save(2, "link.pt")
    torch.save(3, os.devnull)
    assert Path("link.pt").is_symlink() and torch.load("target.pt") == 2
    assert Path("target.pt").stat().st_mode & 0o777 == 0o600
    assert Path(os.devnull).is_char_device()


@case
def save_of_an_output_that_is_still_shared_gives_a_plain_tensor():
    x = torch.randn(6, 1, 256, 256).double()
    expected = convnet()(x).detach()
    torch.save({"output": abreast.parallel(convnet())(x).detach()}, "output.pt")
    torch.testing.assert_close(torch.load("output.pt")["output"], expected)


@case
def files_that_are_written_by_all_or_by_one():
    Path("everyone.txt").write_text("each worker writes this")
    Path(f"own-{RANK}.txt").write_text("only one writes this")
    abreast.once(Path("lead.txt").write_text, "only one writes this")


@case
def only_the_lead_has_a_wandb_run():
    import wandb

    assert wandb.init(project="test") == ("online" if RANK == 0 else "disabled")
    assert wandb.init(mode="offline") == ("offline" if RANK == 0 else "disabled")


class Rows(TorchDispatchMode):
    """Notes the rows of the last matrix product that this worker really computed."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor and kind is not nn.Parameter for kind in types):
            return NotImplemented
        if func is torch.ops.aten.addmm.default:
            self.rows = len(args[1])
        return func(*args, **(kwargs or {}))


def rows_computed(model, *inputs):
    """Calls the model. Returns its output, and whether this worker had only some of 12 rows."""
    with Rows() as seen:
        return model(*inputs), seen.rows < 12


@case
def a_guard_on_the_device_count_still_splits():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))
    if torch.cuda.device_count() > 1:
        model = nn.DataParallel(model)
    model(torch.ones(12, 4))
    assert rows_computed(model, torch.ones(12, 4))[1]
    assert next(iter(model.state_dict())) == "0.weight"


@case
def data_parallel_keeps_its_module_and_keys_and_splits():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.linear, self.norm = nn.Linear(4, 3).double(), nn.BatchNorm1d(3).double()

        def forward(self, x):
            return self.norm(self.linear(x.sum(0))).pow(3).mean()

    class Transparent(nn.DataParallel):
        def __getattr__(self, name):
            try:
                return super().__getattr__(name)
            except AttributeError:
                return getattr(self.module, name)

    x, plain = torch.randn(5, 12, 4).double(), Net()
    plain(x).backward()
    for wrapper in nn.DataParallel, Transparent:
        model = wrapper(net := Net(), device_ids=[0, 1], output_device=1, dim=1)
        loss, split = rows_computed(model, x)
        loss.mean().backward()
        assert split and type(model) is wrapper and model.module is net
        assert list(model.state_dict()) == [f"module.{key}" for key in plain.state_dict()]
        torch.testing.assert_close(net.linear.weight.grad, plain.linear.weight.grad)
    loss, split = rows_computed(nn.parallel.data_parallel, Net(), x, [0, 1])
    assert split and loss.item() == pytest.approx(plain(x).item())


if __name__ == "__main__":
    sys.path.insert(0, "stand-ins")
    findings = {}
    for function in CASES:
        abreast.once(int)
        try:
            function()
            findings[function.__name__] = "passed"
        except (Exception, pytest.fail.Exception):
            findings[function.__name__] = traceback.format_exc()
    Path(f"findings-{RANK}.json").write_text(json.dumps(findings))
