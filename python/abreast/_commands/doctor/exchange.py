"""Run on two workers: times sums between them, and writes the figures to the file named."""

import json
import statistics
import sys
import time
from pathlib import Path

import torch

import abreast
from abreast._transport import connect
from abreast._transport.gpu import WithGpus

_LARGE = 4 << 20


def _time_sum(size: int, repeats: int) -> tuple[float, bool]:
    """The median seconds, and whether every sum was right."""
    link, times, is_right = connect(), [], True
    for _ in range(repeats):
        term = torch.full((size,), link.rank + 1.0, device=abreast.device())
        link.barrier("starting the clock")
        start = time.perf_counter()
        link.sum(term, "a timed sum")
        term[-1].item()  # Waits for a GPU.
        times.append(time.perf_counter() - start)
        is_right &= bool((term == 3).all())
    return statistics.median(times), is_right


def main() -> None:
    link = connect()
    (small, is_small_right), (large, is_large_right) = _time_sum(1, 200), _time_sum(_LARGE, 9)
    report = {
        "route": link.route if isinstance(link, WithGpus) else "shared memory, on the CPU",
        "is_detour": isinstance(link, WithGpus) and link.is_detour,
        "on_gpus": abreast.device().type == "cuda",
        "is_right": all(link.exchange(b"!" * (is_small_right and is_large_right), "judging sums")),
        "small_seconds": small,
        "bytes_per_second": int(4 * _LARGE / large),
    }
    abreast.once(Path(sys.argv[1]).write_text, json.dumps(report))


if __name__ == "__main__":
    main()
