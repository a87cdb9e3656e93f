"""An optimizer whose state is held once gives the plain script's weights, state and gradients."""

import json
from pathlib import Path

import launch
import pytest
import sameness

HERE = Path(__file__).parent
CASES, TRAINER = HERE / "optimizer_cases.py", HERE.parent / "run/trainer.py"
DIVIDED = "--optimizer-state", "divided"
ON_A_DEVICE = [
    "each_worker_holds_its_part",
    "clipping_leaves_gradients_with_their_owners",
    "gradients_that_the_script_uses",
    "tied_and_strided_weights",
    "state_that_the_script_changes",
    "state_that_the_script_keeps",
    "the_whole_state_never_stands_on_a_device",
]


@pytest.fixture(scope="module", params=[3, pytest.param(2, marks=pytest.mark.slow)])
def outcomes(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("optimizers")
    return sameness.outcomes(request.param, [CASES], folder, flags=DIVIDED)


@pytest.mark.parametrize("name", sameness.case_names(CASES))
def test_the_script_cannot_tell(name, outcomes):
    sameness.assert_same(outcomes[name])


def test_nor_can_it_on_a_device(tmp_path):
    env = {"TEST_DEVICE": "sim", "PYTHONPATH": str(HERE.parent / "devices")}
    chosen = f"{CASES}::{','.join(ON_A_DEVICE)}"
    for ranks in sameness.outcomes(2, [chosen], tmp_path, flags=DIVIDED, env=env).values():
        sameness.assert_same(ranks)


def test_it_says_why_an_optimizer_stays_whole(outcomes):
    said = outcomes["those_that_stay_whole"][0]["said"]
    assert "Coupled at optimizer_cases.py" in said and "only torch's own optimizers" in said
    assert "LBFGS at optimizer_cases.py" in said and "depends on the others" in said


def test_one_worker_reads_it_alone_also_after_others_were_shed(tmp_path):
    import torch

    plain, divided = tmp_path / "plain", tmp_path / "divided"
    plain.mkdir(), divided.mkdir()
    launch.plain(HERE / "apart.py", plain)
    flags = "--devices", "cpu", "--plan", "4,4:1+1+1", *DIVIDED
    done = launch.run(launch.ABREAST, "run", *flags, HERE / "apart.py", divided)
    assert done.stdout == "Moment\n" and "going on with 3 workers" in done.stderr
    files = sorted(plain.iterdir())
    assert len(files) == 4
    for file in files:
        want, got = (torch.load(folder / file.name) for folder in (plain, divided))
        assert got.pop("param_groups", None) == want.pop("param_groups", None)
        torch.testing.assert_close(got, want, rtol=1e-9, atol=1e-12)


def test_by_default_it_is_divided_where_that_pays_or_is_needed(tmp_path):
    done = launch.on_workers(2, HERE / "choices.py", tmp_path, flags=["--explain"])
    kinds = dict(line.split(": ") for line in done.stdout.splitlines())
    assert {name for name, kind in kinds.items() if kind == "Moment"} == {"large", "full"}
    assert len(kinds) == 6
    for words in ("is small", "is faster", "at every step", "save no time", "no finished step"):
        assert words in done.stderr
    assert "would not fit" in done.stderr and "the steps since the last save" in done.stderr


def test_saved_on_three_and_with_a_worker_lost_on_two_a_run_ends_on_one_as_if_unbroken(tmp_path):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    unbroken.mkdir(), broken.mkdir()
    launch.plain(TRAINER, 3, 4, cwd=unbroken)
    launch.on_workers(3, TRAINER, 1, 4, flags=DIVIDED, cwd=broken)
    flags = *DIVIDED, "--restarts", 1
    said = launch.on_workers(2, TRAINER, 2, 4, 1, 18, flags=flags, cwd=broken).stderr
    assert "costs the steps since the last save" in said and "at step 16" in said
    assert "could not be saved" not in said and "differs" not in said
    launch.plain(TRAINER, 3, 4, cwd=broken)
    want, got = (json.loads((each / "weights.json").read_text()) for each in (unbroken, broken))
    assert got == pytest.approx(want, rel=1e-9, abs=1e-9)
