"""One script gives the plain result under the launchers that clusters have."""

import os
import sys

import abreast
import jobs
import launch
import pytest
import torch.distributed as dist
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


def test_ranks_on_several_machines_refuse_a_stranger_and_go_on(tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    port = jobs.free_port()
    # The real rank 1 starts only when the stranger has had its turn.
    held = ["sh", "-c", 'read _ < "$0"; exec "$@"', gate]
    options = {"env": {"MASTER_PORT": str(port)}, "prefix": lambda rank: held * rank}
    with jobs.unsupervised(2, jobs.TRAIN, tmp_path, **options) as ranks:
        env = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "HOME": str(tmp_path)}
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        code = "import abreast; abreast.once(print)"
        stranger = launch.run(sys.executable, "-c", code, env=env, check=False)
        assert "rank 0 at 127.0.0.1" in stranger.stderr and "another secret" in stranger.stderr
        dist.TCPStore("127.0.0.1", port).set("abreast/job/0/door", "no port")
        gate.write_text("\n")
        ended = jobs.endings(ranks)
    assert [code for code, *_ in ended] == [0, 0], ended
    jobs.assert_plain_result(tmp_path, 2, "Network")
    assert "refused a caller from 127.0.0.1" in ended[0][2] and "no secret" not in ended[0][2]


def test_ranks_in_threads_with_no_home_load_and_save_once_and_are_warned(tmp_path):
    options = {"local": 3, "env": {"HOME": os.devnull}}
    with jobs.unsupervised(3, jobs.TRAIN, tmp_path, "in-thread", **options) as ranks:
        said = [errors for *_, errors in jobs.endings(ranks)]
    assert "Traceback" not in "".join(said), said
    jobs.assert_plain_result(tmp_path, 3, "SharedMemory")
    assert jobs.chores(tmp_path) == [[0], [0]]
    assert "the ranks share no secret" in said[0]


@pytest.mark.parametrize(
    ("local", "twist", "error"),
    [(2, "fail", "WorkerLost: worker 1"), (1, "leave", "worker 1: the end of the script")],
)
def test_a_rank_that_goes_ends_the_others_with_its_name(tmp_path, local, twist, error):
    # With homes of their own, only the secret that they are given lets them meet.
    options = {"local": local, "env": {"ABREAST_SECRET": os.urandom(32).hex()}}
    options["prefix"] = lambda rank: ["env", f"HOME={tmp_path / str(rank)}"]
    with jobs.unsupervised(2, jobs.TRAIN, tmp_path, twist, **options) as ranks:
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
