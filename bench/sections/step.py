"""A training step on 2 workers of one thread, against DDP over Gloo and against one thread."""

from collections.abc import Iterator
from statistics import geometric_mean, median

from harness import Options, Ratio, Table, abreast_run, python, torchrun
from turns import MODELS, speedup, take_turns

SHOULD_SCALE = {"lenet", "googlenet", "crnn", "transformer"}


def measure(options: Options) -> Iterator[Table]:
    sides = {
        "DDP": (torchrun(2), "ddp"),
        "abreast": (abreast_run(2, threads=1), "abreast"),
        "one thread": (python(1), "plain"),
    }
    table = Table(["Step, 2 workers, ms", *sides, "against DDP", "against one thread"])
    gains = []
    for model, times in take_turns(sides, options.only or MODELS, options).items():
        ddp, ours, alone = times.values()
        scaling = Ratio(speedup(ours, alone), 1.75 if model in SHOULD_SCALE else None)
        table.add(model, *map(median, times.values()), Ratio(speedup(ours, ddp), 1.0), scaling)
        if model != "tiny_mlp":
            gains.append(speedup(ours, ddp))
    if not options.only:
        table.add("geometric mean, no tiny_mlp", "", "", "", Ratio(geometric_mean(gains), 1.15), "")
    yield table
