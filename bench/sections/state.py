"""An optimizer's state held once: a worker's memory and the step, against DDP."""

from collections.abc import Iterator

from harness import WORKLOADS, Options, Ratio, Table, abreast_run, best_of, reported, torchrun
from sections.memory import EXACT

SCRIPT = WORKLOADS / "state.py"


def measure(options: Options) -> Iterator[Table]:
    sides = {
        "DDP": [*EXACT, *torchrun(2, allocator=()), SCRIPT, "ddp"],
        "abreast": [*EXACT, *abreast_run(2, threads=1), SCRIPT, "abreast"],
        "DDP, keeping memory": [*torchrun(2), SCRIPT, "ddp"],
        "abreast, keeping memory": [*abreast_run(2, threads=1), SCRIPT, "abreast"],
    }
    ddp, ours, *keeping = best_of(options.repeats, sides).values()
    on_three = reported([*EXACT, *abreast_run(3, threads=1), SCRIPT, "abreast"])
    table = Table(["Llama of 105M under AdamW", "DDP", "abreast", "against the target"])
    for label, (peer, own) in {"": (ddp, ours), ", keeping freed memory": keeping}.items():
        ratio = Ratio(peer["ms"] / own["ms"], 1.25)
        table.add(f"step on 2{label}, ms", peer["ms"], own["ms"], ratio)
    for workers, figures, most in ((2, ours, 13), (3, on_three, 11.7)):
        held = figures["bytes"]
        table.add(
            f"bytes a parameter on {workers}", ddp["bytes"], held, Ratio(held / most, at_most=1)
        )
    yield table
