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


def test_a_tree_that_loses_rules_out_the_larger_ones():
    bandit, chosen = jspec.Bandit.below(jspec.TreeShape(4, 4, 16)), set()
    for _ in range(500):
        shape = bandit.choose(32)
        tokens = round(32 * ACCEPTANCE[shape.nodes])
        bandit.record(jspec.Call(0, 32, shape, 1, 32, tokens, seconds(32, shape.nodes)))
        chosen.add(shape.nodes)
    assert chosen == {1, 4}


def test_a_new_tree_starts_with_single_rounds():
    engine = engine_for(decoder_for("ngram"), batch_size=2, speculate_up_to=1, rounds_per_call=2, overlap=False)
    engine.generate([[5, 6], [7, 8]], [jspec.Settings(max_new_tokens=count, end_tokens=()) for count in (3, 40)])
    assert [call.rounds for call in engine.stats.calls][:4] == [2, 1, 1, 2]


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
