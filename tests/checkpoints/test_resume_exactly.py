"""A script that is stopped and started again gives the bits of one that never heard of abreast."""

import copy
import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import abreast
import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from tqdm import tqdm

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")

SAMPLES = torch.randn(14, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


class Augmented(Dataset):
    """Draws from all three shared generators, and from one of its own."""

    def __init__(self):
        self.own = np.random.default_rng(3)
        self.loaded = 0

    def __len__(self):
        return len(SAMPLES)

    def __getitem__(self, index):
        self.loaded += 1
        noise = torch.rand(()).item() + np.random.randn() + random.gauss(0, 1) + self.own.random()
        return SAMPLES[index] + 0.1 * noise


class ShuffleBuffer(IterableDataset):
    """Draws from torch all through the pass, in turns with dropout. Its shards are uneven."""

    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        info = get_worker_info()
        rows = SAMPLES if info is None else SAMPLES.split([3, 11])[info.id]
        buffer = []
        for row in rows:
            buffer.append(row + self.epoch)
            if len(buffer) > 2:
                yield buffer.pop(torch.randint(3, ()).item())
        yield from buffer
        self.epoch += 1
        torch.rand(1)


class Seekable(IterableDataset):
    def __init__(self):
        self.next = self.start = self.loaded = 0

    def __iter__(self):
        info = get_worker_info()
        rows = SAMPLES if info is None else SAMPLES.split([3, 11])[info.id]
        self.next, self.start = self.start, 0
        while self.next < len(rows):
            self.next, self.loaded = self.next + 1, self.loaded + 1
            yield rows[self.next - 1] + torch.rand(())

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.start = state["next"]


class DrawsAsItGoes:
    """A batch sampler with a memory, which shares its generator with dropout."""

    def __iter__(self):
        pool = list(range(len(SAMPLES)))
        while len(pool) >= 3:
            yield [pool.pop(torch.randint(len(pool), ()).item()) for _ in range(3)]


class CountsItsEpochs:
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.default_rng(self.epoch).permutation(len(SAMPLES)).tolist())


class Homemade:
    def __iter__(self):
        for rows in torch.randperm(len(SAMPLES)).split(3):
            yield SAMPLES[rows] + torch.rand(())


def shuffled(**options):
    return DataLoader(Augmented(), batch_size=3, shuffle=True, **options)


PROCESSES = {"num_workers": 2}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}
LOADERS = {
    "shuffled": shuffled,
    "own generator": lambda: shuffled(generator=torch.Generator().manual_seed(1)),
    "processes": lambda: shuffled(**PROCESSES),
    "persistent": lambda: shuffled(**PERSISTENT),
    "lazy sampler": lambda: DataLoader(Augmented(), batch_sampler=DrawsAsItGoes()),
    "lazy sampler, prefetched": lambda: DataLoader(
        Augmented(), batch_sampler=DrawsAsItGoes(), num_workers=1
    ),
    "sampler with an epoch": lambda: DataLoader(Augmented(), 3, sampler=CountsItsEpochs()),
    "stream": lambda: DataLoader(ShuffleBuffer(), 3),
    "stream, processes": lambda: DataLoader(ShuffleBuffer(), 3, **PROCESSES),
    "stream, persistent": lambda: DataLoader(ShuffleBuffer(), 3, **PERSISTENT),
    "seekable stream": lambda: DataLoader(Seekable(), 3),
    "seekable stream, processes": lambda: DataLoader(Seekable(), 3, **PROCESSES),
    "homemade": Homemade,
}


class Crash(Exception):
    pass


class Script:
    """What the scripts below share. Without a folder it leaves abreast out."""

    def __init__(self, folder=None, crash_in_step=None):
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        layers = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 1)
        self.model = nn.Sequential(*layers).double()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.scheduler = lr_scheduler.StepLR(self.optimizer, 1, 0.8)
        self.log = {"losses": [], "total": 0.0}
        self.folder, self.crash_in_step, self.steps_taken = folder, crash_in_step, 0

    def options(self):
        names = "model", "optimizer", "scheduler", "log"
        return {"every": 1, **{name: getattr(self, name) for name in names}}

    def epochs(self, run, count):
        return run.epochs(count) if run else range(count)

    def backward(self, batch):
        if len(self.log["losses"]) == self.crash_in_step:
            raise Crash
        loss = self.model(batch).square().mean() * (1 + random.random() + np.random.rand())
        loss.backward()
        self.steps_taken += 1
        self.log["losses"].append(loss.item())
        self.log["total"] += loss.item()

    def step(self, batch):
        self.optimizer.zero_grad()
        self.backward(batch)
        self.optimizer.step()

    def result(self):
        state = {key: value.tolist() for key, value in self.model.state_dict().items()}
        return state, copy.deepcopy(self.log), torch.rand(1), np.random.rand(), random.random()


def usual(script, make_loader=shuffled):
    loader = make_loader()
    run = script.folder and abreast.resume(script.folder, loader=loader, **script.options())
    for _ in script.epochs(run, 3):
        for batch in loader:
            script.step(batch)
        script.scheduler.step()


def busy_between_the_loops(script):
    loader = shuffled()
    validation = shuffled(num_workers=1, persistent_workers=True)
    rng = np.random.default_rng(5)
    run = script.folder and abreast.resume(script.folder, loader=loader, **script.options())
    fixed_noise = torch.randn(4, dtype=torch.float64) + next(iter(loader)).mean()
    script.model[0].requires_grad_(False)
    for epoch in script.epochs(run, 3):
        if epoch:
            script.scheduler.step()
        if epoch == 1:
            script.model[0].requires_grad_(True)
        script.log["total"] = 0.0
        shift = torch.rand(()) + rng.random()
        script.model.train()
        for batch in loader:
            script.step(batch + fixed_noise + shift * rng.random())
            last = script.log["losses"][-1]
        script.model.eval()
        with torch.no_grad():
            scores = [script.model(batch).sum().item() for batch in (*validation, *loader)]
        script.log[f"epoch {epoch}"] = (script.log["total"], last, scores)


def accumulating(script):
    loader = shuffled()
    run = script.folder and abreast.resume(script.folder, loader=loader, **script.options())
    for _ in script.epochs(run, 3):
        for index, batch in enumerate(loader):
            script.backward(batch)
            if index % 3 == 2:
                script.optimizer.step()
                script.optimizer.zero_grad()


def counting(make_items, is_made_early=False):
    def train(script):
        loaders = {"train": shuffled()}
        passes = [make_items(loaders) for _ in range(3)] if is_made_early else None
        options = script.options()
        run = script.folder and abreast.resume(script.folder, loader=loaders["train"], **options)
        for epoch in script.epochs(run, 3):
            bar = passes[epoch] if passes else make_items(loaders)
            for index, batch in bar:
                script.step(sum(tree_leaves(batch)) * (1 + index))

    return train


numbered = enumerate
COUNTED = {
    "progress bar": counting(lambda by: enumerate(tqdm(by["train"]), 1)),
    "in a progress bar": counting(lambda by: tqdm(numbered(by["train"]))),
    "another name": counting(lambda by: numbered(tqdm(by["train"]))),
    "made before resume": counting(lambda by: enumerate(tqdm(by["train"])), is_made_early=True),
    "zip": counting(lambda by: enumerate(zip(itertools.repeat(0), by["train"]), 1)),
    "nested": counting(lambda by: numbered(zip(numbered(tqdm(by["train"])), strict=True))),
}


def making_up_for_the_count(script):
    loader = shuffled()
    run = script.folder and abreast.resume(script.folder, loader=loader, **script.options())
    for _ in script.epochs(run, 3):
        first = len(script.log["losses"])
        for index, batch in enumerate(each for each in loader):
            script.step(batch * (first + index))


class AsksNothing:
    """An iterator that fails on any attribute it lacks, as a closed reader may."""

    def __iter__(self):
        return self

    def __next__(self):
        raise StopIteration

    def __getattr__(self, name):
        raise RuntimeError(f"asked for {name}")


def accumulating_beside_another_count(script):
    script.unrelated = enumerate(AsksNothing())
    accumulating(script)


def warming_up_from_the_runs_step(script):
    loader = shuffled()
    run = script.folder and abreast.resume(script.folder, loader=loader, **script.options())
    for _ in script.epochs(run, 3):
        for step, batch in enumerate(loader, run.step if run else len(script.log["losses"])):
            script.step(batch * step)


def zeroing_now_and_then(script):
    loader = shuffled()
    run = script.folder and abreast.resume(script.folder, loader=loader, **script.options())
    for _ in script.epochs(run, 3):
        for batch in loader:
            if len(script.log["losses"]) % 3 == 0:
                script.optimizer.zero_grad()
            script.backward(batch)
            script.optimizer.step()


def counting_steps_itself(script):
    loader = shuffled()
    if script.folder:
        abreast.resume(script.folder, loader=loader, **script.options())
    mean = torch.cat(list(loader)).mean()
    while len(script.log["losses"]) < 15:
        for batch in loader:
            script.step(batch - mean)
        script.scheduler.step()


def leaving_each_pass_early(script):
    loader = shuffled(**PERSISTENT)
    run = script.folder and abreast.resume(script.folder, loader=loader, **script.options())
    for _ in script.epochs(run, 5):
        for index, batch in enumerate(loader):
            script.step(batch)
            if index == 2:
                break


def two_passes_an_epoch(script):
    loader = shuffled()
    run = script.folder and abreast.resume(script.folder, loader=loader, **script.options())
    for _ in script.epochs(run, 2):
        shift = next(iter(loader)).mean()
        for sign in (1, -1):
            for batch in loader:
                script.step(sign * batch + shift)


def zipped_with_another(script):
    loader, other = shuffled(), shuffled()
    run = script.folder and abreast.resume(script.folder, loader=loader, **script.options())
    for _ in script.epochs(run, 3):
        for extra, batch in zip(other, loader, strict=False):
            script.step(batch + extra)


def endless(loader):
    while True:
        yield from loader


def with_a_second_loader_that_cycles(script):
    loader, other = shuffled(), DataLoader(Augmented(), 4, shuffle=True)
    run = script.folder and abreast.resume(script.folder, loader=loader, **script.options())
    extras = iter(other)
    for _ in script.epochs(run, 3):
        for batch in loader:
            if (extra := next(extras, None)) is None:
                extra = next(extras := iter(other))
            script.step(batch + extra.mean())


def one_batch_an_epoch(script):
    loader = shuffled()
    run = script.folder and abreast.resume(script.folder, loader=loader, **script.options())
    batches = endless(loader)
    for _ in script.epochs(run, 15):
        script.step(next(batches))


def with_no_loader(script):
    run = script.folder and abreast.resume(script.folder, **script.options())
    for _ in script.epochs(run, 15):
        script.step(SAMPLES[torch.randperm(14)[:3]])


def in_two_phases(script):
    loader = shuffled()
    run = script.folder and abreast.resume(script.folder, loader=loader, **script.options())
    for epochs in (run.epochs(1), run.epochs(3)) if run else (range(1), range(1, 3)):
        for _ in epochs:
            for batch in loader:
                script.step(batch)
        if len(script.log["losses"]) < 15:
            script.optimizer.param_groups[0]["lr"] *= 0.1


def reading_ahead(batches):
    batches = iter(batches)
    ready = next(batches, None)
    while ready is not None:
        batch, ready = ready, next(batches, None)
        yield batch + torch.rand(())


def in_a_thread(batches):
    with ThreadPoolExecutor(1) as pool:
        batches = pool.submit(iter, batches).result()
        while (batch := pool.submit(next, batches, None).result()) is not None:
            yield batch


def wrapping(make_items, make_loader=shuffled, epochs=3):
    def train(script):
        loader, few = make_loader(), DataLoader(Augmented(), 5, shuffle=True)
        run = script.folder and abreast.resume(script.folder, loader=loader, **script.options())
        for _ in script.epochs(run, epochs):
            items = make_items(loader, few)
            for number, batch in enumerate(run.batches(items) if run else items):
                script.step(batch[0] + batch[1].mean() if type(batch) is tuple else batch * number)

    return train


def wrapping_one_endless_pass(script):
    loader = shuffled()
    run = script.folder and abreast.resume(script.folder, **script.options())
    items = enumerate(itertools.islice(endless(loader), 15))
    for number, batch in run.batches(items) if run else items:
        script.step(batch * number)


WRAPPED = {
    "ahead, with processes": wrapping(lambda a, _: reading_ahead(a), LOADERS["persistent"]),
    "cycle, over a stream": wrapping(lambda a, b: zip(a, itertools.cycle(b)), LOADERS["stream"]),
    "chain": wrapping(itertools.chain, epochs=2),
    "read at once": wrapping(lambda a, _: list(a)),
    "read in part": wrapping(lambda a, _: itertools.chain([next(a := iter(a)), next(a)], a)),
    "thread": wrapping(lambda a, _: in_a_thread(a)),
    "list": wrapping(lambda *_: list(SAMPLES[torch.randperm(14)].split(3))),
    "endless": wrapping_one_endless_pass,
}


def assert_resumes_exactly(train, folder, crashes):
    unbroken = Script()
    train(unbroken)
    expected = unbroken.result()

    steps_taken = 0
    for step in crashes:
        script = Script(folder, crash_in_step=step)
        with pytest.raises(Crash):
            train(script)
        steps_taken += script.steps_taken
    script = Script(folder)
    train(script)

    assert script.result() == expected
    assert steps_taken + script.steps_taken == unbroken.steps_taken  # None was done twice.


@pytest.mark.parametrize("name", LOADERS)
def test_every_kind_of_loader_goes_on_with_the_same_samples_and_draws(name, tmp_path, capfd):
    crashes = [1, 4, 5, 8]
    assert_resumes_exactly(lambda script: usual(script, LOADERS[name]), tmp_path, crashes)
    assert all("resumed from" in line for line in capfd.readouterr().err.splitlines())


@pytest.mark.parametrize(
    "train",
    [
        busy_between_the_loops,
        accumulating,
        accumulating_beside_another_count,
        warming_up_from_the_runs_step,
        zeroing_now_and_then,
        counting_steps_itself,
        leaving_each_pass_early,
        two_passes_an_epoch,
        zipped_with_another,
        with_a_second_loader_that_cycles,
        one_batch_an_epoch,
        with_no_loader,
        in_two_phases,
    ],
)
def test_every_shape_of_loop_goes_on_as_if_unbroken(train, tmp_path):
    assert_resumes_exactly(train, tmp_path, crashes=[1, 3, 6, 7, 10, 13])


@pytest.mark.parametrize("name", COUNTED)
def test_enumerate_counts_on_wherever_it_was_made(name, tmp_path, capfd):
    assert_resumes_exactly(COUNTED[name], tmp_path, crashes=[1, 8])
    assert "starts again" not in capfd.readouterr().err


def test_an_enumerate_that_may_not_count_batches_is_named(tmp_path, capfd):
    assert_resumes_exactly(making_up_for_the_count, tmp_path, crashes=[2])
    assert "from batch 2, but an `enumerate` around it starts again" in capfd.readouterr().err


@pytest.mark.parametrize("name", WRAPPED)
def test_run_batches_winds_any_iterable(name, tmp_path, capfd):
    assert_resumes_exactly(WRAPPED[name], tmp_path, crashes=[2, 7, 13])
    assert "warning" not in capfd.readouterr().err


def test_run_batches_loads_no_skipped_sample_that_nothing_looks_at(tmp_path):
    def make_items(loader, few):
        return zip(itertools.islice(loader, 5), itertools.cycle(few))

    with pytest.raises(Crash):
        wrapping(make_items)(Script(tmp_path, crash_in_step=13))
    loader = shuffled()
    wrapping(make_items, lambda: loader)(Script(tmp_path))
    assert loader.dataset.loaded == 14 - 3 * 3


@pytest.mark.parametrize("is_mid_pass", [False, True])
def test_break_saves_and_a_new_start_comes_to_the_same_decision(is_mid_pass, tmp_path):
    def train(script, limit):
        loader, losses = shuffled(), script.log["losses"]
        options = {**script.options(), "every": 1000, "keep": 1}
        run = script.folder and abreast.resume(script.folder, loader=loader, **options)
        restored = copy.deepcopy(losses)
        epochs = tqdm(script.epochs(run, 9), disable=True)
        for _ in epochs:
            for batch in loader:
                script.step(batch)
                if is_mid_pass and len(losses) >= limit:
                    break
            if len(losses) >= limit:
                break
        return restored, script.result()

    _, first = train(Script(tmp_path), 8)
    restored, again = train(script := Script(tmp_path), 8)
    assert first == again == train(Script(), 8)[1]
    assert restored == first[1]["losses"] and script.steps_taken <= (4 if is_mid_pass else 1)
    assert train(Script(tmp_path), 18)[1] == train(Script(), 18)[1]


def test_a_finished_script_does_nothing_and_ends_the_same(tmp_path):
    first = Script(tmp_path)
    usual(first)
    expected = first.result()
    usual(again := Script(tmp_path))
    assert again.steps_taken == 0
    assert again.result() == expected


@pytest.mark.parametrize("name", ["shuffled", "seekable stream"])
def test_skipped_samples_are_not_loaded(name, tmp_path):
    with pytest.raises(Crash):
        usual(Script(tmp_path, crash_in_step=13), LOADERS[name])
    loader = LOADERS[name]()
    usual(Script(tmp_path), lambda: loader)
    assert loader.dataset.loaded == 14 - 3 * 3


def test_a_sampler_that_cannot_be_replayed_is_named(tmp_path, capfd):
    def make_loader(offset):
        return lambda: DataLoader(Augmented(), 3, sampler=[(i + offset) % 14 for i in range(14)])

    with pytest.raises(Crash):
        usual(Script(tmp_path, crash_in_step=2), make_loader(0))
    usual(Script(tmp_path), make_loader(1))
    assert "`loader` does not repeat the order" in capfd.readouterr().err


def test_a_new_batch_size_goes_on_from_the_same_sample(tmp_path, capfd):
    with pytest.raises(Crash):
        usual(Script(tmp_path, crash_in_step=12), shuffled)
    script = Script(tmp_path)
    usual(script, lambda: DataLoader(Augmented(), 2, shuffle=True))
    assert script.steps_taken == (14 - 6) // 2
    assert "goes on from sample 6" in capfd.readouterr().err


def test_a_count_that_cannot_be_wound_forward_is_named(tmp_path, capfd):
    for crash_in_step in (2, None):
        script, loader = Script(tmp_path, crash_in_step), shuffled()
        run = abreast.resume(tmp_path, loader=loader, **script.options())
        with suppress(Crash):
            for _ in run.epochs(1):
                for batch in itertools.islice(loader, 4):
                    script.step(batch)
    assert "its own count starts again" in capfd.readouterr().err


def test_the_loader_stays_an_ordinary_object(tmp_path):
    loader = DataLoader(SAMPLES, 3)
    run = abreast.resume(tmp_path, loader=loader)
    twin = copy.deepcopy(loader)
    assert type(loader) is DataLoader
    assert len(list(twin)) == len(iter(loader)) == 5
    assert run.step == 0
