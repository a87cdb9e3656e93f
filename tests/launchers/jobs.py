"""Starts `train.py` as the ranks of a job, and judges what they report."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

TRAIN = Path(__file__).with_name("train.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
MPIEXEC = ["mpiexec", "--allow-run-as-root", "--oversubscribe"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as door:
        return door.getsockname()[1]


def assert_plain_result(folder, ranks, transport):
    """Returns the losses."""
    reports = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(ranks)]
    for report in reports:
        assert report["gap"] < 1e-9 and report["losses"] == reports[0]["losses"]
        assert report["sums"] > 0, "nothing was split"
        assert (report["lead"], report["transport"]) == (0, transport)
    return reports[0]["losses"]


def chores(folder):
    """Which ranks have loaded batches, and which have written what all were saving."""
    return [
        sorted(int(path.name.partition("-")[2]) for path in Path(folder).glob(f"{chore}-*"))
        for chore in ("loaded", "saved")
    ]


def secrets(folder):
    return json.loads(Path(folder, "0.json").read_text())["secrets"]


@contextmanager
def unsupervised(count, *command, local=1, host="127.0.0.1", prefix=lambda rank: [], env=None):
    """Ranks that nothing ends for them. They are told that each machine has `local` of them."""
    common = {
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(local),
        "MASTER_ADDR": host,
        "MASTER_PORT": str(free_port()),
        "OMP_NUM_THREADS": "1",
    }
    ranks = [
        subprocess.Popen(
            [*prefix(rank), sys.executable, *map(str, command)],
            env=os.environ | common | (env or {}) | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(count)
    ]
    try:
        yield ranks
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


def endings(ranks):
    """Each rank's exit code, output and errors."""
    printed = [rank.communicate(timeout=400) for rank in ranks]
    return [(rank.returncode, *streams) for rank, streams in zip(ranks, printed, strict=True)]
