"""The host's time for forward and backward, which is what a GPU would wait for.

Each side's figure is its time over that of plain PyTorch on the same rows, in the same process.
"""

from collections.abc import Iterator
from statistics import geometric_mean

from harness import (
    WORKLOADS,
    Command,
    Figures,
    Options,
    Ratio,
    Table,
    abreast_run,
    best_of,
    reported,
    torchrun,
)

TRANSFORMERS = ["vit", "gpt2", "bert", "llama"]
STEPS_A_SECOND = 14


def _over_plain(command: Command) -> Figures:
    found: dict = reported(command)
    return {model: ratio for model, (_, _, ratio) in found.items()}


def measure(options: Options) -> Iterator[Table]:
    models = [m for m in ["resnet50", *TRANSFORMERS] if m in options.only or not options.only]
    if not models:
        return
    script, rest = WORKLOADS / "host.py", [str(round(STEPS_A_SECOND * options.seconds)), *models]
    sides = {
        "abreast": [*abreast_run(2, threads=1), script, "abreast", *rest],
        "DDP": [*torchrun(2), script, "ddp", *rest],
    }
    ours, ddp = best_of(options.repeats, sides, _over_plain).values()
    table = Table(["Host time over plain PyTorch's", *sides, "against DDP"])
    for model in models:
        limit = 1.5 if model == "resnet50" else None
        table.add(model, ours[model], ddp[model], Ratio(ours[model] / ddp[model], at_most=limit))
    if not options.only:
        mean = geometric_mean(ours[model] / ddp[model] for model in TRANSFORMERS)
        table.add("geometric mean of the transformers", "", "", Ratio(mean, at_most=1.15))
    yield table
