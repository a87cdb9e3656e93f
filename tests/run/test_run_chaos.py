"""Training survives faults, and ends with the weights of an unbroken plain run."""

import signal

import pytest
from chaos import TRAINER, Fault, endure, unbroken, weights

EPOCHS = 8


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return unbroken(tmp_path_factory.mktemp("chaos") / "unbroken", EPOCHS)


def test_survivors_of_the_lead_save_so_that_no_finished_step_is_lost(project, reference):
    never = 10_000
    done = project.run("-n", 3, "--restarts", 1, TRAINER, EPOCHS, never, 0, 17)
    assert done.returncode == 0, done.stderr
    assert "worker 0 of 3 was killed by SIGKILL after step 16" in done.stderr
    assert "leaked" not in done.stderr
    steps = (project.folder / "steps.txt").read_text().split()
    assert steps == [str(step) for step in range(1, 11 * EPOCHS + 1)]
    assert weights(project) == pytest.approx(reference, rel=0, abs=1e-9)


def test_a_worker_lost_in_validation_costs_one_step_and_the_script_goes_on(project, reference):
    done = project.run("-n", 2, "--restarts", 1, TRAINER, EPOCHS, 10_000, 0, -22)
    assert done.returncode == 0, done.stderr
    assert "at step 21, epoch 1" in done.stderr
    assert weights(project) == pytest.approx(reference, rel=0, abs=1e-9)


def test_a_few_faults_of_make_chaos(tmp_path, reference):
    faults = [
        Fault("launcher", signal.SIGKILL, "in a save", steps=5, chance=0.5),
        Fault("follower", signal.SIGSTOP, "in validation", steps=2, chance=0.9),
        Fault("launcher", signal.SIGTERM, "in a step", steps=3, chance=0.2),
    ]
    assert len(endure(tmp_path / "trials", faults, EPOCHS, reference, "divided")) == len(faults)
