"""A timed trial of NCCL before a run trusts it.

Where peer-to-peer is broken, by PCIe ACS or an IOMMU, a collective hangs or sums wrongly. A hung
kernel goes only with its process, and NCCL reads its settings once. So each worker has a child make
the trial, and a second child repeat it without peer-to-peer. A pass is remembered until the machine
restarts, as the children take seconds to start.
"""

import hashlib
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from abreast._native import cli
from abreast._transport import group
from abreast._transport.base import Transport

_WITHOUT_PEER_TO_PEER = {"NCCL_P2P_DISABLE": "1"}
_READY = b"abreast: ready for the trial\n"
_CHILD = f"import sys; sys.path[0] or sys.path.pop(0); from {__name__} import main; main()"


class Verdict(NamedTuple):
    settings: dict[str, str] | None
    """The variables with which NCCL works. None if it does with none."""
    fault: str = ""


def find_route(
    host: Transport, store: dist.TCPStore, device: torch.device, cards: Sequence[str]
) -> Verdict:
    """The same verdict on all workers."""
    patience = cli.time_limit("ABREAST_SELF_TEST_TIMEOUT", 60)
    record = _record_of(cards)
    is_needless = patience == 0 or os.access(record, os.F_OK)
    if host.exchange(b"!" * is_needless, "recalling NCCL's self-test")[0]:
        return Verdict({})
    fault = _trial(host, store, device, {}, patience)
    if fault == "" and host.rank == 0:
        with suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()
    if not fault:
        return Verdict({})
    again = _trial(host, store, device, _WITHOUT_PEER_TO_PEER, patience)
    return Verdict(None if again else _WITHOUT_PEER_TO_PEER, fault)


def open_group(
    store: dist.TCPStore, name: str, rank: int, workers: int, device: torch.device
) -> group.Group:
    own = dist.PrefixStore(name, store)
    if device.type == "cuda":
        return group.Group(group.nccl(own, rank, workers, device), device)
    return group.Group(group.gloo(own, rank, workers, store.host), device)


def _record_of(cards: Sequence[str]) -> Path:
    settings = sorted((name, value) for name, value in os.environ.items() if "NCCL_" in name)
    name = hashlib.sha256(repr((cards, torch.__version__, settings)).encode()).hexdigest()[:32]
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(cache, "abreast", "nccl-passed", name)


def _trial(
    host: Transport,
    store: dist.TCPStore,
    device: torch.device,
    settings: dict[str, str],
    patience: float,
) -> str | None:
    """What went wrong, if anything. None if no child can use the GPU, as in exclusive mode."""
    words = [store.host, store.port, f"trial {settings}", host.rank, host.workers, device]
    with subprocess.Popen(
        [sys.executable, "-c", _CHILD, *map(str, words), str(os.getpid())],
        env=os.environ | settings,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        bufsize=0,
    ) as child:
        try:
            assert child.stdout
            # Loading torch is not timed: it can take minutes from a network file system.
            is_ready = any(line.endswith(_READY) for line in child.stdout)
            if not all(host.exchange(b"!" * is_ready, "starting NCCL's self-test")):
                return None
            said = child.communicate(timeout=patience)[0].decode(errors="replace").strip()
            last_line = said.rpartition("\n")[2] or f"it ended with code {child.returncode}"
            fault = last_line if child.returncode else ""
        except subprocess.TimeoutExpired:
            fault = f"no answer in {patience:g} s"
        finally:
            child.kill()
    faults = host.exchange(fault.encode(), "judging NCCL's self-test")
    return next((f"worker {rank}: {f.decode()}" for rank, f in enumerate(faults) if f), "")


def main() -> None:
    """The child. It sums a small and a large tensor, as NCCL has other protocols for each."""
    address, port, name, *place, device_name, parent = sys.argv[1:]
    cli.die_with(int(parent))
    (rank, workers), device = map(int, place), torch.device(device_name)
    store = dist.TCPStore(address, int(port))
    patterns = [torch.arange(size, device=device).remainder(251).float() for size in (8, 1 << 22)]
    os.write(1, _READY)
    sys.stdin.read()  # It is closed once all the children are ready.

    engine = open_group(store, name, rank, workers, device)
    for pattern in patterns:
        term = pattern * (rank + 1)
        engine.start_sum([term]).wait()
        if not torch.allclose(term, pattern * (workers * (workers + 1) // 2)):
            os.write(1, b"a sum came out wrong\n")
            os._exit(1)
    # A peer may still be reading from this GPU's memory.
    store.set(f"{name}/done/{rank}", "")
    store.wait([f"{name}/done/{other}" for other in range(workers)])
    os._exit(0)
