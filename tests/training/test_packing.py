import numpy as np
import pytest

from jspec.data.sample_table import SampleTable
from jspec.training import packing
from tests.support.training import random_samples


def one_at_a_time(samples, length, unroll, group):
    """The first release's rows, found sample by sample from masks."""
    sizes = [min(len(one.token_ids), length) for one in samples]
    costs = [packing.anchor_mask(one.supervised[:length], unroll).sum() for one in samples]

    def bins(members, budget):
        rows = []
        for index in sorted(members, key=lambda index: -sizes[index]):
            fit = [
                row
                for row in rows
                if sum(sizes[i] for i in [*row, index]) <= length and sum(costs[i] for i in [*row, index]) <= budget
            ]
            max(fit, key=lambda row: sum(costs[i] for i in row)).append(index) if fit else rows.append([index])
        return rows

    groups = [range(start, min(start + group, len(samples))) for start in range(0, len(samples), group)]
    budgets = np.clip(length * sum(costs) / sum(sizes) * np.linspace(0.7, 1.2, 11), max(costs), length).astype(int)
    budget = min(budgets, key=lambda budget: len(bins(groups[0], budget)) * (budget + 0.1 * length))
    return [row for members in groups for row in bins(members, budget)]


@pytest.mark.parametrize(("length", "unroll", "count"), [(128, 3, 170), (40, 7, 96), (40_000, 1, 20)])
def test_rows_are_the_first_releases(length, unroll, count, monkeypatch):
    monkeypatch.setattr(packing, "_GROUP", 32)
    monkeypatch.setattr(packing, "_GROUPS_AT_ONCE", 2)
    samples = random_samples(count)
    plan = packing.Packing(SampleTable.of(samples), length, unroll)
    rows = plan.rows(range(len(plan)))
    expected = [
        np.concatenate([samples[i].token_ids[:length] for i in row]).tolist()
        for row in one_at_a_time(samples, length, unroll, 32)
    ]
    assert [tokens[owners >= 0].tolist() for tokens, owners in zip(rows.tokens, rows.samples, strict=True)] == expected
    assert plan.supervised.tolist() == rows.supervised.sum(axis=1).tolist()
    assert plan.token_counts(24).tolist() == np.bincount(rows.tokens[rows.supervised], minlength=24).tolist()
    assert plan.most_anchors >= packing.anchor_mask(rows.supervised, unroll).sum(axis=1).max()
