"""Slurm, Ray, MPICH and two hosts. Every daemon runs in a network namespace of the test's own."""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jobs
import launch
import pytest
from hosts import ADDRESSES, two_hosts

pytestmark = pytest.mark.cluster


@pytest.fixture
def hosts():
    with two_hosts() as hosts:
        yield hosts


@pytest.mark.parametrize("mpiexec", [["mpiexec.mpich"], jobs.MPIEXEC], ids=["MPICH", "Open MPI"])
def test_mpiexec_with_plain_python(tmp_path, mpiexec):
    launch.run(*mpiexec, "-n", 2, sys.executable, jobs.TRAIN, tmp_path)
    jobs.assert_plain_result(tmp_path, 2, "SharedMemory")


def test_torchrun_on_two_hosts_with_unequal_ranks(tmp_path, hosts):
    def run(node):
        flags = f"--nnodes 2 --node-rank {node} --nproc-per-node {2 - node} --master-port 29400"
        command = [*jobs.TORCHRUN, *flags.split(), "--master-addr", ADDRESSES[0]]
        env = {"HOME": str(tmp_path / f"home-{node}")}
        return launch.run(*hosts[node].prefix, *command, jobs.TRAIN, tmp_path, env=env)

    with ThreadPoolExecutor() as threads:
        lead, _ = threads.map(run, range(2))
    jobs.assert_plain_result(tmp_path, 3, "Network")
    assert jobs.chores(tmp_path) == [[0, 2], [0, 2]]
    assert "the ranks share no secret" in lead.stderr, "each host has a home of its own"


def test_a_cut_link_ends_both_hosts_with_a_named_error(tmp_path, hosts):
    options = {"host": ADDRESSES[0], "env": {"ABREAST_LINK_TIMEOUT": "4"}}
    options["prefix"] = lambda rank: hosts[rank].prefix
    with jobs.unsupervised(2, jobs.TRAIN, tmp_path, "for-ever", **options) as ranks:
        deadline = time.monotonic() + 400
        while len(list(tmp_path.glob("training-*"))) < 2:
            assert time.monotonic() < deadline and all(rank.poll() is None for rank in ranks)
            time.sleep(0.1)
        hosts[1].ip("link", "set", "wire", "down")
        cut = time.monotonic()
        ended = jobs.endings(ranks)
    assert time.monotonic() - cut < 60
    for rank, (code, _, said) in enumerate(ended):
        assert code == 1 and f"WorkerLost: worker {rank} has lost worker {1 - rank}" in said, said
        assert re.search("at train.py:.*\n.*link to it has been down for 4 s", said), said


SLURM = """
    ClusterName=test
    SlurmctldHost={host}({address})
    AuthType=auth/none
    CredType=cred/none
    SlurmUser=root
    MpiDefault=none
    ProctrackType=proctrack/linuxproc
    TaskPlugin=task/none
    SelectType=select/cons_tres
    SlurmdParameters=config_overrides
    StateSaveLocation={folder}/state
    SlurmdSpoolDir={folder}/spool
    SlurmctldPidFile={folder}/slurmctld.pid
    SlurmdPidFile={folder}/slurmd.pid
    NodeName={host} NodeAddr={address} CPUs=4
    PartitionName=all Nodes=ALL Default=YES State=UP
"""


def test_srun_makes_ranks_and_a_batch_script_does_not(tmp_path, hosts):
    host = os.uname().nodename.partition(".")[0]
    settings = SLURM.format(host=host, address=ADDRESSES[0], folder=tmp_path)
    env = {"SLURM_CONF": str(launch.write(tmp_path, settings, "slurm.conf"))}
    # Nothing here uses cgroups, but the plugin for version 2 would not start without systemd.
    launch.write(tmp_path, "CgroupPlugin=cgroup/v1\n", "cgroup.conf")
    job = f"""
        #!/bin/sh -e
        {sys.executable} -c 'import abreast; print("alone:", abreast.workers())'
        srun {sys.executable} {jobs.TRAIN} plain
        srun {launch.ABREAST} run --devices cpu {jobs.TRAIN} under-run
    """
    launch.write(tmp_path, job, "job.sh")
    for folder in ("plain", "under-run", "spool", "state"):
        (tmp_path / folder).mkdir()
    cluster = """
        slurmctld -D 2> slurmctld.log & slurmd -D 2> slurmd.log &
        for _ in $(seq 120); do [ "$(sinfo -ho %t)" = idle ] && break; sleep 0.5; done
        [ "$(sinfo -ho %t)" = idle ] && sbatch --wait --ntasks 2 --output job.log job.sh
    """
    done = launch.run(*hosts[0].prefix, "sh", "-c", cluster, env=env, cwd=tmp_path, check=False)
    logs = done.stderr + "".join(log.read_text() for log in tmp_path.glob("*.log"))
    assert done.returncode == 0 and "alone: 1" in logs and "2 workers under srun" in logs, logs
    for folder in ("plain", "under-run"):
        jobs.assert_plain_result(tmp_path / folder, 2, "SharedMemory")


def test_ray_train(tmp_path, hosts):
    source = f"""
        import ray, train
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        ray.init(num_cpus=3, include_dashboard=False, object_store_memory=100 << 20)
        TorchTrainer(
            lambda: train.main({str(tmp_path)!r}, "own-group"),
            scaling_config=ScalingConfig(num_workers=2),
            run_config=RunConfig(storage_path={str(tmp_path / "results")!r}),
        ).fit()
    """
    env = {
        "PYTHONPATH": os.pathsep.join([os.environ["RAY_PACKAGES"], str(jobs.TRAIN.parent)]),
        "RAY_USAGE_STATS_ENABLED": "0",
        "PYTHONDONTWRITEBYTECODE": "",  # Or each of its processes compiles Ray afresh.
        "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "300",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    script = launch.write(tmp_path, source)
    launch.run(*hosts[0].prefix, sys.executable, script, env=env, stdin=subprocess.DEVNULL)
    jobs.assert_plain_result(tmp_path, 2, "SharedMemory")
    assert jobs.chores(tmp_path) == [[0], [0]]
    assert jobs.secrets(tmp_path).startswith("the launcher's key")
