"""Training loops composed of seeded parts, each stopped at some step and then resumed.

Usage: composed_loops.py FOLDER SEEDS STOP_COUNTS PHASE... A phase takes the cases that fall to its
number of workers. `plain` trains without abreast, `stop` leaves checkpoints, and `resume` goes on.
"""

import contextlib
import gc
import io
import itertools
import json
import random
import sys
from dataclasses import dataclass
from pathlib import Path

import abreast
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset
from tqdm import tqdm

EPOCHS = 3
ROWS = torch.randn(24, 7, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def counted(batches, _):
    number = 0
    for batch in batches:
        yield number, batch
        number += 1  # noqa: SIM113


def ahead(batches, _):
    batches = iter(batches)
    ready = next(batches, None)
    while ready is not None:
        batch, ready = ready, next(batches, None)
        yield batch


def in_pairs(batches, _):
    batches = iter(batches)
    while pair := tuple(itertools.islice(batches, 2)):
        yield pair


def handed_on(batches, _):
    yield from batches


WRAPPERS = {
    "counted": counted,
    "ahead": ahead,
    "in pairs": in_pairs,
    "handed on": handed_on,
    "enumerate": lambda batches, _: enumerate(batches),
    "progress bar": lambda batches, _: tqdm(batches, disable=True),
    "islice": lambda batches, _: itertools.islice(batches, 4),
    "zip": lambda batches, job: zip(batches, job.other, strict=False),
    "cycle": lambda batches, job: zip(batches, itertools.cycle(job.few)),
}


class Noisy(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] + 0.1 * torch.rand(()) + 0.1 * random.random()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS[torch.randperm(len(ROWS))])


@dataclass
class Case:
    outer: str
    wrappers: list
    is_wrapped: bool
    data: str
    count_sets: str
    scheduler: str
    validates: bool
    every: int
    stop: int
    stop_on: int
    resume_on: int

    @classmethod
    def draw(cls, seed, stop_counts):
        rng = random.Random(seed)

        def pick(**weights):
            return rng.choices(list(weights), list(weights.values()))[0]

        return cls(
            outer=pick(epochs=8, early_stop=2, counter=2, forgotten=1),
            wrappers=rng.sample(list(WRAPPERS), rng.choice([0, 1, 1, 1, 2, 2])),
            is_wrapped=rng.random() < 0.5,
            data=pick(shuffled=4, noisy=3, stream=2, in_place=1),
            count_sets=pick(nothing=1, loss=1, rate=1, accumulation=1),
            scheduler=pick(none=3, each_step=3, each_epoch=3, forgotten=1),
            validates=rng.random() < 0.5,
            every=rng.randint(1, 6),
            stop=rng.randint(1, 6 * EPOCHS),
            stop_on=rng.choice(stop_counts),
            resume_on=rng.randint(1, 3),
        )

    def __post_init__(self):
        if self.count_sets == "rate":  # That would overrule a scheduler.
            self.scheduler = "none"

    @property
    def has_mistake(self):
        """One that no way of reading the batches can mend."""
        return "forgotten" in (self.outer, self.scheduler) or self.data == "in_place"


class Stopped(Exception):
    pass


def leaves(item):
    return [leaf for each in item for leaf in leaves(each)] if type(item) is tuple else [item]


class Job:
    def __init__(self, case, folder=None, stop=None):
        torch.manual_seed(0)
        random.seed(0)
        self.case, self.stop, self.calls = case, stop, 0
        self.order = list(range(len(ROWS)))
        data = {"noisy": Noisy(), "stream": Stream(), "in_place": Subset(ROWS, self.order)}
        is_shuffled = case.data in ("shuffled", "noisy")
        self.loader = DataLoader(data.get(case.data, ROWS), 4, shuffle=is_shuffled)
        self.other, self.few = (DataLoader(ROWS[:n], 3, shuffle=True) for n in (21, 12))
        layers = nn.Linear(5, 6), nn.Tanh(), nn.Dropout(0.2), nn.Linear(6, 2)
        self.model = nn.Sequential(*layers).double()
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        self.scheduler = None
        if case.scheduler != "none":
            self.scheduler = lr_scheduler.LambdaLR(self.optimizer, lambda n: 1 / (1 + n))
        self.state, self.run = {"epoch": 0, "scores": []}, None
        if folder:
            self.model = abreast.parallel(self.model)
            if case.validates:
                self.loader = abreast.loader(self.loader)
            names = "model", "optimizer", "loader", "other", "few", "state"
            objects = {name: getattr(self, name) for name in names}
            objects["scheduler"] = None if case.scheduler == "forgotten" else self.scheduler
            self.run = abreast.resume(folder, every=case.every, keep=1, **objects)

    def train(self):
        if self.case.outer == "counter":
            while self.state["epoch"] < EPOCHS:
                self.epoch()
        elif self.case.outer == "forgotten":
            for _ in range(EPOCHS):
                self.epoch()
        else:
            count = 100 if self.case.outer == "early_stop" else EPOCHS
            for _ in self.run.epochs(count) if self.run else range(count):
                self.epoch()
                if count > EPOCHS == self.state["epoch"]:
                    break
        return nn.utils.parameters_to_vector(self.model.parameters()).tolist()

    def epoch(self):
        if self.case.data == "in_place":
            random.shuffle(self.order)
        self.model.train()
        items = self.loader
        for name in self.case.wrappers:
            items = WRAPPERS[name](items, self)
        for item in self.run.batches(items) if self.run and self.case.is_wrapped else items:
            self.step(leaves(item))
        if self.case.scheduler == "each_epoch":
            self.scheduler.step()
        if self.case.validates:
            self.model.eval()
            with torch.no_grad():
                self.state["scores"] += [self.model(x[:, :5]).sum().item() for x in self.few]
        self.state["epoch"] += 1

    def step(self, parts):
        self.calls += 1
        if self.calls == self.stop:
            raise Stopped
        rows = torch.cat([part for part in parts if type(part) is not int])
        number = next((part for part in parts if type(part) is int), 2)
        loss = nn.functional.mse_loss(self.model(rows[:, :5]), rows[:, 5:])
        (loss / (1 + number) if self.case.count_sets == "loss" else loss).backward()
        if self.case.count_sets == "rate":
            self.optimizer.param_groups[0]["lr"] = 0.01 / (1 + number)
        if self.case.count_sets != "accumulation" or number % 3 == 2:
            self.optimizer.step()
            self.optimizer.zero_grad()
            if self.case.scheduler in ("each_step", "forgotten"):
                self.scheduler.step()


def attempt(case, folder, stop=None):
    weights = None
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            weights = Job(case, folder, stop).train()
        except Stopped:
            pass
        except abreast.CheckpointError as error:
            print(f"refused: {error}", file=sys.stderr)
        abreast._resume.finish()
    return {"weights": weights, "said": said.getvalue()}


def main(folder, seeds, stop_counts, *phases):
    Job(Case.draw(0, [1])).train()
    gc.freeze()  # All is imported, so searches of the heap are quick from here on.
    drawn = {seed: Case.draw(seed, json.loads(stop_counts)) for seed in json.loads(seeds)}
    workers = abreast.workers()
    for phase in phases:
        results = {}
        for seed, case in drawn.items():
            if phase == "plain":
                results[seed] = {"weights": Job(case).train()}
            elif phase == "stop" and case.stop_on == workers:
                results[seed] = attempt(case, Path(folder, str(seed)), case.stop)
            elif phase == "resume" and case.resume_on == workers:
                results[seed] = attempt(case, Path(folder, str(seed)))
        abreast.once(Path(folder, f"{phase}-{workers}.json").write_text, json.dumps(results))


if __name__ == "__main__":
    import abreast._resume

    main(*sys.argv[1:])
    gc.unfreeze()
