"""Runs that are stopped by real signals, and resumed on other numbers of workers."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from launch import ABREAST, on_workers, plain, run, write

SCRIPT = Path(__file__).with_name("train_and_stop.py")


def train(workers, folder, *signal):
    """Returns the script's result, or else the run that was stopped."""
    output = folder.with_suffix(".pt")
    args = (SCRIPT, output, "--folder", folder, *(["--signal", *signal] if signal else []))
    done = (
        on_workers(workers, *args, flags=["--seed", "1"], check=not signal)
        if workers
        else plain(*args)
    )
    return done if signal else torch.load(output)


def steps_in(folder):
    listed = json.loads(run(ABREAST, "checkpoint", "list", "--json", folder).stdout)
    assert all(entry["status"] == "ok" for entry in listed)
    return [entry["step"] for entry in listed]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    output = tmp_path_factory.mktemp("unbroken") / "result.pt"
    plain(SCRIPT, output)
    return torch.load(output)


@pytest.fixture(scope="module")
def stopped_on_three(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped") / "checkpoints"
    stopped = train(3, folder, "SIGTERM", 2, 4)
    assert stopped.returncode == 75, stopped.stderr
    assert steps_in(folder) == [4]
    return folder


def test_stopped_on_three_then_two_workers_a_run_ends_on_one_as_if_unbroken(
    unbroken, stopped_on_three, tmp_path
):
    folder = shutil.copytree(stopped_on_three, tmp_path / "checkpoints")
    assert train(2, folder, "SIGUSR1", 0, 9).returncode == 75
    assert steps_in(folder) == [4, 9]

    receipt = json.loads((folder / "step-00000009/receipt.json").read_text())
    assert {dict(each["entry"]["dict"])["step"] for each in receipt} == {9, 10, 11}

    resumed = train(None, folder)

    assert len(unbroken["losses"]) == 18
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=1e-9)


def test_resumed_on_the_same_count_a_run_has_the_same_bits(stopped_on_three, tmp_path):
    resumed = train(3, shutil.copytree(stopped_on_three, tmp_path / "resumed"))
    torch.testing.assert_close(resumed, train(3, tmp_path / "whole"), rtol=0, atol=0)
    run(ABREAST, "checkpoint", "diff", tmp_path / "resumed", tmp_path / "whole")


def test_a_checkpoint_knows_nothing_of_devices_and_workers(stopped_on_three):
    (checkpoint,) = stopped_on_three.glob("step-*")
    assert {path.suffix for path in checkpoint.iterdir()} == {".json", ".safetensors"}
    manifest = (checkpoint / "manifest.json").read_text()
    assert not re.findall("worker|rank|world|device|cpu|cuda", manifest)


def test_survivors_save_the_last_step_whichever_worker_is_lost(unbroken, tmp_path):
    folder = tmp_path / "checkpoints"
    # Both die after the forward pass has moved the generators, the batch norm and the log.
    assert train(3, folder, "SIGKILL", 0, 9).returncode == 137
    assert steps_in(folder) == [8]
    assert train(2, folder, "SIGKILL", 1, 13).returncode == 137
    assert steps_in(folder) == [8, 12]

    torch.testing.assert_close(train(None, folder), unbroken, rtol=0, atol=1e-9)


def test_all_workers_share_the_leads_errors_and_its_clock(tmp_path):
    script = write(
        tmp_path,
        """
        import fcntl, resource, time
        import torch, abreast

        def attempt(folder, epochs=1, **options):
            try:
                for _ in abreast.resume(folder, **options).epochs(epochs):
                    time.sleep(0.02 * abreast.rank())  # So that the workers' clocks disagree.
            except abreast.CheckpointError as error:
                return str(error)

        def on_all(text):
            messages = abreast._transport.connect().exchange(str(text).encode(), "comparing")
            assert len(set(messages)) == 1, messages
            print(repr(text))

        on_all(attempt("timed", 8, every="0.03s", keep=None, model=torch.nn.Linear(2, 2)))
        on_all(attempt("timed", model=torch.nn.Linear(2, 3)))

        def lock():
            global held
            held = open("timed/.lock")
            fcntl.flock(held, fcntl.LOCK_EX)

        abreast.once(lock)
        on_all(attempt("timed", model=torch.nn.Linear(2, 2)))

        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        on_all(attempt("full", 50, every=1, model=torch.nn.Linear(200, 200)))
        """,
    )
    timed, changed, locked, full = on_workers(3, script, cwd=tmp_path).stdout.splitlines()

    assert timed == "None" and len(steps_in(tmp_path / "timed")) > 2
    assert "`weight` was [2, 2] and is now [3, 2]" in changed
    assert "in use by another run" in locked
    assert "the disk or a quota is full" in full


def test_a_file_that_only_the_lead_saves_leaves_the_workers_in_step(tmp_path):
    script = write(
        tmp_path,
        """
        import torch, abreast

        for epoch in abreast.resume("kept", every=1, counters={}).epochs(2):
            if abreast.rank() == 0:
                torch.save(epoch, "epoch.pt")
        """,
    )
    on_workers(2, script, cwd=tmp_path)
    assert steps_in(tmp_path / "kept") == [1, 2]


def test_a_run_started_again_by_hand_has_its_first_seed(tmp_path):
    source = """
        import random, sys, numpy, torch, abreast

        train, _ = torch.utils.data.random_split(range(40), [30, 10])
        drawn = train.indices, random.random(), numpy.random.default_rng().random(), hash("a")
        run = abreast.resume("kept", state={})
        list(run.epochs(1))
        print(bool(run.resumed_from), drawn)
    """
    first, again = (on_workers(n, write(tmp_path, source), cwd=tmp_path) for n in (1, 2))
    assert again.stdout == first.stdout.replace("False", "True")
    assert re.findall(r"seed (\d+)", again.stderr)[-1] == re.search(r"seed (\d+)", first.stderr)[1]
