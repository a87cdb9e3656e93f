"""Models and habits beyond the corpus give the plain result, and are split."""

from pathlib import Path

import launch
import pytest
import sameness

HERE = Path(__file__).parent
SMALL = [HERE / "cases" / f"{name}.py" for name in ("layers", "habits", "hazards", "identity")]
REAL = [HERE / "cases" / "architectures.py"]
# Their work is in fused kernels, which the count of matrix operations doesn't see.
FUSED = {"encoder_inference_kernels", "fused_float32_lstm"}


def names(paths):
    return [name for path in paths for name in sameness.case_names(path)]


@pytest.fixture(scope="module")
def on_three(tmp_path_factory):
    return sameness.outcomes(3, SMALL + REAL, tmp_path_factory.mktemp("three"))


@pytest.fixture(scope="module")
def on_two(tmp_path_factory):
    return sameness.outcomes(2, SMALL, tmp_path_factory.mktemp("two"))


@pytest.fixture(scope="module", params=[pytest.param(1, marks=pytest.mark.slow), 2])
def in_chunks(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chunks")
    return sameness.outcomes(request.param, ["--max-rows", 2, *SMALL], folder)


@pytest.mark.parametrize("case", names(SMALL + REAL))
def test_same_and_split_on_three_workers(on_three, case):
    ranks = on_three[case]
    sameness.assert_same(ranks)
    if case in FUSED:
        assert ranks[0]["traffic"]["gather"] > 0
    elif "work" in ranks[0]:
        assert sameness.work_share(ranks) <= sameness.SPLIT


@pytest.mark.parametrize("case", names(SMALL))
def test_same_on_two_workers(on_two, case):
    sameness.assert_same(on_two[case])


@pytest.mark.parametrize("case", names(SMALL))
def test_same_in_chunks_of_two_rows(in_chunks, case):
    sameness.assert_same(in_chunks[case])


@pytest.mark.parametrize(
    "case",
    ["resnet", "vision_transformer", "swin", "gpt2_with_cache", "llama_with_checkpointing", "t5"],
)
def test_nothing_in_a_standard_architecture_runs_whole(on_three, case):
    assert "runs whole" not in on_three[case][0]["said"]


def test_no_standard_loss_joins_its_scores(on_three):
    assert "abreast:" not in on_three["losses_of_whole_rows"][0]["said"]


def test_a_wrong_first_guess_at_the_batch_axis_is_corrected_in_silence(on_three):
    assert "abreast:" not in on_three["time_major_transformer"][0]["said"]


def test_what_runs_whole_gets_one_line_with_reason_place_and_remedy(on_three):
    (line,) = on_three["weights_used_without_a_layer"][0]["said"].splitlines()
    assert "`roll` runs whole at layers.py:" in line and ".roll(1, 0)" in line
    assert "combines or selects rows" in line and "row-wise operations" in line


@pytest.mark.parametrize(("workers", "first_seed"), [(2, 0), (3, 100)])
def test_random_models_match_plain_pytorch(workers, first_seed):
    done = launch.on_workers(workers, HERE / "random_models.py", first_seed, 60)
    assert "60 models are the same" in done.stdout


def test_the_gradient_of_a_maximum_survives_a_replay_with_other_last_bits():
    assert (
        "1 models are the same" in launch.on_workers(1, HERE / "random_models.py", 1248, 1).stdout
    )


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("workers", [1, 2, 3, 5])
def test_many_random_models_match_plain_pytorch(workers):
    script = HERE / "random_models.py"
    done = launch.on_workers(workers, script, 1000 * workers, 1000, timeout=3500)
    assert "1000 models are the same" in done.stdout
