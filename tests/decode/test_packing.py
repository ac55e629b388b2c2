"""Packed passes, against the same tokens run by row."""

import jax
import numpy as np
import pytest

import jspec
from jspec import decode
from jspec.core.packing import Packing
from jspec.core.sequences import Sequences
from jspec.evaluation.toy import TOY_FAMILIES, toy_model
from tests.support.decoding import ENDLESS, decoder_for, prefilled, step
from tests.support.models import checkpoint

USED = np.array([[1, 1, 0, 1], [0, 0, 0, 0], [1, 0, 1, 0], [1, 1, 1, 1]], bool)
PARENTS = np.tile([-1, 0, 0, 1], (4, 1))
PROMPTS = [[7, 12, 9, 20, 15, 7, 12, 9, 3, 5, 8, 7, 12, 9, 20, 4, 6, 11, 7], [3], [8, 5, 8, 5, 9], [4, 4, 6]]
# The other families have all the parts that these have.
COVERED = {"llama", "mistral", "mimo", "qwen3_moe", "qwen3_5_text", "granitemoe", "gemma3_text", "glm4_moe"}

prefill_chunk = jax.jit(decode.prefill_chunk, static_argnames=("size", "packed"))


def check_packed_pass(model, size, mesh=None):
    @jax.jit
    def both(model, tokens, used):
        tree, cache = jspec.Tree(tokens, PARENTS, used, used), model.init_cache(jspec.StateSpec(4, 8, mesh=mesh))
        arguments, packing = (tokens, tree.depths(), tree.ancestors(), cache, (1,)), Packing.of(used, size, mesh)
        return model(*arguments), model.run_packed(packing, *arguments), packing

    by_row, packed, packing = both(model, np.random.default_rng(0).integers(5, size=USED.shape), USED)
    for ours, expected in zip(packed[:2], by_row[:2], strict=True):
        np.testing.assert_allclose(np.asarray(ours)[USED], np.asarray(expected)[USED], atol=1e-4)
    for layer, count in by_row[2].experts.items():
        assert packed[2].experts[layer][3] == count[3]
        assert packed[2].experts[layer][2] <= count[2]
    return packing


@pytest.mark.parametrize("family", sorted(TOY_FAMILIES.keys() - COVERED))
def test_each_kind_of_layer_gives_the_same_states_packed(family):
    assert check_packed_pass(toy_model(family=family), 10).slots.shape == (1, 10)


def test_each_data_shard_packs_its_own_rows():
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    model = jspec.load_target(checkpoint(family="gpt2", num_hidden_layers=1), dtype="float32", mesh=mesh)
    assert check_packed_pass(model, 6, model.mesh).slots.shape == (2, 6)


def started(decoder, replies=((),) * 4, settings=ENDLESS):
    rows = [Sequences.of(PROMPTS[row], settings, 64, row, 0, reply) for row, reply in enumerate(replies)]
    return decode.allocate(decoder, jax.tree.map(lambda *arrays: np.concatenate(arrays), *rows))


def read_packed(decoder, state):
    """The state, and the tokens that each row emitted."""
    emitted = 0
    while (unread := (state.sequences.to_read - state.cache.length)).any():
        before, (state, new) = state.cache.length.sum(), prefill_chunk(decoder, state, size=16, packed=17)
        assert state.cache.length.sum() - before == min(17, np.minimum(unread, 16).sum())
        emitted += new.count
    return state, emitted.tolist()


def assert_same_round(decoder, state, expected):
    ours, theirs = step(decoder, state)[1], step(decoder, expected)[1]
    np.testing.assert_array_equal(ours.tree.tokens, theirs.tree.tokens)
    np.testing.assert_allclose(ours.tree.scores, theirs.tree.scores, atol=1e-4)
    np.testing.assert_array_equal(ours.emitted.tokens, theirs.emitted.tokens)


@pytest.mark.parametrize("drafter", ["eagle", "model"])
def test_packed_prefill_and_resuming_lead_to_the_same_round(drafter):
    decoder, settings = decoder_for(drafter), jspec.Settings(max_new_tokens=24, end_tokens=(), temperature=1)
    expected = prefilled(decoder, PROMPTS, settings)
    state, emitted = read_packed(decoder, started(decoder, settings=settings))
    assert emitted == [1] * 4
    assert_same_round(decoder, state, expected)
    for _ in range(3):
        replies = expected.sequences.outputs()
        state, emitted = read_packed(decoder, started(decoder, replies, settings))
        assert (emitted, state.sequences.outputs()) == ([0] * 4, replies)
        assert_same_round(decoder, state, expected)
        expected = step(decoder, expected)[0]
