"""A cycle that keeps its batches resumes exactly or says that it doesn't, and never spins."""

import itertools
from collections import deque
from contextlib import suppress

import abreast
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

pytestmark = pytest.mark.timeout(60)

ROWS = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))


def like_itertools(batches):
    saved = []
    for batch in batches:
        yield batch
        saved.append(batch)
    while saved:
        yield from saved


def for_ever(batches):
    saved = []
    for batch in batches:
        saved.append(batch.clone())
        yield batch
    while True:
        yield from saved


class Cycle:
    def __init__(self, batches):
        self.batches, self.saved = iter(batches), deque()

    def __next__(self):
        batch = next(self.batches, None)
        self.saved.append(self.saved.popleft() if batch is None else batch)
        return self.saved[-1]

    def __iter__(self):
        return self


def in_pairs(batches):
    group = []
    for batch in batches:
        group.append(batch)
        if len(group) == 2:
            yield torch.cat(group)
            group = []
    if group:
        yield torch.cat(group)


def endless(loader, wrap=iter):
    sizes = []
    while True:
        for batch in wrap(loader):
            sizes.append(len(batch))
            yield batch
        assert sum(sizes) >= 0


CACHING = {
    "like itertools": like_itertools,
    "for ever": for_ever,
    "class": Cycle,
    "of pairs": lambda loader: for_ever(in_pairs(loader)),
}
READING_ANEW = {"endless": endless, "of pairs": lambda loader: endless(loader, in_pairs)}


class Crash(Exception):
    pass


def train(cycle, length, folder=None, stop=None, is_wrapped=False):
    """Six steps with a checkpoint after each, so that no receipt covers any."""
    torch.manual_seed(0)
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader, few = DataLoader(ROWS, 2), DataLoader(ROWS[: 2 * length], 2, shuffle=True)
    objects = {"model": model, "optimizer": optimizer, "loader": loader, "few": few}
    run = folder and abreast.resume(folder, every=1, **objects)
    for _ in run.epochs(1) if run else range(1):
        items = zip(loader, cycle(few), strict=False)
        for batches in run.batches(items) if is_wrapped else items:
            if run and run.step == stop:
                raise Crash
            optimizer.zero_grad()
            model(torch.cat(batches)).square().mean().backward()
            optimizer.step()
    return model.weight.tolist()


@pytest.fixture
def resumed(tmp_path, capfd):
    """Whether the run ends as an unbroken one, and what it says."""
    folders = (tmp_path / str(number) for number in itertools.count())

    def resumed(cycle, length, stop, **options):
        with suppress(Crash):
            train(cycle, length, folder := next(folders), stop, **options)
        weights = train(cycle, length, folder, **options)
        return weights == train(cycle, length), capfd.readouterr().err

    return resumed


@pytest.mark.parametrize("name", CACHING)
def test_a_cycle_that_lacks_batches_is_named(name, resumed):
    for stop in (1, 2):
        is_exact, said = resumed(CACHING[name], 5, stop)
        assert is_exact or "warning: a cycle over `few` lacks" in said, stop


@pytest.mark.parametrize(("length", "stop"), [(1, 1), (2, 2)])
def test_a_cycle_that_is_left_with_no_batch_does_not_spin(length, stop, resumed):
    is_exact, said = resumed(for_ever, length, stop)
    assert is_exact or "warning: a cycle over `few` lacks" in said


@pytest.mark.parametrize("name", READING_ANEW)
def test_a_reader_that_keeps_no_batches_is_exact_and_gets_no_warning(name, resumed):
    for length, stop in [(1, 1), (2, 2), (5, 1), (5, 2)]:
        is_exact, said = resumed(READING_ANEW[name], length, stop)
        assert is_exact and "warning" not in said, (length, stop)


def test_run_batches_winds_a_cycle_that_keeps_its_batches(resumed):
    for stop in (1, 2, 3):
        is_exact, said = resumed(for_ever, 2, stop, is_wrapped=True)
        assert is_exact and "warning" not in said, stop
