import json
from functools import cache
from pathlib import Path

import pytest
from launch import on_workers

SCRIPT = Path(__file__).with_name("counting.py")


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    @cache
    def counted(workers, recorded=True):
        runs = tmp_path_factory.mktemp("runs") if recorded else SCRIPT / "no-folder"
        env = {"ABREAST_RUNS_DIR": str(runs), "OMP_NUM_THREADS": "1"}
        done = on_workers(workers, SCRIPT, flags=["--seed", 1], env=env)
        assert ("steps/s" in done.stderr) == recorded, done.stderr
        assert "record.py" not in done.stderr
        return json.loads(done.stdout)

    return counted


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(
    ("case", "steps", "samples"),
    [
        ("by_hand", 3, 18),
        ("accumulating", 3, 36),
        ("adversarial", 5, 30),
        ("penalised", 3, 18),
        ("loading", 3, 16),
    ],
)
def test_steps_and_samples_are_the_scripts_own(counted, workers, case, steps, samples):
    found = counted(workers)[case]
    assert (found["count"], found["samples"]) == (steps, samples)
    assert found["rows"] == pytest.approx(samples / workers, abs=1)


@pytest.mark.parametrize("workers", [1, 3])
def test_only_loading_that_the_script_waits_for_is_waiting_for_data(counted, workers):
    assert counted(workers)["loading"]["data"] >= 16 * 0.02
    assert counted(workers)["loading_ahead"].get("data", 0) < 0.02


def test_steps_are_counted_under_torch_compile(counted):
    assert counted(1)["compiled"]["count"] in (3, 4)


def test_recording_adds_no_collective_and_a_run_that_cannot_record_goes_on(counted):
    recorded, unrecorded = counted(3), counted(3, recorded=False)
    assert not unrecorded["loading"]
    assert recorded["traffic"] == unrecorded["traffic"] != {}
    assert recorded["weights"] == unrecorded["weights"]
