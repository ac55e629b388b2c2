"""A user's own factors, and acceptance by context length and by version, on simulated and released runs."""

import shutil
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

import jspec
from jspec.evaluation.metrics import acceptance_by_version
from jspec.report.charts import charts
from jspec.report.contents import by_context
from jspec.report.study import Study
from tests.support.paths import ROOT, read_rows
from tests.support.runs import simulated

STEPS = range(100, 1100, 100)


def training_run(own_prompts=False):
    """The target drifts from a frozen head, and another head is trained along with it."""
    rng, runs = np.random.default_rng(0), {}
    for step in STEPS:
        for head, chance in (("frozen", 0.7 - step / 3000), ("online", 0.7)):
            prompts = f"set{step * own_prompts}"
            run = replace(simulated({"drafter": "eagle"}, [chance] * 12, rng, prompts=prompts), cell={})
            run.manifest["target"] = {"name": f"runs/step-{step}", "weights": str(step)}
            run.manifest["drafter"]["options"] = {"draft": f"heads/{step * (head == 'online')}"}
            runs[f"{head} {step}"] = run.with_factors(step=np.int64(step), head=head)
    return runs


@pytest.mark.parametrize("own_prompts", [False, True])
def test_acceptance_is_one_curve_against_the_step_though_the_target_changes_with_it(own_prompts):
    runs = training_run(own_prompts)
    study = Study(runs, named=False)
    chart = charts(study)["against_step"]()
    assert chart.panels() == [{}] and not chart.doubling
    assert {curve.method: [(x, y.value) for x, y in curve.points] for curve in chart.curves} == {
        f"eagle, head {head}": [(step, runs[f"{head} {step}"].acceptance_length) for step in STEPS]
        for head in ("frozen", "online")
    }
    assert [(ours.factors["step"], base.factors["step"]) for ours, base in study.pairs()] == [(n, n) for n in STEPS]
    if own_prompts:
        with pytest.raises(jspec.JspecError, match="different prompts"):
            study.pairs({"step": 100})
    else:
        assert len(study.pairs({"step": 100})) == 18


def test_factors_are_saved_and_never_hide_one_of_jspecs(tmp_path):
    run = simulated({"drafter": "ngram"}, [0.5] * 3).with_factors(step=1, rounds="mine", temperature=2)
    run.save(tmp_path)
    loaded = jspec.Results.load(tmp_path)
    assert loaded.factors == {"step": 1, "rounds": "mine", "temperature": 2}
    assert loaded.rows()[0].items() >= {"step": 1, "own_rounds": "mine", "rounds": 12}.items()
    assert loaded.summary_row().items() >= {"step": 1, "own_rounds": "mine", "rounds": 36}.items()
    assert Study({"": loaded}).entries[0].factors["own_temperature"] == 2
    assert loaded.with_factors(step=2, rounds=None).factors == {"step": 2, "temperature": 2}
    for bad in ({"step": float("nan")}, {"step": [1]}, {"a b": 1}):
        with pytest.raises(jspec.JspecError, match="factor"):
            run.with_factors(**bad)


@pytest.mark.parametrize("release", ["6d2745a", "99d429a"])
def test_released_results_have_acceptance_by_context_and_take_factors(release, tmp_path):
    folder = shutil.copytree(ROOT / "tests/release" / release / "results", tmp_path / "run")
    emitted = defaultdict(list)
    for row in read_rows(folder / "samples.jsonl"):
        context = len(row["prompt_ids"]) + 1
        for count in row["rounds"]:
            emitted[1 << context.bit_length() - 1].append(count)
            context += count
    run = jspec.Results.load(folder)
    assert emitted and [row[1:4] for row in by_context({"old": run}).rows] == [
        [f"{start} to {2 * start - 1}", len(own), pytest.approx(np.mean(own))] for start, own in sorted(emitted.items())
    ]
    run.with_factors(step=3).save(folder)
    again = jspec.Results.load(folder)
    assert (again.factors, again.samples, again.traces) == ({"step": 3}, run.samples, run.traces)


def test_a_round_counts_under_the_version_that_it_ran_with(tmp_path):
    def sample(prompt, rounds, versions):
        return jspec.Sample(0, 0, None, [prompt], [0] * len(versions), None, "length", rounds, versions=versions)

    samples = [sample(1, [2, 3], [0, 0, 0, 5, 5, 5]), sample(2, [1, 1], [5, 5, 5]), sample(3, [4], [0] * 5)]
    found = acceptance_by_version(samples)
    assert {version: one.value for version, one in found.items()} == {0: 3, 5: 5 / 3}
    assert all(one.interval for one in found.values())  # Though each call gave its prompt the id 0.
    assert [jspec.Sample.from_json(one.to_json()).versions for one in samples] == [one.versions for one in samples]
    assert acceptance_by_version([]) == {}
