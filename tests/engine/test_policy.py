import numpy as np
import pytest

import jspec
from tests.support.decoding import ENDLESS, decoder_for, engine_for, greedy
from tests.support.models import random_prompts

ACCEPTANCE = {1: 1.0, 4: 1.7, 8: 2.1, 16: 2.4}


def seconds(running, nodes):
    """A machine on which the first 16 tokens of a pass are free."""
    return max(16, running * nodes) / 1000


@pytest.mark.parametrize("set_up", [0, 10])  # Seconds that the first call at a load spends on other work.
@pytest.mark.parametrize("loads", [[1], [4], [32], [32, 1, 4]])
def test_the_bandit_comes_close_to_the_best_tree_at_each_load(loads, set_up):
    bandit, rng = jspec.Bandit.below(jspec.TreeShape(4, 4, 16)), np.random.default_rng(0)
    for running in loads:
        tokens = spent = 0
        for call in range(500):
            shape = bandit.choose(running)
            gained = 4 * running + rng.poisson(4 * running * (ACCEPTANCE[shape.nodes] - 1))
            took = 4 * seconds(running, shape.nodes) * rng.uniform(0.9, 1.1)
            bandit.record(jspec.Call(0, running, shape, 4, 4 * running, gained, took + set_up * (call == 0)))
            tokens, spent = tokens + gained, spent + took
        assert tokens / spent > 0.93 * max(running * mean / seconds(running, n) for n, mean in ACCEPTANCE.items())


def choices(cost, calls, running=1, acceptance=lambda call, nodes: ACCEPTANCE[nodes]):
    """The nodes that a bandit chooses, call by call, when a round takes `cost(call, nodes)` seconds."""
    bandit, chosen = jspec.Bandit.below(jspec.TreeShape(4, 4, 16)), []
    for call in range(calls):
        shape = bandit.choose(running)
        tokens = round(4 * running * acceptance(call, shape.nodes))
        bandit.record(jspec.Call(0, running, shape, 4, 4 * running, tokens, 4 * cost(call, shape.nodes)))
        chosen.append(shape.nodes)
    return chosen


def test_a_tree_that_loses_by_far_rules_out_the_larger_ones():
    assert set(choices(lambda call, nodes: seconds(32, nodes), 500, running=32)) == {1, 4}


def test_a_tree_that_loses_by_little_does_not():
    cost = {1: 1.0, 4: 2.0, 8: 2.0, 16: 2.0}
    assert choices(lambda call, nodes: cost[nodes], 300, running=4)[200:].count(16) > 80


@pytest.mark.parametrize("pace", [0.3, 3])
def test_a_machine_that_changes_pace_does_not_change_the_choice(pace):
    cost = {1: 1.0, 4: 1.2, 8: 2.0, 16: 4.0}
    chosen = choices(lambda call, nodes: cost[nodes] * pace ** min(call / 100, 1), 200, running=4)
    assert chosen[20:].count(4) > 0.85 * 180


def test_speculation_resumes_when_the_drafter_gets_better():
    cost = {1: 1.0, 4: 1.3, 8: 1.9, 16: 3.0}
    chosen = choices(lambda call, nodes: cost[nodes], 1000, 4, lambda call, n: ACCEPTANCE[n] if call >= 300 else 1)
    assert chosen[200:300].count(1) > 90 and chosen[900:].count(4) > 80


def test_the_bandit_takes_any_trees_and_any_load():
    deep, wide = jspec.TreeShape(7, 1, 8), jspec.TreeShape(1, 7, 8)
    bandit, chosen = jspec.Bandit((deep, wide)), []
    for _ in range(200):
        chosen.append(shape := bandit.choose(5000))
        bandit.record(jspec.Call(0, 5000, shape, 1, 5000, 10_000, 1.5 if shape == deep else 1.0))
    assert chosen[100:].count(wide) > 90
    assert jspec.Bandit((deep,)).choose(1) == deep


def test_a_new_tree_starts_with_single_rounds():
    engine = engine_for("ngram", speculate_up_to=1, overlap=False)
    engine.generate([[5, 6], [7, 8]], [jspec.Settings(max_new_tokens=count, end_tokens=()) for count in (5, 40)])
    assert [call.rounds for call in engine.stats.calls][:4] == [4, 1, 1, 4]


def test_adaptive_decoding_changes_no_text_and_logs_its_choices():
    prompts, config = random_prompts(4), jspec.EngineConfig(adaptive=True, prefill_chunk=8, rounds_per_call=1)
    results = jspec.evaluate(decoder_for("ngram").replace(shape=jspec.TreeShape(3, 2, 6)), prompts, ENDLESS, config)
    assert [sample.token_ids for sample in results.samples] == [greedy(prompt) for prompt in prompts]
    assert {choice["shape"]["nodes"] for choice in results.choices} >= {1, 4}


@pytest.mark.parametrize("verifier", ["rejection", "typical"])
@pytest.mark.parametrize("option", [{"adaptive": True}, {"speculate_up_to": 2}])
def test_timing_may_not_choose_the_text(verifier, option):
    with pytest.raises(jspec.JspecError, match=f"{next(iter(option))}.*'match'"):
        engine_for(decoder_for("ngram", verifier), **option)
