"""What CUDA would do to a run, as far as that can be shown without a card."""

import json
import sys
from pathlib import Path

import launch
import pytest
import sameness

HERE = Path(__file__).parent
MODELS = ["encoder", "resnet50", "vit", "gpt2", "bert", "llama"]
SLOW = [pytest.mark.slow, pytest.mark.timeout(3600)]


@pytest.fixture(
    scope="module", params=["3 1", *(pytest.param(p, marks=SLOW) for p in ("2 12", "3 12"))]
)
def ranks(request, tmp_path_factory):
    """What each worker found. The parameter has their number, and the transformers' depth."""
    folder, (workers, depth) = tmp_path_factory.mktemp("strict"), request.param.split()
    launch.cases_on_workers(workers, HERE / "strict_cases.py", folder, depth, timeout=3500)
    return [json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))]


def test_the_cases_for_a_gpu_give_the_plain_result(ranks):
    assert len(ranks[0]["cases"]) > 12
    for case in ranks[0]["cases"]:
        sameness.assert_same([rank["cases"][case] for rank in ranks])


def test_each_of_them_that_needs_a_mend_fails_without_it(ranks):
    for case in ranks[0]["faults"]:
        with pytest.raises(AssertionError):
            sameness.assert_same([rank["faults"][case] for rank in ranks])


def test_the_kernels_hold_their_callers_to_the_other_contracts(ranks):
    assert ranks[0]["contracts"] == {
        "an empty batch": "batch size must be positive",
        "seeds without dropout repeat": False,
        "backward reads `out` by its strides": False,
    }


def test_ctc_and_rms_norm_join_nothing(ranks):
    assert "abreast:" not in ranks[0]["cases"]["cudnn_lstm_with_rms_norm_and_ctc"]["said"]


@pytest.mark.parametrize("model", MODELS)
def test_an_architecture_is_the_same_at_every_length_and_batch(ranks, model):
    for rank in ranks:
        compared = [each for each in rank["models"] if each["model"] == model]
        assert len(compared) >= 8
        # Rounding to bfloat16 leaves little of a thin ResNet's gradients, in one process too.
        is_telling = lambda each: (model, each["precision"]) != ("resnet50", "bfloat16")  # noqa: E731
        assert [each for each in compared if each["verdict"] == "differs"] == []
        assert all(each["verdict"] == "same" for each in compared if is_telling(each))


def test_nothing_in_them_runs_whole_unless_the_batch_is_one_row(ranks):
    assert ("runs whole" in ranks[0]["said"]) == (len(ranks) == 2)


def test_a_device_is_sent_only_its_part_of_a_batch_that_the_script_moves_as_it_is(ranks):
    part = round(1 / len(ranks), 2)
    for rank in ranks:
        assert rank["sent"]["moved"] == [1, part, part, part]
        assert rank["sent"]["edited"] == [1, part, 1 + part, 1, 1]
        assert rank["sent"]["by one"] == [1, 1, 1, 1]


def test_no_operation_that_cuda_would_dispatch_for_them_joins_the_batch():
    found = json.loads(launch.run(sys.executable, HERE / "census.py").stdout)
    assert found.pop("control")["joining"] == ["cumsum"]
    assert len(found) == 2 * len(MODELS)
    for model, census in found.items():
        assert census["joining"] == [], model
        assert any(name.startswith("nll_loss") for name in census["split"]), "the batch was lost"
    assert "cudnn_batch_norm" in found["resnet50, CUDNN_ATTENTION"]["split"]
    assert "_scaled_dot_product_cudnn_attention" in found["bert, CUDNN_ATTENTION"]["split"]


@pytest.mark.parametrize("workers", [pytest.param(8, marks=pytest.mark.slow), 64])
def test_a_steady_step_on_many_workers_costs_what_ddps_does(workers):
    found = json.loads(launch.run(sys.executable, HERE / "many_workers.py", workers).stdout)
    for model in ("gpt2", "resnet50"):
        ours, ddp = found[model]["abreast"], found[model]["DDP"]
        assert ours.get("waits", 0) == ddp["waits"]
        assert ours["device collectives"] <= ddp["device collectives"] + 3
        # A broadcast sends half of what a sum does.
        assert ours["gradient bytes"] + ours.get("broadcast bytes", 0) / 2 <= ddp["gradient bytes"]
    # So does a sum to one owner.
    ours, ddp = found["gpt2"]["divided"], found["gpt2"]["DDP"]
    assert ours.get("waits", 0) == ddp["waits"]
    halves = ours["owned gradient bytes"] + ours["broadcast bytes"]
    assert ours.get("gradient bytes", 0) + halves / 2 <= ddp["gradient bytes"]
    assert found["resnet50"]["DDP"]["waits"] == 0 < found["control"]
