"""Lossy rules, what they cost, and repeated timings."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from scipy import stats

import jspec
from jspec.evaluation import speed, timing
from jspec.evaluation.scorers import exact, number
from jspec.verifiers import Match
from jspec.verifiers.relaxed import Relaxed, RelaxedConfig
from tests.support.decoding import ENDLESS, decoder_for, engine_for
from tests.support.models import checkpoint, tiny_target

pytestmark = pytest.mark.usefixtures("one_batch_size")
CONFIG = jspec.EngineConfig(4, prefill_chunk=8)
ROWS = [{"prompt": text, "answer": answer} for text, answer in [("ab ab", "a"), ("a cab", "b"), ("dd", 7), ("p", None)]]


@pytest.fixture(autouse=True)
def no_stage_times(monkeypatch):
    """A baseline would compile each stage of each decoder apart, to time it. test_evaluate.py checks that."""
    monkeypatch.setattr(timing, "stage_seconds", lambda decoder, results: None)


def raw_logprobs(sample):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint())
    logits = model(torch.tensor([sample.prompt_ids + sample.token_ids])).logits[0, len(sample.prompt_ids) - 1 : -1]
    return logits.log_softmax(-1).detach().numpy()


def test_a_relaxed_rule_accepts_more_at_temperature_0_and_its_cost_stands_beside_plain_decodings():
    def scorer(text, answer):
        return text.count(answer)

    found = jspec.evaluate(decoder_for("ngram", "relaxed"), ROWS, ENDLESS, CONFIG, baseline=True, scorer=scorer)
    strict = jspec.evaluate(decoder_for("ngram"), ROWS, ENDLESS, CONFIG)
    assert found.acceptance_length > strict.acceptance_length and not found.lossless
    for sample, plain in zip(found.samples, strict.samples, strict=True):
        logprobs = raw_logprobs(sample)
        chosen = logprobs[np.arange(24), sample.token_ids]
        np.testing.assert_allclose(sample.logprobs, chosen, atol=1e-4)
        assert (chosen >= logprobs.max(axis=1) + np.log(0.3) - 1e-4).all()
        assert sample.plain_log_likelihood == pytest.approx(raw_logprobs(plain).max(axis=1).mean(), abs=1e-4)
    assert [one.score for one in found.samples] == [*map(scorer, [one.text for one in found.samples], "ab7"), None]
    assert found.summary["plain_score"] == sum(map(scorer, [one.text for one in strict.samples], "ab7")) / 3


@pytest.mark.parametrize(("config", "node"), [({"ratio": 1}, 1), ({"ratio": 0.3}, 4), ({"ratio": 0.01, "rank": 2}, 4)])
def test_relaxed_keeps_the_longest_path_of_close_tokens(config, node):
    tree = jspec.Tree(jnp.array([0, 0, 1, 2, 1, 2]), jnp.array([-1, 0, 0, 1, 2, 4]), jnp.ones(6, bool), jnp.zeros(6))
    row = jax.tree.map(lambda array: array[0], jspec.start(decoder_for("none"), [[1]], ENDLESS).sequences)
    probs = jspec.NodeProbs(row, tree, jnp.tile(jnp.log(jnp.array([0.7, 0.27, 0.03])), (6, 1)))
    assert Relaxed(RelaxedConfig(**config)).verify(row.key, jnp.int32(0), tree, probs) == (node, 0)


class EveryOtherRound(Match):
    """Carries a count of its rounds. In odd ones it accepts nothing, and reads its token off the hidden state."""

    same_text = False

    def __init__(self, target):
        self.target = target

    def initial_state(self):
        return {"rounds": 0}

    def verify(self, key, position, tree, target_probs, state):
        node, token = super().verify(key, position, tree, target_probs)
        odd, first = state["rounds"] % 2 == 1, self.target.logits(target_probs.hidden[None])[0, 0].argmax()
        return jnp.where(odd, 0, node), jnp.where(odd, first, token), {"rounds": state["rounds"] + 1}


def test_a_verifier_reads_hidden_states_and_carries_state_that_starts_anew_for_each_request():
    decoder = jspec.build_decoder(tiny_target(), "ngram", EveryOtherRound(tiny_target()), depth=3, width=4, nodes=12)
    prompts = ["ab ab ab", "a big cab", "dd"]
    samples, plain = (engine_for(one, batch_size=1).generate(prompts, ENDLESS) for one in (decoder, "none"))
    assert [one.token_ids for one in samples] == [one.token_ids for one in plain]
    assert {count for one in samples for count in one.rounds[1::2]} == {1} < {n for one in samples for n in one.rounds}


@pytest.mark.parametrize(
    ("text", "answer", "score"),
    [
        ("2 + 3 = 5, so she has $1,000.", "400+600=<<400+600=1000>>1000\n#### 1000", 1),
        ("The answer is 18. That took 3 steps.", "18", 1),
        (r"So \boxed{\frac{1}{2}}", "0.5", 1),
        ("It falls to -3", "3", 0),
        ("0.00001", "1e-05", 1),
        (r"\boxed{\frac{-1}{2}}", "-0.5", 1),
        ("#### 1. Add them\nThat makes 42.", "42", 1),
        ("10-3", "3", 1),
        ("about .5", "1/2", 1),
        ("1,2,3", "123", 0),
        ("__import__('os')", "1", 0),
        ("9" * 5000, "1", 0),
    ],
)
def test_numeric_answers(text, answer, score):
    assert number(text, answer) == score


def test_exact_answers_and_bad_input():
    assert (exact(' "New  york".\n', "New York"), exact("New York City", "New York")) == (1, 0)
    for prompts, options, message in (
        (["hi"], {"scorer": "exact"}, "none of these has one"),
        (ROWS, {"scorer": "number"}, "prompt 0 has no number"),
        *(([{"prompt": "a", "answer": odd}], {"scorer": "number"}, "not one number") for odd in ("9,5", "1 001")),
        (ROWS, {"scorer": "exakt"}, "Did you mean 'exact'"),
        (ROWS, {"repeats": 2, "replay": True}, "no repeats"),
    ):
        with pytest.raises(jspec.JspecError, match=message):
            jspec.evaluate(decoder_for("ngram"), prompts, **options)


def test_other_answers_are_another_run_only_if_they_are_scored(tmp_path):
    def run(rows, **options):
        return jspec.evaluate(decoder_for("ngram"), rows, ENDLESS, CONFIG, out=tmp_path / str(len(options)), **options)

    other = [row | {"answer": "z"} for row in ROWS]
    assert run(ROWS).samples == run(other).samples and run(ROWS, scorer="exact").summary["score"] == 0
    with pytest.raises(jspec.JspecError, match=r"scorer\.answers"):
        run(other, scorer="exact")


def test_repeated_timings_take_turns_with_their_baseline(monkeypatch):
    order, timed = [], speed._timed
    monkeypatch.setattr(speed, "_timed", lambda one, *rest: order.append(one.decoder.shape.nodes) or timed(one, *rest))
    config = replace(CONFIG, batch_size=1)
    summary = jspec.evaluate(decoder_for("ngram"), ROWS[:2], ENDLESS, config, baseline=True, repeats=3).summary
    assert order == [12, 1, 1, 12, 1, 12, 12, 1, 12, 1, 1, 12]
    logs = np.log([one["speedup"] for one in summary["timings"]])
    assert summary["speedup"] == pytest.approx(np.exp(logs.mean()))
    expected = np.exp(stats.ttest_1samp(logs, 0).confidence_interval())
    assert summary["speed_intervals"]["speedup"] == pytest.approx(expected)


def test_a_noisy_timing_is_marked():
    steady, noisy = ([{"speedup": value} for value in own] for own in ((1.2, 1.21, 1.22), (1.22, 0.86, 1.0)))
    assert [speed.summarise_timings(one)["noisy"] for one in (steady, noisy)] == [False, True]
