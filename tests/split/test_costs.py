"""What a step costs in collectives, bytes and memory."""

import json
from pathlib import Path

import launch
import pytest


@pytest.fixture(scope="module")
def costs():
    return json.loads(launch.on_workers(2, Path(__file__).with_name("costs.py")).stdout)


def test_logits_are_never_joined_and_each_gradient_is_summed_once(costs):
    for step in (costs["language model"], costs["adding to gradients"]):
        assert "gather" not in step
        assert step["sum bytes"] == costs["weights"] + 8  # And the loss with its weight.
        assert step["sum"] == 2


def test_accumulate_sums_once_for_a_group_of_backwards(costs):
    assert costs["three backwards"]["sum bytes"] == costs["weights"] + 3 * 8


def test_a_weight_used_ten_times_is_summed_once(costs):
    assert costs["unrolled"]["sum bytes"] == 4 * (8 * 8 + 8 + 1)


def test_and_autocast_converts_it_once(costs):
    assert costs["copies of a weight"] == 1


def test_batch_norm_costs_one_exchange_each_way(costs):
    # Besides those, the output is joined and the linear layer's gradients are summed.
    assert (costs["batch norm"]["gather"], costs["batch norm"]["sum"]) == (2, 2)


def test_a_worker_holds_about_half_the_activations(costs):
    assert costs["peak"]["split"] <= 0.6 * costs["peak"]["alone"]


def test_with_max_rows_memory_does_not_grow_with_the_batch(costs):
    assert costs["peak"]["96"] <= 1.05 * costs["peak"]["24"] < costs["peak"]["split"] / 2


def test_steps_leave_nothing_behind_even_without_the_garbage_collector(costs):
    assert costs["objects left"] < 50


def test_a_large_join_is_reported_with_its_line_and_size(costs):
    assert "`median` runs whole at costs.py:" in costs["large join"]
    assert "4.39 MiB" in costs["large join"]


def test_new_shapes_are_not_judged_again_and_fill_no_memory(costs):
    (early, late), objects = costs["new lengths"]["judgements"], costs["new lengths"]["objects"]
    assert late - early < 5
    assert objects[-1] - objects[0] < 4000
