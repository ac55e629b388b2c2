import numpy as np
import pytest

import jspec
from jspec.evaluation.metrics import acceptance_interval, paired_difference, summarise


def sample(id, rounds, category=None, turn=0, reason="length", tokens=None):
    return jspec.Sample(id, turn, category, [id], tokens or list(range(1 + sum(rounds))), None, reason, rounds)


def test_a_summary_worked_out_by_hand():
    summary = summarise([
        sample(0, [1, 3], "writing"),
        sample(0, [2], "writing", turn=1),
        sample(1, [16, 16, 16], "coding", tokens=[7] * 49),
        sample(2, [1], "qa"),
        sample(3, [], "qa"),
        sample(4, [9], "qa", reason="error"),
        sample(5, [9], "qa", reason="cancelled"),
    ])  # fmt: skip
    assert summary["acceptance_length"] == 55 / 7
    assert summary["acceptance_per_prompt"] == (2 + 16 + 1) / 3
    assert summary["by_category"] == {"writing": 2, "coding": 16, "qa": 1}
    assert summary["by_group"] == {"mt_bench": 9, "qa": 1}
    assert summary["by_depth"][:3] == [5 / 7, 4 / 7, 3 / 7]
    assert summary["by_position"] == {"0": 23 / 5, "16": 16, "32": 16}
    assert (summary["looping_share"], summary["acceptance_without_loops"]) == (pytest.approx(1 / 5), 7 / 4)
    assert (summary["samples"], summary["errors"], summary["cancelled"]) == (5, 1, 1)


def test_no_rounds_give_null():
    summary = summarise([sample(0, []), sample(1, [])])
    assert summary["acceptance_length"] is summary["acceptance_interval"] is None


def test_intervals_cover_the_truth_about_95_times_in_100():
    rng = np.random.default_rng(0)
    draws = ([sample(id, [int(rng.integers(1, 6))] * 4) for id in range(40)] for _ in range(100))
    assert 87 <= sum(low <= 3 <= high for low, high in map(acceptance_interval, draws)) <= 99


def test_pairing_cancels_what_two_methods_share():
    first, second = ([sample(id, [id + gain] * 3) for id in range(1, 20)] for gain in (1, 0))
    difference = paired_difference(first, second[::-1])
    assert (difference.value, *difference.interval) == pytest.approx((1, 1, 1))
    with pytest.raises(jspec.JspecError, match="same prompts"):
        paired_difference(first, second[1:])
