"""A steady step under `-n auto`, against the plain script on all cores."""

import os
from collections.abc import Iterator
from statistics import median

from harness import Options, Ratio, Table, abreast_run, python
from turns import MODELS, speedup, take_turns


def measure(options: Options) -> Iterator[Table]:
    sides = {
        "-n auto": (abreast_run("auto"), "abreast"),
        "plain, all cores": (python(len(os.sched_getaffinity(0))), "plain"),
    }
    table = Table(["Step, ms", *sides, "against plain"])
    # The worker count is chosen once a run, so each model has runs of its own.
    for model in options.only or MODELS:
        ours, plain = take_turns(sides, [model], options)[model].values()
        table.add(model, median(ours), median(plain), Ratio(speedup(ours, plain), 0.95))
    yield table
