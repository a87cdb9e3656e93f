"""What the sections share: launchers, alternating runs, and tables with targets."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

WORKLOADS = Path(__file__).with_name("workloads")
Command = list[str | Path]
Figures = dict[str, float]


@dataclass(frozen=True)
class Options:
    only: list[str]
    """The models to run; empty for all."""
    seconds: float
    repeats: int


class MeasurementFailed(Exception):
    """A measured command could not start, or ended badly."""


# What `abreast run` sets for its workers.
ALLOCATOR = [
    f"MALLOC_TRIM_THRESHOLD_={1 << 30}",
    f"MALLOC_MMAP_THRESHOLD_={32 << 20}",
    "GLIBC_TUNABLES=glibc.malloc.hugetlb=1",
]


def python(threads: int, allocator: Sequence[str] = ALLOCATOR) -> Command:
    return ["env", *allocator, f"OMP_NUM_THREADS={threads}", sys.executable]


def abreast_run(
    workers: int | str, threads: int | None = None, is_explicit: bool = True
) -> Command:
    """An explicit run's workers each have their own clock, as the peers' do."""
    mode = ["--explicit"] * is_explicit
    limit = [] if threads is None else ["env", f"OMP_NUM_THREADS={threads}"]
    command = Path(sys.executable).with_name("abreast")
    return [*limit, command, "run", "-n", str(workers), "--devices", "cpu", *mode]


def torchrun(workers: int, allocator: Sequence[str] = ALLOCATOR) -> Command:
    local = ["--standalone", "--local-addr", "127.0.0.1"]
    launcher = [*python(1, allocator), "-m", "torch.distributed.run"]
    return [*launcher, *local, "--nproc-per-node", str(workers)]


def mpiexec(workers: int) -> Command:
    as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
    return ["mpiexec", *as_root, "-n", str(workers), sys.executable]


def output(command: Command) -> str:
    """Runs a command to its end, and returns what it printed."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    except OSError as error:
        raise MeasurementFailed(f"cannot start `{shlex.join(words)}`: {error}") from error
    if done.returncode != 0:
        raise MeasurementFailed(f"`{shlex.join(words)}` gave {done.returncode}\n{done.stderr}")
    return done.stdout


def reported(command: Command) -> Figures:
    """The figures that a workload prints as a line of JSON."""
    return json.loads([line for line in output(command).splitlines() if line.startswith("{")][-1])


def best_of(
    repeats: int, sides: Mapping[str, Command], measure: Callable[[Command], Figures] = reported
) -> dict[str, Figures]:
    """Each side's lowest figures. The sides take turns, so that drift falls on all alike."""
    best: dict[str, Figures] = {side: {} for side in sides}
    for repeat in range(repeats):
        for side, command in sides.items():
            print(f"measuring {side} ({repeat + 1} of {repeats})", file=sys.stderr, flush=True)
            for key, figure in measure(command).items():
                best[side][key] = min(figure, best[side].get(key, figure))
    return best


@dataclass(frozen=True)
class Ratio:
    value: float
    at_least: float | None = None
    at_most: float | None = None

    def is_missed(self) -> bool:
        too_low = self.at_least is not None and self.value < self.at_least
        return too_low or (self.at_most is not None and self.value > self.at_most)

    def __str__(self) -> str:
        if self.at_least is None and self.at_most is None:
            return f"{self.value:.2f}x"
        target = f">= {self.at_least:g}" if self.at_most is None else f"<= {self.at_most:g}"
        return f"{self.value:.2f}x ({target}: {'MISSED' if self.is_missed() else 'met'})"


@dataclass
class Table:
    """Prints as Markdown. The first column's heading is the table's title."""

    headings: list[str]
    rows: list[list[str | float | Ratio]] = field(default_factory=list)

    def add(self, *cells: str | float | Ratio) -> None:
        self.rows.append(list(cells))

    def missed(self) -> int:
        return sum(isinstance(c, Ratio) and c.is_missed() for row in self.rows for c in row)

    def __str__(self) -> str:
        lines = [self.headings, *([_shown(cell) for cell in row] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _shown(cell: str | float | Ratio) -> str:
    if isinstance(cell, float):
        return f"{cell:.0f}" if cell >= 100 else f"{cell:.3g}"
    return str(cell)
