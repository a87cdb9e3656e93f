"""What can be saved, what is refused, and that a refusal loses nothing."""

import enum
import json
import math
import os
import re
import resource
import shutil
import signal
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from pathlib import Path

import abreast
import launch
import numpy as np
import pytest
import safetensors.torch
import torch
from abreast import CheckpointError, _resume
from abreast._resume import history
from abreast._runtime import report
from launch import plain, write
from torch import nn
from torch.optim import lr_scheduler as schedules
from torch.utils.data import DataLoader

Best = namedtuple("Best", "score epoch")
Phase = enum.Enum("Phase", "WARM COOL")


@dataclass(frozen=True)
class Settings:
    rate: float
    sizes: tuple


def save(folder, epochs=1, **objects):
    for _ in abreast.resume(folder, **objects).epochs(epochs):
        pass


def contents(folder):
    return {path: path.read_bytes() for path in folder.glob("*step-*/*")}


def test_plain_values_come_back_with_their_types(tmp_path):
    values = {
        "scalars": [None, True, 1, 1.0, -0.0, 1e-320, 0.1, 2**63, -(2**200), 1 + 2j],
        "infinite": (math.inf, -math.inf, math.nan),
        "text": ["", "naïve\n\0", os.fsdecode(b"\xff"), b"\0\xff", b"", bytearray(b"a")],
        7: {(1, "a"): 1, 1: 2, "1": 3, None: 4, 2.5: {}, "tensor": "x"},
        "numpy": [np.float32(0.1), np.float64(2), np.int64(3), np.bool_(True), np.str_("é")],
        "arrays": [np.arange(6).reshape(2, 3).T, np.array(["ab", "c"]), np.empty((0, 2))],
        "collections": [Counter(a=2), defaultdict(list, a=[1]), deque([1], 3), OrderedDict(b=1)],
        "more": [{1, 2}, frozenset({3}), range(1, 9, 2), Path("a/b"), ((), [])],
        "classes": [Best(0.5, 3), Phase.COOL, Settings(0.1, (1, 2))],
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("meta")],
    }
    save(tmp_path, values=values)
    abreast.resume(tmp_path, values=(restored := {}))
    assert repr(restored) == repr(values)


def test_long_histories_come_back(tmp_path):
    numbers = torch.arange(300.0)
    values = [numbers.tolist(), list(numbers), list(numbers.numpy()), [{"a": (1, None)}] * 300]
    values += [dict(enumerate("ab" * 150)), [*range(300), 2**70], [*numbers, torch.ones(2)]]
    save(tmp_path, values=values)
    abreast.resume(tmp_path, values=(restored := []))
    assert repr(restored) == repr(values)


def test_only_the_new_entries_of_a_history_are_copied_and_never_wrongly(tmp_path, monkeypatch):
    log = {"rows": [{"loss": 0.5} for _ in range(5000)], "by step": dict.fromkeys(range(5000))}
    objects = abreast.resume(tmp_path, log=log)._state.objects
    copied, snapshot = [], history.snapshot
    monkeypatch.setattr(history, "snapshot", lambda value: copied.append(1) or snapshot(value))
    for step in range(5000, 5010):
        copied.clear()
        held, expected = objects.hold(), repr(log)
        log["rows"][-1]["score"] = log["by step"][step] = step
        log["rows"].append({"loss": step})
    assert len(copied) < 50 and repr(held()[0]["log"]) == expected
    log["rows"][7]["loss"] = 0.25
    assert held() is None


def test_tensors_of_every_type_and_layout_come_back(tmp_path):
    base = torch.arange(12.0).reshape(3, 4)
    types = [
        "bool",
        "uint8",
        "int8",
        "int16",
        "uint32",
        "int64",
        "float8_e4m3fn",
        "float16",
        "bfloat16",
        "complex128",
    ]
    tensors = {name: base.to(getattr(torch, name)) for name in types} | {
        "strided": base.T[1:, ::2],
        "expanded": base[0].expand(5, 4),
        "scalar": base[1, 1],
        "empty": base[:0],
        "conjugate": (base * 1j).conj(),
        "sparse": base.to_sparse(),
        "a.b": base,
        "a": {"b": base + 1},
        "__metadata__": base + 2,
    }
    save(tmp_path, tensors=tensors)
    abreast.resume(tmp_path, tensors=(restored := {}))
    torch.testing.assert_close(restored, tensors, rtol=0, atol=0)


def test_counters_are_restored_in_place_and_new_ones_stay(tmp_path):
    save(tmp_path, counters={"history": [1, 2], "best": {"loss": 0.5}})
    counters = {"history": (history := []), "best": (best := {"loss": math.inf}), "new": 7}
    abreast.resume(tmp_path, counters=counters)
    assert (history, best, counters["new"]) == ([1, 2], {"loss": 0.5}, 7)


class Assorted(nn.Module):
    """Lazy, tied, sparse, spectrally normed and channels-last layers, and a generator."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.head.weight = self.embed.weight
        self.sparse = nn.Embedding(5, 4, sparse=True)
        self.lazy, self.never_called = nn.LazyLinear(4), nn.LazyBatchNorm1d()
        self.normed = nn.utils.spectral_norm(nn.Linear(4, 4))
        self.conv = nn.Conv2d(2, 4, (2, 1)).to(memory_format=torch.channels_last)
        self.generator, self.calls = torch.Generator().manual_seed(1), 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self, tokens):
        self.calls += 1
        x = self.normed(self.lazy(self.embed(tokens) + self.sparse(tokens))) / self.calls
        x = self.conv(x.view(-1, 2, 2, 1)).flatten(1) + torch.rand(4, generator=self.generator)
        return self.head(x)


SCHEDULES = {
    "plateau": lambda o: schedules.ReduceLROnPlateau(o, patience=0, threshold=0.5),
    "milestones": lambda o: schedules.MultiStepLR(o, [2, 6]),
    "sequence": lambda o: schedules.SequentialLR(
        o, [schedules.LambdaLR(o, lambda n: 1 / (n + 1)), schedules.CosineAnnealingLR(o, 4)], [5]
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_unusual_models_schedulers_and_scalers_resume_to_the_same_bits(name, tmp_path):
    def train(folder, stop_after=None):
        torch.manual_seed(0)
        model, scale = Assorted(), torch.ones((), requires_grad=True)
        dense = [p for key, p in model.named_parameters() if not key.startswith("sparse")]
        optimizer = torch.optim.AdamW([*dense, scale], lr=0.05)
        sparse = torch.optim.SGD(model.sparse.parameters(), lr=0.1, momentum=0.9)
        scheduler = SCHEDULES[name](optimizer)
        scaler = torch.amp.GradScaler("cpu", growth_interval=3)
        average = torch.optim.swa_utils.AveragedModel(model.head)
        loader = DataLoader(torch.arange(12) % 5, 3, shuffle=True)
        objects = {"optimizer": optimizer, "sparse": sparse, "scheduler": scheduler, "model": model}
        objects |= {"scale": scale, "scaler": scaler, "average": average, "absent": None}
        run = abreast.resume(folder, loader=loader, every=1, **objects)
        for _ in run.epochs(2):
            for tokens in loader:
                if run.step == stop_after:
                    return None
                loss = nn.functional.cross_entropy(model(tokens) * scale, tokens)
                model.zero_grad()
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.step(sparse)
                scaler.update()
                average.update_parameters(model.head)
                scheduler.step(*[loss.item()] if name == "plateau" else [])
        assert model.head.weight is model.embed.weight
        return (
            model(tokens).tolist(),
            scale.item(),
            scaler.get_scale(),
            average.module.bias.tolist(),
        )

    for step in (1, 3, 6):
        train(tmp_path / "broken", stop_after=step)
    assert train(tmp_path / "broken") == train(tmp_path / "whole")


def test_the_models_file_is_its_plain_state_dict_and_spent_gradients_stay_out(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    optimizer = torch.optim.SGD(model.parameters())
    for _ in abreast.resume(tmp_path, model=nn.DataParallel(model), optimizer=optimizer).epochs(2):
        optimizer.zero_grad()
        model(torch.rand(4, 3)).sum().backward()
        optimizer.step()

    stored = safetensors.torch.load_file(tmp_path / "step-00000002/model.safetensors")
    torch.testing.assert_close(stored, dict(model.state_dict()), rtol=0, atol=0)
    others = safetensors.torch.load_file(tmp_path / "step-00000002/_run.safetensors")
    assert not [name for name in others if "gradients" in name]


def test_a_save_holds_its_own_step_though_training_goes_on(tmp_path):
    weights = torch.zeros(1 << 24)  # Enough for its memory to be prepared in the background.
    for _ in abreast.resume(tmp_path, weights=weights, every=2, keep=None).epochs(4):
        weights += 1
    for step in (2, 4):
        stored = safetensors.torch.load_file(tmp_path / f"step-{step:08}/weights.safetensors")
        assert (stored["value"] == step).all()


def test_every_counts_batches_and_keep_prunes(tmp_path):
    loader = DataLoader(range(7))
    for _ in abreast.resume(tmp_path, loader=loader, every=np.int64(3), keep=4).epochs(2):
        list(loader)
    assert sorted(int(path.name[5:]) for path in tmp_path.glob("step-*")) == [6, 9, 12, 14]


def test_a_damaged_checkpoint_is_named_and_kept_and_the_one_before_is_used(tmp_path, capfd):
    model = nn.Linear(2, 2)
    save(tmp_path, 3, model=model, every=1)
    (tmp_path / "step-00000003/model.safetensors").write_bytes(b"")

    run = abreast.resume(tmp_path, model=model, keep=1)

    assert (run.step, run.resumed_from) == (2, tmp_path / "step-00000002")
    said = capfd.readouterr().err
    assert "step-00000003` is damaged: `model.safetensors` has 0 bytes" in said
    assert "; using `step-00000002`" in said
    assert list(run.epochs(3)) == [2]
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == [".lock", "damaged-step-00000003", "step-00000003"]


@pytest.mark.parametrize(
    ("model", "optimizer", "cause"),
    [
        (nn.Linear(2, 3), torch.optim.Adam, r"`weight` was \[2, 2\] and is now \[3, 2\]"),
        (nn.Linear(2, 2, bias=False), torch.optim.Adam, "`bias` is only in the checkpoint"),
        (nn.Sequential(nn.Linear(2, 2)), torch.optim.Adam, "`0.weight` is not in the checkpoint"),
        (nn.Linear(2, 2).double(), torch.optim.Adam, "was torch.float32 and is now torch.float64"),
        (nn.Linear(2, 2), torch.optim.SGD, "`optimizer` was Adam and is now SGD"),
    ],
)
def test_a_changed_model_is_refused_and_nothing_is_touched(model, optimizer, cause, tmp_path):
    first = nn.Linear(2, 2)
    save(tmp_path, model=first, optimizer=torch.optim.Adam(first.parameters()))
    files, weights = contents(tmp_path), [weight.tolist() for weight in model.parameters()]

    with pytest.raises(CheckpointError, match=cause):
        abreast.resume(tmp_path, model=model, optimizer=optimizer(model.parameters()))

    assert contents(tmp_path) == files
    assert [weight.tolist() for weight in model.parameters()] == weights


def test_a_renamed_object_is_refused(tmp_path):
    save(tmp_path, model=nn.Linear(2, 2))
    with pytest.raises(
        CheckpointError, match="`net` is not in the checkpoint, which holds `model`"
    ):
        abreast.resume(tmp_path, net=nn.Linear(2, 2))


def test_a_newer_format_is_refused_though_an_older_checkpoint_would_do(tmp_path):
    save(tmp_path, 2, counters={}, every=1)
    manifest = tmp_path / "step-00000002/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    files = contents(tmp_path)
    with pytest.raises(CheckpointError, match=r"newer format: version 2.*\nhint: upgrade"):
        abreast.resume(tmp_path, counters={})
    assert contents(tmp_path) == files


def test_a_full_disk_stops_the_run_and_keeps_the_last_checkpoint(tmp_path):
    model = nn.Linear(200, 200)
    save(tmp_path, model=model)
    files, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"model.safetensors.*\nhint: the disk"):
            save(tmp_path, 9, model=model, every=1, keep=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == files
    assert sorted(path.name for path in tmp_path.iterdir()) == [".lock", "step-00000001"]


def test_the_lock_bars_a_second_run_and_ends_with_the_first(tmp_path):
    abreast.resume(tmp_path / "busy", counters={})
    script = write(
        tmp_path,
        """
        import os, subprocess, abreast, torch
        try:
            abreast.resume("busy", counters={})
        except abreast.CheckpointError as error:
            print(error, flush=True)

        # All of the job's processes get the signal, as under a scheduler.
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(range(50))

        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        loader = torch.utils.data.DataLoader(Stream(), **options)
        for _ in abreast.resume("own", loader=loader).epochs(1):
            for batch in loader:
                if batch == 2:
                    subprocess.run(f"kill -TERM -{os.getpid()}", shell=True, start_new_session=True)
        """,
    )
    done = plain(script, cwd=tmp_path, check=False, start_new_session=True)

    assert f"is in use by another run (pid {os.getpid()})" in done.stdout
    assert done.returncode == 75, done.stderr
    assert abreast.resume(tmp_path / "own", loader=DataLoader(range(50))).step == 3


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_neither_holds_the_lock_nor_swallows_sigterm(tmp_path):
    abreast.resume(tmp_path, counters={})
    ready, tell = os.pipe()
    if (child := os.fork()) == 0:
        os.write(tell, b".")
        signal.alarm(60)
        signal.pause()
        os._exit(0)
    try:
        os.read(ready, 1)
        abreast.resume(tmp_path, counters={})
    finally:
        os.kill(child, signal.SIGTERM)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM


@pytest.mark.parametrize("change", ["nothing", "optimizer", "in place", "through data"])
def test_a_boundary_is_held_only_while_the_weights_are_unchanged(change, tmp_path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run = abreast.resume(tmp_path, model=model, optimizer=optimizer)
    held = run._state.objects.hold()
    model(torch.ones(2)).sum().backward()
    with torch.no_grad():
        {
            "nothing": lambda: None,
            "optimizer": optimizer.step,
            "in place": model.bias.neg_,
            "through data": lambda: model.bias.data.add_(1),
        }[change]()
    assert (held() is not None) == (change == "nothing")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"every": 0}, ValueError, "positive number of steps"),
        ({"every": 2.5}, ValueError, "positive number of steps"),
        ({"every": -1}, ValueError, "positive number of steps.*got -1"),
        ({"every": True}, ValueError, "positive number of steps.*got True"),
        ({"every": "0s"}, ValueError, "positive number of steps.*got '0s'"),
        ({"every": "500"}, ValueError, "could be steps or seconds"),
        ({"every": "10 parsecs"}, ValueError, "is not a duration"),
        ({"keep": 0}, ValueError, "at least 1"),
        ({"best": 0.5}, TypeError, "Keep plain values in a dict"),
        ({"loader": [1, 2]}, TypeError, "pass the DataLoader itself"),
        ({"../up": {}}, ValueError, "cannot name an object"),
        ({"state": {"a": [print]}}, CheckpointError, r"`state\['a'\]\[0\]`.*without pickle"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        abreast.resume(tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()


def test_state_that_holds_itself_is_refused(tmp_path):
    state = {}
    state["self"] = state
    with pytest.raises(CheckpointError, match="holds itself"):
        abreast.resume(tmp_path, state=state)


def fixture_script(folder, stop_after=None):
    """Wrote fixtures/format-1 with `stop_after=6`. Its result rests on no initialiser of torch."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2), nn.Dropout()).double()
    model[0].weight.data.copy_(torch.tensor([[1.0, 2.0], [-1.0, 0.5]]))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    scheduler = schedules.MultiStepLR(optimizer, [1])
    loader = DataLoader(torch.arange(24.0).double().view(12, 2).sin(), 3, shuffle=True)
    log = {"best": math.inf, "seen": [], "shape": (1, np.int64(2))}
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "log": log}
    run = abreast.resume(folder, loader=loader, every=6, **objects)
    for _ in run.epochs(2):
        for batch in loader:
            if run.step == stop_after:
                return _resume.finish()
            optimizer.zero_grad()
            (model(batch) - batch).square().sum().backward()
            optimizer.step()
            log["seen"].append(batch[0, 0].item())
        scheduler.step()
    return run.resumed_from, model.state_dict(), log


def test_a_checkpoint_of_the_first_release_still_resumes(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "fixtures/format-1", tmp_path / "old")
    resumed_from, *resumed = fixture_script(folder)
    _, *unbroken = fixture_script(tmp_path / "new")
    assert resumed_from.name == "step-00000006"
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=1e-9)


@pytest.mark.parametrize("is_complete", [False, True])
def test_state_that_was_left_out_is_named(is_complete, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(report, "_said", set())
    model, teacher = nn.Sequential(nn.Linear(2, 2)), nn.Linear(2, 2)
    head, average = model[0], torch.optim.swa_utils.AveragedModel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    warm_up = schedules.LinearLR(optimizer)
    scheduler = schedules.ChainedScheduler([warm_up])
    rest = {"scheduler": scheduler, "average": average} if is_complete else {}

    for _ in abreast.resume(tmp_path, model=model, optimizer=optimizer, every=1, **rest).epochs(3):
        (head(x := torch.randn(3, 2)) - teacher(x).detach()).square().sum().backward()
        optimizer.step(), scheduler.step(), average.update_parameters(model)

    named = set(re.findall(r"`(\w+)` \(\w+\) is not saved", capfd.readouterr().err))
    assert named == (set() if is_complete else {"scheduler", "warm_up", "average"})


def test_ctrl_c_says_where_the_next_start_goes_on(tmp_path):
    source = """
        import abreast

        for step in abreast.resume("kept", state={}, every=4).epochs(9):
            if step == 6:
                raise KeyboardInterrupt
    """
    done = launch.run(
        launch.ABREAST, "run", "-n", 2, write(tmp_path, source), check=False, cwd=tmp_path
    )
    assert done.stderr.count("stopped at step 6, and the next start goes on from step 4") == 1
