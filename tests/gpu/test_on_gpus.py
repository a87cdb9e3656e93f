"""`make gpu-check`. With a single card, workers share it, which tests everything but NCCL."""

import json
import re
import sys
from pathlib import Path

import launch
import pytest
import sameness

pytestmark = pytest.mark.gpu

HERE, TESTS = Path(__file__).parent, launch.ROOT / "tests"


@pytest.fixture(scope="module")
def cards():
    gpus = json.loads(launch.run(launch.ABREAST, "devices", "--json").stdout)["gpus"]
    count = sum(gpu["state"] == "free" for gpu in gpus)
    assert count, "no GPU is free"
    return count


@pytest.fixture
def on_gpus(cards):
    def run(workers, *command, **options):
        flags = ["-n", workers, "--devices", "gpu", *["--share-devices"] * (workers > cards)]
        return launch.run(launch.ABREAST, "run", *flags, *command, **options)

    return run


def assert_all_same(folder, workers):
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(workers)]
    for case in ranks[0]:
        sameness.assert_same([rank[case] for rank in ranks])


@pytest.mark.parametrize("workers", [2, 3])
def test_the_corpus_is_the_same_on_gpus(on_gpus, workers, tmp_path):
    cases = sorted(TESTS.glob("corpus/cases/*.py"))
    on_gpus(workers, TESTS / "devices/on_device.py", "cuda", tmp_path, *cases)
    assert_all_same(tmp_path, workers)


@pytest.mark.parametrize("workers", [2, 3])
def test_fused_kernels_and_streams(on_gpus, workers, tmp_path):
    on_gpus(workers, TESTS / "sameness.py", "--into", tmp_path, HERE / "cuda_cases.py")
    assert_all_same(tmp_path, workers)


def test_the_same_through_nccl_even_on_one_card(on_gpus, tmp_path):
    script = HERE / "as_if_apart.py", TESTS / "sameness.py"
    assert "route: NCCL" in on_gpus(2, *script, "--into", tmp_path, HERE / "cuda_cases.py").stdout
    assert_all_same(tmp_path, 2)


def test_a_divided_optimizer(on_gpus, tmp_path):
    script = HERE / "as_if_apart.py", TESTS / "sameness.py", "--into", tmp_path
    env = {"TEST_DEVICE": "cuda", "ABREAST_OPTIMIZER_STATE": "divided"}
    on_gpus(2, *script, TESTS / "optim/optimizer_cases.py", env=env)
    assert_all_same(tmp_path, 2)


def test_the_collectives_under_torchrun(cards, tmp_path):
    script, workers = TESTS / "launchers/engine_cases.py", min(max(cards, 2), 3)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    env = {"ABREAST_SHARE_DEVICES": "1"} if cards == 1 else {}
    done = launch.run(*torchrun, "--nproc-per-node", workers, script, tmp_path, "cuda", env=env)
    cases = re.findall(r"^def (case_\w+)", script.read_text(), re.MULTILINE)
    assert all(done.stdout.count(case) == workers for case in cases)


def test_a_script_that_names_another_card_gets_a_clear_error(on_gpus, tmp_path):
    script = launch.write(tmp_path, "import torch; torch.ones(1, device='cuda:1')")
    assert "sees only its own GPU" in on_gpus(2, script, check=False).stderr


def test_steady_steps_do_not_wait_for_the_gpu_and_how_fast_they_are(on_gpus, cards):
    times = {}
    for workers in sorted({1, min(2, cards), cards}):
        report = json.loads(on_gpus(workers, HERE / "steady_steps.py").stdout)
        times[workers] = report["seconds"] / report["steps"]
        speed_up = times[1] / times[workers]
        print(f"\n{workers} GPUs: {times[workers] * 1e3:.1f} ms a step, {speed_up:.2f}x", end="")
        # The workers' weights are compared every two seconds, and at calls 64 and 128.
        assert report["waits"] <= report["seconds"] / 2 + 3
