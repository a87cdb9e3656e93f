"""Throws seeded faults at training runs, and checks that each ends as an unbroken run does.

A trial is one run that suffers several faults. `--restarts` gets it over those that hit a worker;
after the others it is started again, as a scheduler would. Trials take turns at holding the
optimizer's state whole and divided. Usage: see `make chaos`.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from launch import ABREAST
from live import Project, parent, state, until

TRAINER = Path(__file__).with_name("trainer.py")
WORKERS = 3
SAVE_EVERY = 4
FAULTS_PER_TRIAL = 20

BLOWS = [
    ("follower", signal.SIGKILL),
    ("lead", signal.SIGKILL),
    ("launcher", signal.SIGKILL),
    ("launcher", signal.SIGTERM),
    ("follower", signal.SIGTERM),
    ("follower", signal.SIGSTOP),
    ("lead", signal.SIGSTOP),
]
MOMENTS = {"in a step": 5, "in a save": 4, "in validation": 3, "at start-up": 1}


@dataclass(frozen=True)
class Fault:
    victim: str
    blow: signal.Signals
    moment: str
    steps: int
    """How many steps to let pass first."""
    chance: float
    """Picks the follower, and the instant."""
    is_brief: bool = False
    """A stopped worker is continued before it counts as hung."""

    @classmethod
    def draw(cls, rng):
        (moment,) = rng.choices(list(MOMENTS), list(MOMENTS.values()))
        return cls(*rng.choice(BLOWS), moment, rng.randint(1, 6), rng.random(), rng.random() < 0.4)


def epochs_for(faults):
    """Enough that a run is seldom over before its faults are."""
    return 2 + 3 * faults


def weights(project):
    return json.loads((project.folder / "weights.json").read_text())


def unbroken(folder, epochs):
    """The weights of the plain script."""
    folder.mkdir()
    project = Project(folder)
    done = project.plain(TRAINER, epochs, SAVE_EVERY, env={"OMP_NUM_THREADS": "1"})
    assert done.returncode == 0, done.stderr
    return weights(project)


class Trial:
    def __init__(self, folder, epochs, optimizer_state):
        folder.mkdir()
        self.project, self.epochs, self.optimizer_state = Project(folder), epochs, optimizer_state
        self.checkpoints = folder / "checkpoints"
        self.struck = []
        self._start()

    def _start(self):
        flags = ["-n", WORKERS, "--restarts", 1000, "--hang-timeout", "1s", "--seed", 1]
        flags += ["--optimizer-state", self.optimizer_state]
        self.run = self.project.start(*flags, TRAINER, self.epochs, SAVE_EVERY)

    def _is_over(self):
        return self.run.process.poll() is not None

    def _steps(self):
        file = self.project.folder / "steps.txt"
        return file.read_text().count("\n") if file.exists() else 0

    def _is_saving(self):
        return self.checkpoints.is_dir() and any(
            entry.is_dir() and entry.name.startswith(".") for entry in self.checkpoints.iterdir()
        )

    def _is_validating(self):
        return (self.project.folder / "validating").exists()

    def _workers(self):
        """The pids of the workers, the lead's first. They are the keeper's children."""
        found = []
        for pid in self.project.processes():
            with contextlib.suppress(OSError):
                if parent(parent(pid)) == self.run.pid:
                    found.append((os.getpgid(pid) != pid, pid))
        return [pid for _, pid in sorted(found)]

    def _await(self, fault):
        """Returns the workers when the fault's moment has come."""
        begun = self._steps()
        workers = until(lambda: self._workers() or self._is_over(), "the lead")
        if fault.moment == "at start-up":
            time.sleep(2 * fault.chance)
            return self._workers()
        until(lambda: self._steps() > begun or self._is_over(), "a first step")
        workers = self._workers()
        (self.project.folder / "validating").unlink(missing_ok=True)  # An earlier fault's.
        has_come = {"in a save": self._is_saving, "in validation": self._is_validating}
        # Steps and saves are too short for `until`.
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline and not self._is_over():
            if self._steps() >= begun + fault.steps:
                if fault.moment == "in a step":
                    time.sleep(fault.chance / 100)
                if fault.moment == "in a step" or has_come[fault.moment]():
                    break
            time.sleep(0.0005)
        return workers

    def strike(self, fault):
        """Deals one fault, and sees the run back on its feet. False if the run was over first."""
        workers = self._await(fault)
        if self._is_over() or not workers or (self.project.folder / "weights.json").exists():
            return False
        followers = workers[1:] or workers  # At start-up the lead may not have forked them yet.
        follower = followers[int(fault.chance * len(followers))]
        pid = {"launcher": self.run.pid, "lead": workers[0], "follower": follower}[fault.victim]
        moment = "at start-up" if fault.moment == "at start-up" else "in a step"
        if fault.moment == "in validation" and self._is_validating():
            moment = fault.moment
        elif self._is_saving():
            moment = "in a save"
        try:
            os.kill(pid, fault.blow)
        except ProcessLookupError:
            return False
        self.struck.append((f"{fault.blow.name} to the {fault.victim}", moment))
        if fault.blow == signal.SIGSTOP and fault.is_brief:
            time.sleep(0.3)
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
            return True

        until(lambda: not any(map(state, workers)), "the workers to end")
        until(lambda: self._is_over() or set(self._workers()) - set(workers), "a restart")
        if self._is_over() and self.run.wait() != 0:
            expected = {signal.SIGKILL: [-signal.SIGKILL], signal.SIGTERM: [75, 143]}
            may_end_it = fault.victim == "launcher" or fault.blow == signal.SIGTERM
            assert may_end_it and self.run.wait() in expected[fault.blow], (fault, self.run.stderr)
            until(lambda: not self.project.processes(), "every process to end")
            self._verify()
            self._start()
        return True

    def _verify(self):
        assert "damaged" not in self.run.stderr, self.run.stderr
        assert "the resumed run differs" not in self.run.stderr, self.run.stderr
        if any(self.checkpoints.glob("[!.]*/")):
            done = self.project.command(ABREAST, "checkpoint", "verify", self.checkpoints)
            assert done.returncode == 0, done.stdout + done.stderr

    def finish(self, reference):
        """Checks the end of the run. Returns how far its weights are from `reference`."""
        assert self.run.wait() == 0, self.run.stderr
        assert not self.project.processes()
        assert not self._is_saving()
        self._verify()
        pairs = zip(weights(self.project), reference, strict=True)
        distances = [abs(ours - theirs) for ours, theirs in pairs]
        assert all(distance < 1e-9 for distance in distances), max(distances)
        return max(distances)


def endure(folder, faults, epochs, reference, optimizer_state):
    """Deals all `faults`, in as many trials as that takes. Returns what struck, and when."""
    left, struck = list(faults), []
    folder.mkdir()
    while left:
        trial = Trial(Path(tempfile.mkdtemp(dir=folder), "run"), epochs, optimizer_state)
        try:
            while left and trial.strike(left[0]):
                left.pop(0)
            distance = trial.finish(reference)
        finally:
            trial.project.close()
        count = len(trial.struck)
        print(f"{count} faults, state {optimizer_state}, weights within {distance:.1e}", flush=True)
        struck += trial.struck
    return struck


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 10))
    parser.add_argument("--optimizer-state", nargs="+", default=["auto", "divided"])
    args = parser.parse_args()

    rng, started = random.Random(args.seed), time.monotonic()
    faults = [Fault.draw(rng) for _ in range(args.faults)]
    each = min(FAULTS_PER_TRIAL, -(-args.faults // args.jobs))
    root = Path(tempfile.mkdtemp(prefix="abreast-chaos-")).resolve()
    print(f"{args.faults} faults from seed {args.seed}, in {root}", flush=True)
    reference = unbroken(root / "unbroken", epochs_for(each))

    def batch(start):
        held = args.optimizer_state[start // each % len(args.optimizer_state)]
        part = faults[start : start + each]
        return endure(root / str(start), part, epochs_for(each), reference, held)

    with ThreadPoolExecutor(args.jobs) as pool:
        struck = [blow for part in pool.map(batch, range(0, args.faults, each)) for blow in part]
    for column in zip(*struck, strict=True):
        print(", ".join(f"{count} {what}" for what, count in sorted(Counter(column).items())))
    print(f"All {len(struck)} faults were survived, in {time.monotonic() - started:.0f} s.")
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
