"""Times training steps on several sides, which stay alive and take short turns.

A shared machine's speed drifts by a quarter within a minute. So a ratio is taken between turns that
are a second apart, and the median of those ratios counts.
"""

import json
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle, islice, permutations
from pathlib import Path
from statistics import median
from typing import IO, TextIO

from harness import WORKLOADS, Command, MeasurementFailed, Options

MODELS = ["tiny_mlp", "lenet", "alexnet", "googlenet", "crnn", "transformer"]
COMPILED = ["gpt", "gpt_dropout", "convnet"]
STEPS_A_TURN = dict(
    zip([*MODELS, "few_shot", "logged_lenet"], [300, 12, 1, 1, 2, 2, 2, 12], strict=True)
) | dict.fromkeys(COMPILED, 3)
"""About a quarter of a second."""
TURNS_A_SECOND = 4
# Enough for `-n auto` to have decided.
WARM_UP_STEPS = 8
PATIENCE_SECONDS = 300

Times = list[float]
"""One side's step time in each turn, in ms."""


class Side:
    """The workers of one run of workloads/step.py."""

    def __init__(self, listener: socket.socket, output: IO[bytes]) -> None:
        self.listener, self.output = listener, output
        self.workers: dict[int, TextIO] = {}

    def meet(self) -> None:
        expected = 1
        while len(self.workers) < expected:
            with self.listener.accept()[0] as connection:
                connection.settimeout(PATIENCE_SECONDS)
                line = connection.makefile("rw")
            rank, expected = json.loads(line.readline())
            self.workers[rank] = line

    def run(self, model: str, steps: int) -> float:
        for line in self.workers.values():
            print(json.dumps([model, steps]), file=line, flush=True)
        answers = {rank: line.readline() for rank, line in self.workers.items()}
        if not answers[0]:
            self.output.seek(0)
            raise MeasurementFailed(f"{model} ended early\n{self.output.read().decode()}")
        # `-n auto` may have shed the others.
        self.workers = {rank: self.workers[rank] for rank, answer in answers.items() if answer}
        return max(float(answer) for answer in answers.values() if answer)


@contextmanager
def _started(launcher: Command, mode: str) -> Iterator[Side]:
    with ExitStack() as stack:
        address = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "turns"
        listener = stack.enter_context(socket.create_server(str(address), family=socket.AF_UNIX))
        listener.settimeout(PATIENCE_SECONDS)
        output = stack.enter_context(tempfile.TemporaryFile())
        command = [*launcher, WORKLOADS / "step.py", mode, address]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        side = Side(listener, output)
        try:
            yield side
        finally:
            listener.close()
            for line in side.workers.values():
                with suppress(OSError):
                    line.close()
            process.wait(PATIENCE_SECONDS)


def take_turns(
    sides: Mapping[str, tuple[Command, str]], models: Sequence[str], options: Options
) -> dict[str, dict[str, Times]]:
    """For each model, the times of each side, which is a launcher and a mode of step.py."""
    times: dict[str, dict[str, Times]] = {model: {name: [] for name in sides} for model in models}
    for repeat in range(options.repeats):
        with ExitStack() as stack:
            running = {name: stack.enter_context(_started(*side)) for name, side in sides.items()}
            for side in running.values():
                side.meet()
            for model in models:
                print(f"measuring {model} ({repeat + 1} of {options.repeats})", file=sys.stderr)
                for side in running.values():
                    side.run(model, WARM_UP_STEPS)
                # In every order, since a side may inherit something from the one before it.
                orders = cycle(permutations(running))
                for order in islice(orders, round(TURNS_A_SECOND * options.seconds)):
                    for name in order:
                        times[model][name].append(running[name].run(model, STEPS_A_TURN[model]))
    return times


def speedup(ours: Times, theirs: Times) -> float:
    return median(their / our for our, their in zip(ours, theirs, strict=True))
