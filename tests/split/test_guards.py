"""What would silently give another result stops the run, with a message that says what to do."""

import json
import re
from pathlib import Path

import launch
import pytest


@pytest.fixture(scope="module", params=[2, 3])
def errors(request):
    script = Path(__file__).with_name("guards.py")
    return json.loads(launch.on_workers(request.param, script).stdout)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("unseeded_data", "they differ in `x`"),
        ("batches_of_other_sizes", "worker 1: x is [7, 4]"),
        ("seed_by_rank", "they differ in torch's random generator"),
        ("weights_by_rank", "they differ in `layer.bias`"),
        ("branch_by_rank_inside", "differ in the operations that they ran"),
        ("targets_by_rank", "differ in the loss"),
        ("targets_of_a_large_result_by_rank", "differ in the loss"),
        ("one_wrong_label_of_many", "differ in the loss"),
        ("loss_scaled_by_rank", "differ in the loss"),
        ("evaluation_on_the_lead", "worker 0: calling Net (evaluating)"),
    ],
)
def test_workers_out_of_step_stop_and_name_their_lines(errors, case, words):
    assert errors[case].startswith("OutOfStep") and words in errors[case]
    assert re.search(r"worker 0.*guards\.py:\d+", errors[case])
    assert re.search(r"worker 1.*guards\.py:\d+", errors[case])
    assert "hint:" in errors[case]


def test_rounding_drift_is_healed_from_the_lead(errors):
    assert errors["rounding_drift"] == "no error"


def test_lack_of_memory_on_one_worker_is_raised_on_all_and_names_the_remedy(errors):
    error = errors["out_of_memory_on_one_worker"]
    assert error.startswith("OutOfMemoryError: no room for tanh")
    assert "worker 1" in error and "max_rows=k" in error


def test_native_code_that_reads_a_share_gets_an_error_whose_remedy_works(errors):
    assert "whole=['other']" in errors["native_code"]
    assert errors["native_code_run_whole"] == "no error"


def test_no_gradient_is_dropped_without_a_word(errors):
    assert "would lose its gradient" in errors["native_code_that_hides_its_operations"]


def test_a_thread_that_finds_a_share_gets_an_error_and_no_hang(errors):
    assert "another thread reads a result" in errors["read_by_a_thread_that_was_not_handed_it"]


def test_a_dimension_that_an_argument_lacks_is_named(errors):
    assert (
        "cannot split `x` along dimension 2: it has shape [6, 4]"
        in errors["split_along_no_dimension"]
    )


def test_max_rows_refuses_to_recompute_from_a_changed_tensor(errors):
    assert "has been changed in place" in errors["changed_under_max_rows"]


class TestArguments:
    @pytest.fixture
    def parallel(self):
        import abreast
        from torch import nn

        return lambda **options: abreast.parallel(nn.Linear(2, 2), **options)

    @pytest.mark.parametrize(
        ("options", "words"),
        [
            ({"split": {"inptu": 0}}, "did you mean `input`"),
            ({"whole": ["support"]}, "its forward takes input"),
            ({"split": {"input": "0"}}, "not a dimension's number"),
            ({"split": {"input": 0}, "whole": "input"}, "both"),
            ({"max_rows": 0}, "`max_rows` must be a whole number from 1"),
            ({"accumulate": 1.5}, "`accumulate` must be a whole number from 1"),
        ],
    )
    def test_bad_options_are_refused_even_under_plain_python(self, parallel, options, words):
        with pytest.raises(ValueError, match=words):
            parallel(**options)

    def test_under_plain_python_the_model_is_untouched(self, parallel):
        model = parallel(split={"input": 0})
        assert model._compiled_call_impl is None and not model._forward_pre_hooks
