"""What a resumed run says when it differs, and which mistakes are refused."""

from contextlib import suppress

import abreast
import pytest
import torch
from abreast import CheckpointError
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, random_split


class Crash(Exception):
    pass


class Job:
    """Six batches an epoch, in float32, and a checkpoint at every fourth."""

    def __init__(self, folder, stop=None):
        torch.manual_seed(0)
        self.folder, self.stop, self.steps = folder, stop, 0
        self.loader = DataLoader(torch.randn(24, 3), 4, shuffle=True)
        self.model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)

    def resume(self, **objects):
        named = {"model": self.model, "optimizer": self.optimizer, "loader": self.loader}
        return abreast.resume(self.folder, every=4, **named | objects)

    def step(self, x, weight=1.0):
        if self.steps == self.stop:
            raise Crash
        self.steps += 1
        self.optimizer.zero_grad()
        (weight * (self.model(x) - x).square().mean()).backward()
        self.optimizer.step()


@pytest.fixture
def said(tmp_path, capfd):
    """Stops a loop after step 10, starts it again, and returns what that start printed."""

    def said(loop, changed=None, stop=10):
        with suppress(Crash):
            loop(Job(tmp_path, stop))
        capfd.readouterr()
        (changed or loop)(Job(tmp_path))
        return capfd.readouterr().err

    return said


def usual(job, rate=None, weight=1.0):
    run = abreast.resume(
        job.folder, model=job.model, optimizer=job.optimizer, loader=job.loader, every=4
    )
    if rate:
        job.optimizer.param_groups[0]["lr"] = 1 / rate
    for _ in run.epochs(3):
        for x in job.loader:
            job.step(x, weight)


def test_the_line_that_announces_a_resume_says_if_it_is_unchecked(said):
    assert "at step 8, epoch 1; unchecked" in said(usual, stop=8)


def test_so_it_does_if_batches_were_read_after_the_checkpoint_but_none_trained_on(said):
    def in_pairs(job):
        for _ in job.resume().epochs(3):
            batches = iter(job.loader)
            for pair in zip(batches, batches, strict=True):
                job.step(torch.cat(pair))

    assert "at step 8, epoch 1; unchecked" in said(in_pairs, stop=4)


def test_an_exact_resume_says_one_line(said):
    assert said(usual).endswith("step-00000008` at step 8, epoch 1\n")


def test_a_difference_is_named_with_its_cause_and_the_line(said):
    def loop(job):
        seen = 0
        for _ in job.resume().epochs(3):
            for x in job.loader:
                job.step(x, weight=1 + (seen := seen + 1))

    text = said(loop)
    assert "warning: the resumed run differs" in text and "after step 9, the weights of" in text
    assert "`seen` in `loop` is 1, and was 9" in text and "run.batches" in text
    assert "`for x in job.loader:`" in text


@pytest.mark.parametrize(
    ("change", "named"),
    [({"rate": 1000}, "the rate"), ({"weight": 9.0}, "`weight` from 1.0 to 9.0")],
)
def test_a_change_that_the_user_meant_gets_no_warning(change, named, said):
    text = said(usual, lambda job: usual(job, **change))
    assert f"with a change of {named}" in text and "warning" not in text


@pytest.mark.parametrize("is_harmless", [False, True])
def test_an_unsaved_scheduler_is_named_before_it_changes_the_rate(is_harmless, said):
    def loop(job):
        job.scheduler = lr_scheduler.StepLR(job.optimizer, 1 if is_harmless else 2)
        for _ in job.resume().epochs(3):
            for x in job.loader:
                job.step(x)
            job.scheduler.step()

    assert ("warning: a StepLR is not saved" in said(loop)) != is_harmless


@pytest.mark.parametrize("limit", [15, 99])
def test_a_plain_range_is_warned_of_only_if_it_runs_too_long(limit, said):
    def loop(job):
        run = job.resume()
        for _ in range(3):
            for x in job.loader:
                if run.step == limit:
                    return
                job.step(x)

    assert ("runs for longer than it would have" in said(loop)) == (limit == 99)


def test_the_count_of_a_while_loop_that_starts_again_is_named(said):
    def loop(job):
        job.resume()
        epoch = 0
        while epoch < 3:
            for x in job.loader:
                job.step(x)
            epoch += 1

    assert "warning: `while epoch < 3` tests `epoch`, which was 1" in said(loop)


def test_epochs_that_would_start_from_zero_are_refused_at_the_first_save(tmp_path):
    job = Job(tmp_path)
    job.resume()
    with pytest.raises(CheckpointError, match=r"in range\(3\)`\n.*from zero.*\nhint: .*run.epochs"):
        for _ in range(3):
            for x in job.loader:
                job.step(x)
    assert job.steps == 4


def test_epochs_that_go_on_from_saved_state_are_not_refused(said):
    def loop(job):
        job.resume(state=(state := {"epoch": 0}))
        first = state["epoch"]
        for epoch in range(first, 3):
            for x in job.loader:
                job.step(x)
            state["epoch"] = epoch + 1

    assert "warning" not in said(loop)


@pytest.mark.parametrize("name", ["model", "optimizer"])
def test_a_copy_in_place_of_its_object_is_refused(name, tmp_path):
    job = Job(tmp_path)
    with pytest.raises(CheckpointError, match=rf"`{name}`: it is the `state_dict\(\)` of"):
        for _ in job.resume(**{name: getattr(job, name).state_dict()}).epochs(1):
            for x in job.loader:
                job.step(x)
    assert not list(tmp_path.glob("step-*"))


def test_copies_that_lose_nothing_are_not_refused(tmp_path):
    job = Job(tmp_path)
    job.optimizer, teacher = torch.optim.SGD(job.model.parameters(), 0.1), nn.Linear(2, 2)
    copies = {"best": job.model.state_dict(), "optimizer": job.optimizer.state_dict()}
    for _ in job.resume(teacher=teacher.state_dict(), **copies).epochs(1):
        for x in job.loader:
            job.step(x)
    assert (tmp_path / "step-00000006").exists()


def test_another_split_stops_the_script_before_it_trains(tmp_path):
    def start(seed, splits):
        torch.manual_seed(seed)
        data = random_split(range(40), [30, 10])[0] if splits else range(30)
        run = abreast.resume(tmp_path / str(splits), loader=DataLoader(data, 10))
        drawn_later = torch.rand(())
        list(run.epochs(1))
        return drawn_later

    assert start(1, splits=False) == start(2, splits=False)
    start(1, splits=True)
    with pytest.raises(CheckpointError, match=r"other samples(.*\n)+hint: .*manual_seed\(1\)"):
        start(2, splits=True)
