"""How often intervals cover a known truth, by simulation, and what counts as one unit."""

import functools
import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

import jspec
from jspec.evaluation.estimates import LENGTH, SHARE, Units, geometric_mean, mean
from jspec.evaluation.metrics import summarise
from jspec.evaluation.speed import summarise_timings
from jspec.report.charts import charts
from jspec.report.study import Study
from tests.support.runs import simulated

TRIALS = 2000  # A coverage of 95% is then known to within one point.


def sample(id, rounds, prompt=None, turn=0):
    return jspec.Sample(id, turn, None, [id if prompt is None else prompt], [0] * sum(rounds), None, "length", rounds)


def acceptance_interval(samples):
    return summarise(samples)["acceptance_interval"]


def paired_difference(first, second):
    return jspec.Results(first, {}).minus(jspec.Results(second, {}))


def ratio_over(count):
    samples = [sample(id, []) for id in range(count)]
    return functools.partial(Units(samples).ratio, samples)


def coverage(estimates, truth):
    """Of the intervals that are given."""
    share = np.mean([one.interval[0] <= truth <= one.interval[1] for one in estimates if one.interval])
    print(f"covers {share:.1%}")
    return share


def draw_outputs(rng, ease):
    """Tokens and rounds of outputs of 8 to 256 tokens. The easier prompts are a long tail."""
    tokens, chance = rng.integers(8, 257, ease.shape), special.expit(ease)
    return tokens, 1 + rng.binomial(tokens - 1, 1 / sum(chance**depth for depth in range(7)))


@pytest.mark.parametrize("prompts", [4, 8, 40])
def test_acceptance_and_paired_differences_cover_the_truth_95_times_in_100(prompts):
    rng, ratio = np.random.default_rng(0), ratio_over(prompts)
    ease = rng.normal(0, 0.6, (TRIALS, prompts))
    sides = draw_outputs(rng, ease + rng.normal(0.4, 0.2, ease.shape)), draw_outputs(rng, ease)
    truths = [tokens.sum() / rounds.sum() for tokens, rounds in sides]
    ours, theirs = ([ratio(*trial, LENGTH) for trial in zip(*side, strict=True)] for side in sides)
    assert 0.93 <= coverage(ours, truths[0]) <= 0.975
    assert 0.93 <= coverage([a - b for a, b in zip(ours, theirs, strict=True)], truths[0] - truths[1]) <= 0.99


def test_the_mean_of_six_groups_of_four_prompts_covers_as_often():
    rng, ratio = np.random.default_rng(0), ratio_over(24)
    groups = [np.arange(24) // 4 == group for group in range(6)]
    tokens, rounds = draw_outputs(rng, rng.normal(np.arange(24) // 4 / 5 - 0.5, 0.6, (TRIALS // 2, 24)))
    truth = np.mean([tokens[:, own].sum() / rounds[:, own].sum() for own in groups])
    found = (
        mean([ratio(above * own, below * own, LENGTH) for own in groups])
        for above, below in zip(tokens, rounds, strict=True)
    )
    assert 0.93 <= coverage(found, truth) <= 0.975


@pytest.mark.parametrize(("prompts", "rate"), list(itertools.product((4, 8, 40), (0.1, 0.5))))
def test_scores_that_pass_or_fail_and_their_differences_cover_at_least_as_often(prompts, rate):
    """By enumeration. The other method fails on every prompt."""
    ratio, ones = ratio_over(prompts), np.ones(prompts)
    scores = [ratio(np.arange(prompts) < passed, ones, SHARE) for passed in range(prompts + 1)]
    for estimates in (scores, [one - scores[0] for one in scores]):
        misses = [bool(one.interval) and not one.interval[0] <= rate <= one.interval[1] for one in estimates]
        assert stats.binom.pmf(range(prompts + 1), prompts, rate) @ misses <= 0.05
        assert estimates[0].interval is None


def test_a_pass_rate_has_wilsons_interval_with_students_quantile():
    run = simulated({"drafter": "e"}, [0.5] * 40)
    run = replace(run, samples=[replace(one, score=float(one.id < 3)) for one in run.samples])
    level = 2 * stats.norm.cdf(stats.t.ppf(0.975, 39) * np.sqrt(40 / 39)) - 1
    expected = stats.binomtest(3, 40).proportion_ci(level, "wilson")
    assert Study({"": run}).entries[0].measure("score").interval == pytest.approx(expected)


@pytest.mark.parametrize("repeats", [2, 4, 8, 40])
def test_speeds_cover_the_truth_95_times_in_100(repeats):
    timings = 1.5 * np.random.default_rng(0).lognormal(0, 0.2, (TRIALS, repeats))
    assert 0.93 <= coverage(map(geometric_mean, timings), 1.5) <= 0.97


@pytest.mark.parametrize(("key", "spread"), [("seed", 0.0), ("head_seed", 0.3), ("head_seed", 0.05)])
def test_intervals_over_three_seeds_cover_the_truth_about_95_times_in_100(key, spread):
    rng, found = np.random.default_rng(0), []
    chances = special.expit(rng.normal(0, np.hypot(0.5, spread), 10**6))
    truth = np.mean(sum(chances**depth for depth in range(5)))
    for _ in range(200):
        of_prompts, runs = rng.normal(0, 0.5, 45), {}
        for seed in range(3):
            own = special.expit(of_prompts + rng.normal(0, spread))
            runs[seed] = simulated({"drafter": "eagle", key: seed}, own, rng, weights=seed * bool(spread))
        (entry,) = Study(runs).entries
        found.append(entry.measure("acceptance"))
    assert 0.9 <= coverage(found, truth) <= 0.99


def test_with_equal_rounds_the_intervals_are_students():
    first, second = (simulated({"drafter": "e"}, np.linspace(0.3, top, 8)) for top in (0.9, 0.6))
    ours, theirs = ([np.mean(one.rounds) for one in run.samples] for run in (first, second))
    assert first.summary["acceptance_interval"] == pytest.approx(stats.ttest_1samp(ours, 0).confidence_interval())
    paired = paired_difference(first.samples, second.samples[::-1])
    assert paired.interval == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval())
    with pytest.raises(jspec.JspecError, match="same prompts"):
        paired_difference(first.samples, second.samples[1:])


def test_eight_copies_of_each_prompt_change_no_interval():
    def scored(run):
        own = [replace(one, score=float(one.rounds[0] > 1), logprobs=[-one.rounds[1]]) for one in run.samples]
        return replace(run, samples=own)

    def copied(run):
        return replace(run, samples=[replace(one, id=f"{copy}-{one.id}") for one in run.samples for copy in range(8)])

    def intervals(first, second):
        tables = (jspec.paper_table({"": first}, measure=one) for one in ("acceptance", "likelihood", "score"))
        ends = [(row["low"], row["high"]) for table in tables for row in table.rows]
        return np.array([first.summary["acceptance_interval"], first.minus(second).interval, *ends], float)

    runs = [scored(simulated({"drafter": "e"}, np.linspace(0.2, top, 12))) for top in (0.8, 0.5)]
    assert np.isfinite(intervals(*runs)).sum() > 20
    np.testing.assert_allclose(intervals(*map(copied, runs)), intervals(*runs))


def test_copies_under_other_categories_do_not_narrow_the_mean_of_the_categories():
    run = simulated({"drafter": "e"}, np.linspace(0.2, 0.8, 6))
    copies = [replace(one, id=f"{name}{one.id}", category=name) for one in run.samples for name in "abcd"]
    *_, last = jspec.paper_table({"": replace(run, samples=copies)}).rows
    assert (last["low"], last["high"]) == pytest.approx(run.summary["acceptance_interval"])


def test_ties_and_a_single_prompt_give_no_interval():
    first, second = ([sample(id, [id + gain] * 3) for id in range(1, 20)] for gain in (1, 0))
    difference = paired_difference(first, second)
    assert (difference.value, difference.interval) == (pytest.approx(1), None)
    assert acceptance_interval([sample(0, [1, 2, 4]), sample(1, [4, 2, 1] * 5)]) is None
    assert acceptance_interval([sample(0, [1], prompt=7), sample(1, [4], prompt=7), sample(1, [2], turn=1)]) is None
    tied = summarise_timings([{"speedup": 1.1}] * 3)
    assert (tied["speed_intervals"], tied["noisy"]) == ({}, True)


def test_an_interval_on_two_prompts_stops_where_the_measure_does():
    study = Study({"": simulated({"drafter": "e"}, [0.1, 0.9])})
    assert study.entries[0].measure("acceptance").interval[0] == 1
    low, high = charts(study)["by_depth"]().curves[0].points[0][1].interval
    assert 0 <= low < 0.05 and 0.95 < high <= 1


def test_the_variance_of_training_cancels_between_trees_of_the_same_heads():
    runs = {
        (seed, nodes): simulated({"drafter": "e", "head_seed": seed, "nodes": nodes}, chances, weights=seed)
        for seed, nodes in itertools.product((1, 2, 3), (4, 8))
        for chances in [[seed / 4] * 8 + [nodes / 16]]
    }
    small, large = (entry.measure("acceptance") for entry in Study(runs).entries)
    assert np.ptp(small.interval) > 2 and np.ptp((large - small).interval) < 0.5
