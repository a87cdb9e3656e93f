"""Times a step against DDP and plain PyTorch, which take turns in the same workers."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import median

import torch
import torch.distributed as dist
from torch import nn

import abreast
from abreast._commands.doctor.models import WORKLOADS, Batch, Size
from abreast._transport import connect
from abreast._transport.group import open_store

_WARM_UP, _STEPS = 5, 12


@contextmanager
def group_for_ddp(has_nccl: bool) -> Iterator[None]:
    link = connect()
    store = open_store(link, "127.0.0.1")
    backend = "nccl" if has_nccl else "gloo"
    device = torch.device("cuda", 0) if has_nccl else None
    dist.init_process_group(
        backend, store=store, rank=link.rank, world_size=link.workers, device_id=device
    )
    try:
        yield
    finally:
        dist.destroy_process_group()


def time_steps(name: str, device: torch.device, size: Size) -> dict[str, float]:
    """The median milliseconds of each side. A full model runs in bfloat16, by autocast."""
    workload, count = WORKLOADS[name], abreast.workers()
    rows = count * size.pick(4, 32 if workload.side else 8)
    whole = {k: v.to(device) for k, v in workload.batch(size, rows, size.pick(8, 512)).items()}
    own = {key: value.chunk(count)[abreast.rank()] for key, value in whole.items()}
    plain = workload.model(size).to(device)

    def step(model: nn.Module, batch: Batch) -> float:
        model.zero_grad()
        _wait_for(device)
        began = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=not size.is_thin):
            loss = workload.loss(model, batch)
        loss.backward()
        _wait_for(device)
        return 1e3 * (time.perf_counter() - began)

    ours = abreast.parallel(copy.deepcopy(plain))
    theirs = nn.parallel.DistributedDataParallel(copy.deepcopy(plain))
    sides: dict[str, Callable[[], float]] = {
        "abreast": lambda: step(ours, whole),
        "DDP": lambda: step(theirs, own),
        "one process, a worker's rows": lambda: abreast.once(step, plain, own),
        "one process": lambda: abreast.once(step, plain, whole),
    }
    turns = [[side() for side in sides.values()] for _ in range(_WARM_UP + _STEPS)]
    columns: Sequence[Sequence[float]] = [*zip(*turns[_WARM_UP:], strict=True)]
    return {side: round(median(times), 2) for side, times in zip(sides, columns, strict=True)}


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()
