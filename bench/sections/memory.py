"""A worker's peak activation memory on `transformer`, and its memory over 10,000 steps."""

from collections.abc import Iterator

from harness import WORKLOADS, Options, Ratio, Table, abreast_run, python, reported

SCRIPT = WORKLOADS / "memory.py"
# Has the allocator hand large blocks back at once, so that resident memory is memory in use.
EXACT = ["env", "MALLOC_MMAP_THRESHOLD_=65536", "MIMALLOC_PURGE_DELAY=0"]


def measure(options: Options) -> Iterator[Table]:
    def peak(launcher: list, *arguments: str) -> float:
        return reported([*EXACT, *launcher, SCRIPT, "peak", *arguments])["MiB"]

    two = abreast_run(2, threads=1)
    alone, split = peak(python(2, allocator=()), "8"), peak(two, "8")
    small, large = peak(two, "2", "8"), peak(two, "8", "8")
    table = Table(["Peak of a step on transformer, MiB", "a worker of 2", "compared with", "ratio"])
    table.add("8x the batch, against one process", split, alone, Ratio(split / alone, at_most=0.6))
    table.add(
        "max_rows=8: 8x the batch, against 2x", large, small, Ratio(large / small, at_most=1.1)
    )
    yield table

    early, late = reported([*two, SCRIPT, "soak", "10000"]).values()
    table = Table(["Resident memory of the lead, MiB", "step 1,000", "step 10,000", "ratio"])
    table.add("MLP with batch norm and a loader", early, late, Ratio(late / early, at_most=1.01))
    yield table
