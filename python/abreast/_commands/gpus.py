"""Lists the GPUs that torch sees, for a launcher that has no NVML, as with AMD cards."""

import json
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from abreast._runtime.own_card import has_driver


def main() -> None:
    print(json.dumps(_gpus() if _may_have_gpus() else []))


def _may_have_gpus() -> bool:
    """Importing torch takes seconds, which a machine without GPUs should not pay on every run."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    if has_driver():
        return True
    with suppress(OSError):
        version = Path(spec.origin).with_name("version.py").read_text()
        return not re.search(r"^hip\b.*= None$", version, re.MULTILINE)
    return True


def _gpus() -> list[dict[str, str]]:
    import torch

    gpus = [{"name": "GPU"} for _ in range(torch.cuda.device_count())]
    for index, gpu in enumerate(gpus):
        with suppress(Exception):
            properties = torch.cuda.get_device_properties(index)
            gpu["name"] = properties.name
            gpu["uuid"] = str(properties.uuid)
    return gpus
