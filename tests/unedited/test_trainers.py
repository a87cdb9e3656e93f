"""`make test-trainers`: the real packages run unchanged, and see one process."""

import json
import re
import sys
from pathlib import Path

import launch
import pytest

pytestmark = pytest.mark.trainers

SCRIPT = Path(__file__).with_name("trainers.py")
OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_OFFLINE": "1",
}
IN_A_BATCH_SCRIPT = {
    "SLURM_JOB_ID": "0",
    "SLURM_NTASKS": "4",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
}
RUN = [launch.ABREAST, "run", "--devices", "cpu"]
MPIEXEC = ["mpiexec", "--allow-run-as-root", "--oversubscribe", "-n", 2]


def observe(folder, *launcher, env=None):
    for name in ("home", "work"):
        (folder / name).mkdir()
    env = {"HOME": str(folder / "home"), **OFFLINE, **(env or {})}
    done = launch.run(*launcher, SCRIPT, cwd=folder / "work", env=env)
    files = [
        re.sub(r"tfevents.*|[\d-]{8,}|\w{3}\d\d_[^/]*", "#", str(path.relative_to(folder)))
        for path in (folder / "work").rglob("*")
        if path.is_file()
    ]
    return json.loads(done.stdout.splitlines()[-1]), sorted(files), done.stderr


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return observe(tmp_path_factory.mktemp("plain"), sys.executable)


@pytest.mark.parametrize(
    ("launcher", "env"),
    [
        ([*RUN, "-n", 3], {}),
        ([*RUN, "-n", 2], {**IN_A_BATCH_SCRIPT, "LOCAL_RANK": "0", "PMI_SIZE": "4"}),
        ([*MPIEXEC, *RUN], {}),
    ],
    ids=["three", "in a batch script", "under MPI"],
)
def test_they_give_the_same_numbers_and_files(plain, launcher, env, tmp_path):
    numbers, files, said = observe(tmp_path, *launcher, env=env)
    for case, want in plain[0].items():
        assert numbers[case] == pytest.approx(want, abs=1e-6), case  # Their losses are float32.
    assert files == plain[1]
    assert "several workers" not in said and "not all workers" not in said
    assert "did all the work" not in said
