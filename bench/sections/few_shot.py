"""A step of the few-shot detection example, on two workers against one."""

from collections.abc import Iterator
from statistics import median

from harness import Options, Ratio, Table, abreast_run
from turns import speedup, take_turns


def measure(options: Options) -> Iterator[Table]:
    sides = {
        "2 workers": (abreast_run(2, 1), "abreast"),
        "1 worker": (abreast_run(1, 1), "abreast"),
    }
    two, one = take_turns(sides, ["few_shot"], options)["few_shot"].values()
    table = Table(["Step with one thread a worker, ms", *sides, "against 1 worker"])
    table.add("few-shot example", median(two), median(one), Ratio(speedup(two, one), 1.6))
    yield table
