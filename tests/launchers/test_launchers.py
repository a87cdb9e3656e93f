"""One script gives the plain result under the launchers that clusters have."""

import sys

import abreast
import jobs
import launch
import pytest
from abreast._native import cli


def test_torchrun_with_a_script_that_has_its_own_process_group(tmp_path):
    address = ["--master-addr", "127.0.0.1", "--master-port", jobs.free_port()]
    done = launch.run(
        *jobs.TORCHRUN, *address, "--nproc-per-node", 2, jobs.TRAIN, tmp_path, "own-group"
    )
    jobs.assert_plain_result(tmp_path, 2, "SharedMemory")
    assert done.stdout == "rank 0 speaks\n"
    assert done.stderr.count("the ranks take the lead's seed at train.py") == 1


def test_mpiexec_with_abreast_run_equals_abreast_run_alone(tmp_path):
    flags = ["--seed", 7, "--devices", "cpu"]
    done = launch.run(*jobs.MPIEXEC, "-n", 3, launch.ABREAST, "run", *flags, jobs.TRAIN, tmp_path)
    losses = jobs.assert_plain_result(tmp_path, 3, "SharedMemory")
    assert "3 workers under Open MPI" in done.stderr and done.stdout == "rank 0 speaks\n"

    launch.on_workers(2, jobs.TRAIN, tmp_path, flags=flags[:2])
    assert jobs.assert_plain_result(tmp_path, 2, "SharedMemory") == pytest.approx(losses, abs=1e-9)


def test_ranks_on_several_machines(tmp_path):
    with jobs.unsupervised(2, jobs.TRAIN, tmp_path) as ranks:
        ended = jobs.endings(ranks)
    assert [code for code, *_ in ended] == [0, 0], ended
    jobs.assert_plain_result(tmp_path, 2, "Network")


@pytest.mark.parametrize(
    ("local", "twist", "error"),
    [(2, "fail", "WorkerLost: worker 1"), (1, "leave", "worker 1: the end of the script")],
)
def test_a_rank_that_goes_ends_the_others_with_its_name(tmp_path, local, twist, error):
    with jobs.unsupervised(2, jobs.TRAIN, tmp_path, twist, local=local) as ranks:
        (code, _, said), (own_code, _, own_words) = jobs.endings(ranks)
    assert code == own_code == 1 and error in said, said
    assert ("KeyError: 'rank 1 fails'" in own_words) == (twist == "fail")


@pytest.mark.parametrize(
    "variables",
    [
        "RANK=1 WORLD_SIZE=4 LOCAL_RANK=1",
        "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=4 SLURM_JOB_ID=5 SLURM_STEP_ID=-5",
    ],
)
def test_stray_variables_and_batch_scripts_make_no_rank(variables):
    env = dict(pair.split("=") for pair in variables.split())
    code = "import abreast; print(abreast.once(abreast.workers), abreast.rank())"
    assert launch.run(sys.executable, "-c", code, env=env).stdout == "1 0\n"


def test_a_rank_that_is_left_alone_says_whom_it_waited_for():
    env = {"RANK": "0", "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1"}
    env |= {"MASTER_PORT": str(jobs.free_port()), "ABREAST_JOIN_TIMEOUT": "1000 ms"}
    code = "import abreast.backend; print('imported'); abreast.once(print)"
    done = launch.run(sys.executable, "-c", code, env=env, check=False)
    assert done.stdout == "imported\n" and "ranks 1, 2 did not come to 127.0.0.1" in done.stderr


def test_a_time_limit_is_a_number_or_a_duration(monkeypatch):
    def limit(text):
        monkeypatch.setenv("ABREAST_JOIN_TIMEOUT", text)
        return cli.time_limit("ABREAST_JOIN_TIMEOUT", 600)

    assert [limit(text) for text in ("", "0", "2.5s", "1e3", "2min")] == [600, 0, 2.5, 1000, 120]
    with pytest.raises(abreast.AbreastError, match="ABREAST_JOIN_TIMEOUT: `-1` is not a duration"):
        limit("-1")


def test_a_count_that_differs_from_the_launchers_is_refused():
    command = [*jobs.MPIEXEC, "-n", 2, launch.ABREAST, "run", "-n", 8, jobs.TRAIN]
    done = launch.run(*command, check=False)
    assert done.returncode == 2 and "Open MPI has started 2 ranks" in done.stderr
