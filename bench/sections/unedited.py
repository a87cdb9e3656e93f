"""What finding the model and the one actor cost a step that shows and logs its progress."""

from collections.abc import Iterator
from statistics import median

from harness import Options, Ratio, Table, abreast_run
from turns import take_turns


def measure(options: Options) -> Iterator[Table]:
    sides = {
        "unedited": (abreast_run(2, threads=1, is_explicit=False), "unedited"),
        "explicit": (abreast_run(2, threads=1), "abreast"),
    }
    times = take_turns(sides, ["logged_lenet"], options)["logged_lenet"]
    ratio = median(ours / theirs for ours, theirs in zip(*times.values(), strict=True))
    table = Table(["Step, ms", *sides, "against explicit"])
    table.add("lenet, logged", *map(median, times.values()), Ratio(ratio, at_most=1.03))
    yield table
