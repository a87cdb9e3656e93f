"""A training step on 2 workers of one thread, against DDP over Gloo and against one thread.

"apart" is plain PyTorch on half the batch on both cores at once, with nothing exchanged.
"""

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
        "apart": (abreast_run(2, threads=1), "apart"),
    }
    ratios = ["against DDP", "against one thread", "apart against one thread"]
    table = Table(["Step, 2 workers, ms", *sides, *ratios])
    gains = []
    for model, times in take_turns(sides, options.only or MODELS, options).items():
        ddp, ours, alone, apart = times.values()
        scaling = Ratio(speedup(ours, alone), 1.75 if model in SHOULD_SCALE else None)
        against_ddp, ceiling = Ratio(speedup(ours, ddp), 1.0), Ratio(speedup(apart, alone))
        table.add(model, *map(median, times.values()), against_ddp, scaling, ceiling)
        if model != "tiny_mlp":
            gains.append(speedup(ours, ddp))
    if not options.only:
        mean = Ratio(geometric_mean(gains), 1.15)
        table.add("geometric mean, no tiny_mlp", *[""] * len(sides), mean, "", "")
    yield table
