import pytest

import jspec
from jspec.evaluation.metrics import summarise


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
