"""A script that knows its rank, and takes another path on each worker. It fails by raising."""

import os
import sqlite3
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import abreast
import torch
from abreast._engine import traffic
from torch import nn

rank, workers, began = abreast.rank(), abreast.workers(), time.monotonic()
torch.manual_seed(0)
model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(6, 4)
database = sqlite3.connect("own.db", timeout=60)
database.execute("create table rows (worker)")

for step in range(3 * workers):
    if step % workers == rank:
        with Path("turns.txt").open("a") as turns:
            turns.write(f"{step} ")
        Path(f"folder-{step}").mkdir()
        subprocess.run(["touch", f"touched-{step}"], check=True)
        with torch.no_grad():
            model(x[:2] + time.time())
    Path(f"own-{rank}.txt").write_text(f"{os.getpid()} {tempfile.mktemp()}")
    with database:
        database.execute("insert into rows values (?)", (rank,))
    with Path("shared.txt").open("a") as shared:
        shared.write(f"all\n{rank}\n")
    Path(f"part-{uuid.uuid4()}").touch()
    assert subprocess.check_output("cat", input=b"%d" % rank) == b"%d" % rank
    before = traffic["sum"]
    model(x).sum().backward()
    assert traffic["sum"] > before, "a call that all make is split"

other = nn.Linear(4, 4)
other(x + rank).sum().backward()
other.weight.data -= other.weight.grad
assert torch.allclose(other(x), x @ other.weight.T + other.bias, atol=1e-5)

abreast.once(int)
assert Path("turns.txt").read_text().split() == [str(step) for step in range(3 * workers)]
lines = ["all", *map(str, range(workers))] * 3 * workers
assert sorted(Path("shared.txt").read_text().split()) == sorted(lines)
assert len([*Path().glob("part-*")]) == 3 * workers**2
assert (
    len({word for file in Path().glob("own-*.txt") for word in file.read_text().split()})
    == 2 * workers
)
assert database.execute("select count(*) from rows").fetchone() == (3 * workers**2,)
assert time.monotonic() - began < 30

torch.distributed.init_process_group(
    "gloo", f"file://{Path.cwd()}/group", rank=rank, world_size=workers
)
with Path("after.txt").open("a") as after:
    after.write(".")
before = traffic.copy()
nn.parallel.DistributedDataParallel(nn.Linear(4, 4))(x).sum().backward()
assert traffic == before
torch.distributed.barrier()
assert Path("after.txt").read_text() == "." * workers
torch.distributed.destroy_process_group()
