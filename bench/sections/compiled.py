"""Models under Inductor, against the plain compiled script and compiled DDP."""

import tempfile
from collections.abc import Iterator
from statistics import median

from harness import (
    WORKLOADS,
    Command,
    Figures,
    Options,
    Ratio,
    Table,
    abreast_run,
    best_of,
    python,
    reported,
    torchrun,
)
from turns import COMPILED, speedup, take_turns

SIDES = {
    "DDP": (torchrun(2), "ddp"),
    "abreast": (abreast_run(2, threads=1), "abreast"),
    "one thread": (python(1), "plain"),
}


def measure(options: Options) -> Iterator[Table]:
    models = [name for name in options.only if name in COMPILED] or COMPILED
    table = Table(["Compiled step, 2 workers, ms", *SIDES, "against DDP", "against one thread"])
    for model, times in take_turns(SIDES, models, options).items():
        ddp, ours, alone = times.values()
        ratios = Ratio(speedup(ours, ddp), 1.0), Ratio(speedup(ours, alone), 1.6)
        table.add(model, *map(median, times.values()), *ratios)
    yield table

    table = Table(["First step with a cold cache, s", *SIDES, "against DDP", "gap in the losses"])
    for model in models:
        sides = {
            side: [*launcher, WORKLOADS / "compiled.py", mode, model]
            for side, (launcher, mode) in SIDES.items()
        }
        ddp, ours, alone = best_of(options.repeats, sides, _cold).values()
        firsts = [figures.pop("first") for figures in (ddp, ours, alone)]
        gap = max(abs(ours[step] - loss) for step, loss in alone.items())
        table.add(model, *firsts, Ratio(firsts[1] / firsts[0], at_most=1.25), f"{gap:.0e}")
    yield table


def _cold(command: Command) -> Figures:
    with tempfile.TemporaryDirectory() as empty:
        # Precompiled headers stay in the temporary folder, whatever the cache's.
        return reported(["env", f"TMPDIR={empty}", f"TORCHINDUCTOR_CACHE_DIR={empty}", *command])
