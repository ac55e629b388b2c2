"""The round's own bookkeeping, driven by a drafter whose every move is known."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from tests.support.decoding import ENDLESS, Scripted, decoder_for, engine_for, greedy, scripted, step
from tests.support.models import VOCAB

PROMPT = [7, 12, 9, 20, 15]


@pytest.fixture(scope="module")
def output():
    return greedy(PROMPT, 40)


def run(text, **settings):
    return engine_for(scripted(text), batch_size=1).generate([PROMPT], replace(ENDLESS, **settings))[0]


@pytest.mark.parametrize("kernel", ["xla", "pallas"])
def test_a_scattered_path_leaves_the_cache_and_features_of_a_fresh_prefill(output, kernel):
    decoder = scripted(PROMPT + output, kernel)
    state = jspec.prefill(decoder, jspec.start(decoder, [PROMPT], ENDLESS, 64), 8)
    for rounds in range(1, 4):
        state, info = step(decoder, state)
        assert info.path.tolist() == [[0, 3, 6, 9]]
        text = PROMPT + output[: 4 * rounds]
        fresh = jspec.prefill(decoder, jspec.start(decoder, [text], ENDLESS, 64), 8)
        assert state.cache.length == len(text)
        ours, theirs = ((*each.cache.keys, *each.cache.values, each.drafter[1]) for each in (state, fresh))
        for kept, expected in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(kept[..., : len(text), :], expected[..., : len(text), :], atol=1e-4)


@pytest.mark.parametrize("limit", range(1, 9))
def test_a_perfect_drafter_stops_at_the_limit(output, limit):
    sample = run(PROMPT + output, max_new_tokens=limit)
    assert (sample.token_ids, sample.finish_reason) == (output[:limit], "length")
    assert sample.rounds == [min(4, limit - start) for start in range(1, limit, 4)]


def test_an_end_token_inside_a_block_ends_the_text(output):
    tokens = sorted(set(output[:24]))
    for ends in [*((token,) for token in tokens), *zip(tokens, reversed(tokens), strict=True)]:
        sample = run(PROMPT + output, end_tokens=ends)
        assert (sample.token_ids, sample.finish_reason) == (output[: min(map(output.index, ends)) + 1], "stop")
        assert 1 + sum(sample.rounds) == len(sample.token_ids)


def test_a_stop_and_the_limit_in_one_block(output):
    place = next(index for index in (2, 3, 6, 7, 10, 11) if output.index(output[index]) == index)
    for limit, reason in ((place, "length"), (place + 1, "stop"), (place + 2, "stop")):
        sample = run(PROMPT + output, end_tokens=(output[place],), max_new_tokens=limit)
        assert (sample.token_ids, sample.finish_reason) == (output[: min(limit, place + 1)], reason)


def test_a_rejected_end_token_changes_nothing(output):
    unused = next(token for token in range(VOCAB) if token not in output[:24])
    sample = run([unused] * 64, end_tokens=(unused,))
    assert (sample.token_ids, sample.finish_reason) == (output[:24], "length")


def test_an_always_wrong_drafter_scores_one(output):
    assert run([token + 1 for token in PROMPT + output]).rounds == [1] * 23


def test_stop_strings_inside_a_block_and_across_two(target, output):
    def text(count):
        return target.tokenizer.decode(output[:count])

    whole = text(24)
    for stop in {whole[start : start + 3] for start in range(len(whole) - 2)}:
        sample = run(PROMPT + output, stop=(stop, "never"), logprobs=True)
        count = next(count for count in range(25) if stop in text(count))
        assert (sample.token_ids, sample.text, sample.finish_reason) == (
            output[:count],
            whole.partition(stop)[0],
            "stop",
        )
        assert len(sample.logprobs) == 1 + sum(sample.rounds) == count


class Nonsense(Scripted):
    def propose(self, key, state, shape, sampling):
        tokens, parents = jax.random.randint(key[0], (2, len(key), shape.nodes), -3, 30)
        probs = jnp.full((*tokens.shape, VOCAB), jnp.nan)
        return jspec.Tree(tokens, parents // 3, tokens % 5 > 0, jnp.full(tokens.shape, jnp.nan), probs), state


@pytest.mark.parametrize("verifier", ["match", "rejection"])
def test_a_drafter_that_returns_nonsense_and_nan_changes_no_text(target, output, verifier):
    engine = engine_for(jspec.build_decoder(target, Nonsense([]), verifier), batch_size=1)
    assert engine.generate([PROMPT], ENDLESS)[0].token_ids == output[:24]


def test_step_runs_inside_a_users_scan(output):
    @jax.jit
    def five_rounds(decoder, state):
        return jax.lax.scan(lambda state, _: jspec.step(decoder, state), state, length=5)

    decoder = scripted(PROMPT + output)
    state, rounds = five_rounds(decoder, jspec.prefill(decoder, jspec.start(decoder, [PROMPT], ENDLESS, 64), 8))
    assert rounds.emitted.count.tolist() == [[4]] * 5
    assert state.sequences.outputs() == [output[:21]]


def test_a_round_can_be_drawn(target, output):
    decoder = scripted(PROMPT + output)
    state = jspec.prefill(decoder, jspec.start(decoder, [PROMPT], ENDLESS, 64), 8)
    state, text = jspec.explain_step(decoder, state)
    lines, spell = text.splitlines(), [repr(target.tokenizer.decode([token], special=True)) for token in output]
    assert len(lines) == 11 and lines[-1] == "emitted: " + " ".join(spell[1:5])
    assert [line.split("*")[1].split("  ")[0] for line in lines if "─*" in line] == spell[1:4]
    assert state.sequences.outputs() == [output[:5]]


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"depth": 2, "width": 2, "nodes": 8}, "can fill at most 7 nodes, not 8"),
        ({"depth": 0}, "depth must be at least 1"),
        ({"width": 0}, "width must be at least 1"),
        ({"depth": 8, "width": 10, "nodes": 513}, "nodes must be from 2 to 512"),
    ],
)
def test_impossible_trees(target, tree, message, compilations):
    with pytest.raises(jspec.JspecError, match=message):
        jspec.build_decoder(target, "ngram", **tree)
    assert not compilations


def test_nodes_default_to_sixteen_or_all_that_fit(target):
    assert jspec.build_decoder(target, "ngram").shape == jspec.TreeShape(10, 4, 16, coupled=True)
    assert jspec.build_decoder(target, "ngram", depth=5, width=1).shape.nodes == 6
    assert decoder_for("none").shape.nodes == 1
