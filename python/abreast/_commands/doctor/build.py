"""Describes the installed torch, and whether it can compute on a GPU."""

import json

import torch
import torch.distributed as dist


def main() -> None:
    builds = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    platform = next((f"{name} {version}" for name, version in builds.items() if version), None)
    has_nccl = dist.is_available() and dist.is_nccl_available()
    gpus, problem = 0, None
    try:
        # A build without kernels for this card starts well, and fails at its first kernel.
        torch.ones(1, device="cuda").add_(1).item()
        gpus = torch.cuda.device_count()
    except (RuntimeError, AssertionError) as error:
        problem = str(error).strip().partition("\n")[0]
        if "out of memory" in problem or "busy" in problem:
            gpus = torch.cuda.device_count()
    report = {
        "version": torch.__version__,
        "platform": platform,
        "nccl": ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else None,
        "gpus": gpus,
        "problem": problem,
    }
    print(json.dumps(report))
