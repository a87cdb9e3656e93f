"""`-n auto` and `--plan`. Decisions that depend on a clock are tested in Rust, on given timings."""

import json
import os
import re
from pathlib import Path

import launch
import pytest

SCRIPT = Path(__file__).with_name("planned.py")
TINY = """
    import torch, abreast

    torch.manual_seed(0)
    model = abreast.parallel(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2)))
    for step in range(30):
        model.zero_grad()
        model(torch.randn(6, 8)).square().mean().backward()
        for weight in model.parameters():
            weight.data -= 0.1 * weight.grad
    print(abreast.workers(), torch.get_num_threads(), weight.tolist(), torch.rand(()).item())
"""
needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="auto would take one")


def abreast_run(*words, **options):
    return launch.run(launch.ABREAST, "run", "--devices", "cpu", *words, **options)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    launch.plain(SCRIPT, folder)
    return json.loads((folder / "result.json").read_text())


# A step has three calls, and the generator's graph awaits its backward at the last of them. It
# holds rows, so the workers stay until it has run.
@pytest.mark.parametrize(
    ("plan", "steps_together"), [("3,4:5+1+2,9:1", 3), ("2,6:1", 2)], ids=["shifted", "held up"]
)
def test_a_run_that_sheds_mid_epoch_ends_as_the_plain_script(plan, steps_together, plain, tmp_path):
    done = abreast_run("--plan", plan, SCRIPT, tmp_path)
    result, workers = json.loads((tmp_path / "result.json").read_text()), int(plan[0])

    assert result["workers"] == [workers] * steps_together + [1] * (16 - steps_together)
    for key in ("losses", "weights", "draw"):
        assert result[key] == pytest.approx(plain[key], rel=1e-9, abs=1e-9), key
    assert f"going on with 1 worker of {workers}" in done.stderr
    assert ("shares of 62% + 12% + 25%" in done.stderr) == (workers == 3)
    assert len(list(tmp_path.glob("exited-*"))) == 1  # Only the lead's exit handlers run.
    assert (tmp_path / "weights.pt").exists()
    assert any((tmp_path / "checkpoints").iterdir())


def test_a_run_may_shed_some_workers_and_then_more(plain, tmp_path):
    """Each is due at a step's last call, and waits for the backward of the earlier shares."""
    done = abreast_run("--plan", "5,3:2+1+1,15:1+1", SCRIPT, tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())

    assert result["workers"] == [5] + [3] * 4 + [2] * 11
    for key in ("losses", "weights", "draw"):
        assert result[key] == pytest.approx(plain[key], rel=1e-9, abs=1e-9), key
    assert "going on with 3 workers of 5, with shares of 50% + 25% + 25%" in done.stderr
    assert len(list(tmp_path.glob("exited-*"))) == 2


@needs_two_cores
def test_auto_sheds_for_a_tiny_model_and_its_plan_repeats_the_bits(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    script = launch.write(tmp_path, TINY)
    auto = abreast_run(script)

    [line] = [line for line in auto.stderr.splitlines() if "going on with 1 worker" in line]
    assert re.search(r"a step takes .* and about .* on one", line)
    workers, threads = map(int, auto.stdout.split()[:2])
    assert workers == 1
    assert threads > 1
    assert (
        abreast_run("--plan", re.search(r"`--plan (\S+)`", line)[1], script).stdout == auto.stdout
    )


def test_a_count_is_obeyed_however_small_the_model(tmp_path):
    done = launch.on_workers(2, launch.write(tmp_path, TINY))
    assert done.stdout.split()[0] == "2"
    assert "--plan" not in done.stderr


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--plan", "2,8"], "`8` lacks a `:`"),
        (["--plan", "2,8:1+1+1"], "more shares than the 2 workers"),
        (["--plan", "2,8:1", "-n", "3"], "cannot follow `--plan 2,8:1` on 3 workers"),
    ],
)
def test_a_wrong_plan_is_refused(words, complaint, tmp_path):
    done = abreast_run(*words, launch.write(tmp_path, "print('ran')"), check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr


def test_the_gpus_that_are_kept_start_an_engine_of_their_own(tmp_path, monkeypatch):
    """Gloo stands in for NCCL."""
    monkeypatch.setenv("ABREAST_SELF_TEST_TIMEOUT", "0")
    script = """
        import os, torch, abreast
        from abreast._transport import connect, gpu

        gpu.card_of = lambda device: gpu.Card(f"card {abreast.rank()}", "cuda:0", False)
        link = gpu.WithGpus(connect(), "127.0.0.1", "cpu")
        link.sum(before := torch.ones(1), "a sum")
        link.keep(2, "shedding")
        if abreast.rank() == 2:
            os._exit(0)
        link.sum(after := torch.ones(1), "a sum")
        print(before.item(), after.item(), link.route)
        link.close()
    """
    assert launch.on_workers(3, launch.write(tmp_path, script)).stdout == "3.0 2.0 NCCL\n"
