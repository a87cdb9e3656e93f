import json
from pathlib import Path

import pytest
import torch
from abreast._commands.check.digest import digest
from abreast._native.check import Recording
from launch import ABREAST, run, write
from safetensors import safe_open

SCRIPT = Path(__file__).with_name("checked.py")


@pytest.fixture
def check(tmp_path):
    def check(*words):
        command = [ABREAST, "check", "--devices", "cpu", *words]
        done = run(*command, check=False, cwd=tmp_path, env={"TMPDIR": str(tmp_path)})
        assert not list(tmp_path.glob("abreast-check-*"))
        return done

    return check


def test_float32_adam_and_batch_norm_are_the_same(check, tmp_path):
    done = check("-n", 3, SCRIPT)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "same: 10 steps on 3 workers and on one, within float32 rounding" in done.stdout
    rows = [line.split()[0] for line in done.stdout.splitlines()[1:7]]
    assert rows == ["initial", "batches", "outputs", "gradients", "weights", "buffers"]
    assert "warning" not in done.stdout
    assert not (tmp_path / "final.pt").exists()


@pytest.mark.parametrize(
    ("words", "step", "kind", "worker"),
    [
        (["--batch-norm", "local", SCRIPT, "bf16"], 1, "output", 0),
        (["-n", 3, SCRIPT, "rank-pixel"], 4, "batch", 2),
        pytest.param(["--batch-norm", "local", SCRIPT], 1, "output", 0, marks=pytest.mark.slow),
        pytest.param(["--draws", "independent", SCRIPT], 1, "output", 0, marks=pytest.mark.slow),
        pytest.param([SCRIPT, "scaled-lr"], 1, "weight", 0, marks=pytest.mark.slow),
    ],
)
def test_a_planted_fault_is_found_where_it_starts(check, words, step, kind, worker):
    done = check("--json", *words)
    result = json.loads(done.stdout)
    assert (done.returncode, result["verdict"]) == (1, "different"), done.stdout + done.stderr
    first = result["first_difference"]
    assert (first["step"], first["kind"], first["worker"]) == (step, kind, worker)
    assert first["tensor"].startswith("Sequential.")


@pytest.mark.slow
def test_bfloat16_rounding_is_no_fault(check):
    done = check("--json", SCRIPT, "bf16")
    result = json.loads(done.stdout)
    assert (result["verdict"], result["precision"], result["split"]) == ("same", "bfloat16", True)


@pytest.mark.slow
def test_a_script_that_fails_only_on_several_workers_is_different(check):
    done = check(SCRIPT, "follower-raises")
    assert done.returncode == 1
    assert "runs on one worker, but not on 2 workers" in done.stdout
    assert "ValueError: only here" in done.stderr


@pytest.mark.slow
def test_a_model_that_is_compiled_as_one_graph_is_checked(check, tmp_path):
    source = """
        import torch

        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 1))
        torch.compile(model, fullgraph=True, backend="eager")(torch.randn(6, 3)).sum().backward()
    """
    done = check(write(tmp_path, source))
    assert done.returncode == 0 and "never split" not in done.stdout, done.stdout + done.stderr


def test_a_real_runs_checkpoints_and_results_survive_a_check(check, tmp_path):
    source = """
        import abreast, torch

        model = abreast.parallel(torch.nn.Linear(3, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loader = torch.utils.data.DataLoader(torch.randn(8, 3), 4)
        run = abreast.resume("kept", model=model, optimizer=optimizer, loader=loader, every=1)
        for _ in run.epochs(2):
            for x in loader:
                model(x).square().mean().backward()
                optimizer.step()
            torch.save(model.state_dict(), "best.pt")
            open("log.csv", "w").close()
            open("new.txt", "w").write("only the check has written this")
    """
    (tmp_path / "kept/step-00000009").mkdir(parents=True)
    for name in ("best.pt", "log.csv"):
        (tmp_path / name).write_text(f"the real {name}")
    done = check(write(tmp_path, source))

    assert "same: 4 steps" in done.stdout
    assert [path.name for path in (tmp_path / "kept").rglob("*")] == ["step-00000009"]
    copies = {path.name: path.read_text() for path in tmp_path.glob("*.before-check*")}
    assert copies == {f"{name}.before-check": f"the real {name}" for name in ("best.pt", "log.csv")}
    assert all(name in done.stderr for name in copies)


def test_a_script_that_does_not_repeat_is_told_from_a_difference(check):
    done = check("--steps", 1, SCRIPT, "unseeded", "predict")
    assert done.returncode == 2
    assert "does not repeat" in done.stdout and "Sequential.input[0]" in done.stdout


def test_a_script_that_splits_nothing_and_learns_nothing_is_told_so(check):
    done = check("--steps", 1, "--explicit", SCRIPT, "unsplit", "predict")
    assert done.returncode == 0
    assert "never split anything" in done.stdout and "no backward pass" in done.stdout


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (None, "no such file"),
        ("1 / 0", "ZeroDivisionError"),
        ("print('hello')", "nothing to compare"),
        ("import argparse; argparse.ArgumentParser().error('bad flag')", "bad flag"),
    ],
)
def test_what_cannot_run_exits_with_2(check, tmp_path, source, words):
    done = check("--json", write(tmp_path, source) if source else "absent.py")
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (2, "failed")
    assert words in done.stderr


def test_a_digest_is_small_and_no_element_escapes_it():
    tensor = torch.randn(1_500_000, generator=torch.Generator().manual_seed(0))
    state = torch.get_rng_state()
    sample, fold = digest(tensor)
    assert len(sample) + len(fold) < 1200
    assert torch.tensor(fold).square().mean().item() == pytest.approx(1, rel=0.4)
    for position in 0, 777_777, len(tensor) - 1:
        assert digest(tensor.index_fill(0, torch.tensor(position), 9))[1] != fold
    assert torch.equal(state, torch.get_rng_state())


def test_a_recording_opens_with_other_tools(tmp_path):
    recording = Recording(tmp_path, 1)
    recording.add("weight", "Net.bias", "float16", [2], [0.5, -1.0], [])
    recording.write()
    with safe_open(tmp_path / "worker-1-step-1.safetensors", "pt") as file:
        assert file.get_tensor("weight/Net.bias/sample").tolist() == [0.5, -1.0]
        assert json.loads(file.metadata()["abreast.step"]) == {
            "version": 1,
            "precision": "float16",
            "split": False,
            "tensors": [{"kind": "weight", "name": "Net.bias", "dtype": "float16", "shape": [2]}],
        }
