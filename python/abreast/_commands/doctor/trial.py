"""`abreast doctor --trial FILE`: trains real architectures, and writes down what it finds."""

import json
import platform
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import abreast
from abreast._commands.doctor import sameness, timing
from abreast._commands.doctor.models import WORKLOADS, Size
from abreast._transport import connect
from abreast._transport.gpu import WithGpus

_AT_FULL_SIZE = ("resnet50", "gpt2")


def run(device: torch.device, file: Path, size: Size, precisions: list[str]) -> None:
    """The file is written after each part, so that a crash leaves what came before it."""
    is_gpu, link = device.type == "cuda", connect()
    found: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if is_gpu else device.type,
        "workers": link.workers,
        "python": platform.python_version(),
        "torch": torch.__version__,
    }

    def save(**more: Any) -> None:
        found.update(more)
        abreast.once(file.write_text, json.dumps(found, indent=1) + "\n")

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        # Not every fused kernel's dropout can be repeated on a share.
        compared = sameness.compare(device, Size(depth=size.depth, attention_dropout=0), precisions)
        save(comparisons=[asdict(each) | {"verdict": each.verdict} for each in compared])
    route = (isinstance(link, WithGpus) and link.route) or "shared memory"
    save(route=route)
    if device.type in ("cpu", "cuda"):
        with timing.group_for_ddp(has_nccl=route.startswith("NCCL")):
            save(host_ms={name: timing.time_steps(name, device, size) for name in WORKLOADS})
            names = [name for name in _AT_FULL_SIZE if name in WORKLOADS and is_gpu]
            save(step_ms={name: timing.time_steps(name, device, Size(False)) for name in names})


if __name__ == "__main__":
    run(abreast.device(), Path(sys.argv[1]), Size(), [*sameness.PRECISIONS])
