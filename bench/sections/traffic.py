"""A step's exchanges and host time, as found on 2 workers, and their likely cost on many GPUs."""

from collections.abc import Iterator

from harness import WORKLOADS, Options, Table, abreast_run, reported

# Assumed, not measured: GPUs, bytes a second, and seconds a collective with its tag on the host.
CLUSTERS = [(8, 150e9, 30e-6), (64, 25e9, 500e-6)]


def measure(options: Options) -> Iterator[Table]:
    found: dict = reported([*abreast_run(2, threads=1), WORKLOADS / "traffic.py", *options.only])
    projected = [f"projected ms, {gpus} GPUs" for gpus, _, _ in CLUSTERS]
    table = Table(["What a step adds", "collectives", "MiB", "host ms", *projected])
    for model, (count, nbytes, own) in found.items():
        seconds = (count * delay + 2 * (n - 1) / n * nbytes / rate for n, rate, delay in CLUSTERS)
        table.add(model, str(count), nbytes / 2**20, 1e3 * own, *(1e3 * (own + s) for s in seconds))
    yield table
