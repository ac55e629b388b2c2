"""Each drafter with each verifier, for one round of many rows, against a target that is a table.

The target never runs, so a pair compiles only its drafter's `propose`, and shares the verifier's program.
"""

import functools
import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec import decode
from jspec.common.pytrees import Record, as_pytree, take_rows
from jspec.core.sequences import Sequences
from jspec.evaluation.audit import toy_decoder
from jspec.evaluation.audit_checks import SAMPLED_PROMPT, SAMPLES, SAMPLINGS
from jspec.evaluation.bias import find_bias
from jspec.evaluation.toy import draw_each, exact_probs
from tests.support.audits import NoResidual, pruned_by_own_score
from tests.support.decoding import RewardsDepth, row_paths
from tests.support.marks import slow

VOCAB, ROWS, CONTEXTS, TOKENS = 5, 1024, 32, 4
# Each output so far has a number: its parent's times VOCAB, plus 1, plus its last token.
PATHS = [path for length in range(TOKENS) for path in itertools.product(range(VOCAB), repeat=length)]
LOGITS = np.random.default_rng(0).normal(size=(len(PATHS), VOCAB)).astype("f4")
LOGITS[0, 2] -= 1  # The toy heads cannot draft this token, so it must not be the greedy first one.
KEYS = np.random.default_rng(1).integers(2**32, size=(SAMPLES // ROWS, ROWS, 2), dtype=np.uint32)
GREEDY = jspec.Settings(max_new_tokens=TOKENS)
FEW_MATCHES = {"drafter_options": {"breadth": 12}}  # The prompt has no more.
DRAFTERS = {
    **{name: (name, {}) for name in ("model", "eagle", "mtp", "dflash")},
    **{name: (name, FEW_MATCHES) for name in ("ngram", "eagle+ngram")},
    "eagle1": ("eagle", {"drafter_options": {"arch": "eagle1"}}),
    "dspark": ("dspark", {"drafter_options": {"confidence_threshold": 0.4}}),
}
VARIANTS = {
    "own rule": ("model", {"growth": RewardsDepth(), "drafter_options": {"min_confidence": 0.3}}),
    "fixed": ("model", {"growth": "fixed"}),
    "best_first": ("model", {"growth": "best_first"}),
    "dflash2": ("dflash2", {}),
    "dflash+ngram": ("dflash+ngram", FEW_MATCHES),
}


class Length(Record):
    """All that drafting reads of the target's cache."""

    length: jax.Array


@functools.cache
def decoder_of(name, verifier):
    drafter, options = (DRAFTERS | VARIANTS)[name]
    return toy_decoder(drafter, verifier, **options)


@jax.jit
def _observe(drafter, commit):
    return drafter.observe(drafter.init(jspec.StateSpec(CONTEXTS, 32)), commit)


@functools.cache
def contexts_of(name):
    """The drafter's state after each of some prompts, the first of which is the audit's, and the prompts."""
    decoder, rng = decoder_of(name, "match"), np.random.default_rng(0)
    prompts = np.array([SAMPLED_PROMPT, *rng.integers(VOCAB, size=(CONTEXTS - 1, len(SAMPLED_PROMPT)))], np.int32)
    count, size = prompts.shape[1] - 1, len(decoder.drafter.taps) * decoder.target.hidden_size
    features = rng.normal(size=(CONTEXTS, count, size)).astype("f4")
    commit = jspec.Commit(prompts[:, :-1], features, prompts[:, -1], np.full(CONTEXTS, count, np.int32))
    return jax.device_get(_observe(decoder.drafter, commit)), prompts


def state_of(name, settings, contexts=1):
    """Rows take the first `contexts` prompts in turn, and each such block of rows the next of `settings`."""
    (drafter, prompts), rows = contexts_of(name), np.arange(ROWS)
    few = [Sequences.of(prompt, one, 32, 0, 0) for one in settings for prompt in prompts[:contexts]]
    sequences = take_rows(jax.tree.map(lambda *arrays: np.concatenate(arrays), *few), rows % len(few))
    state = jspec.State(sequences, Length(sequences.length - 1), take_rows(drafter, rows % contexts))
    return jax.device_put(with_keys(state, KEYS[0]))


def with_keys(state, keys):
    return state.replace(sequences=state.sequences.replace(key=keys))


@jax.jit
def _propose(decoder, state):
    return decode.propose(decoder, state)[0]


@jax.jit
def _accept(decoder, sequences, tree, logits):
    return decode.accept(decoder, sequences, tree, decode.Outputs(logits, None), None)[2]


def one_round(decoder, state, tamper=lambda tree: tree):
    tree, numbers = jax.device_get(tamper(_propose(decoder, state))), np.zeros((ROWS, decoder.shape.nodes), int)
    for node in range(1, decoder.shape.nodes):
        numbers[:, node] = numbers[np.arange(ROWS), tree.parents[:, node]] * VOCAB + 1 + tree.tokens[:, node]
    bare = jspec.TreeShape(decoder.shape.depth, decoder.shape.width, decoder.shape.nodes)
    judge = decoder.replace(target=None, drafter=None, shape=bare)
    return tree, jax.device_get(_accept(judge, state.sequences, tree, LOGITS[numbers]))


@functools.cache
def probs_after_each_path(settings):
    return np.array(
        [exact_probs(logits, SAMPLED_PROMPT + path, settings) for logits, path in zip(LOGITS, PATHS, strict=True)]
    )


def completed(tokens, count, keys, settings):
    """Each row's first `count` tokens, and then those of plain decoding."""
    tokens, numbers = tokens.copy(), np.zeros(ROWS, int)
    for step in range(TOKENS):
        drawn = draw_each(keys, np.full(ROWS, len(SAMPLED_PROMPT) + step), probs_after_each_path(settings)[numbers])
        tokens[:, step] = np.where(step < count, tokens[:, step], drawn)
        numbers = numbers * VOCAB + 1 + tokens[:, step]
    return tokens


def bias_of(name, decoder, **tampering):
    """What is wrong with the law of four tokens, or None."""
    for settings in SAMPLINGS:
        state, counts, law = state_of(name, [settings]), np.zeros((VOCAB,) * TOKENS), np.ones(())
        for length in range(TOKENS):
            steps = probs_after_each_path(settings)[[len(path) == length for path in PATHS]]
            law = law[..., None] * steps.reshape(*law.shape, VOCAB)
        for keys in KEYS:
            _, emitted = one_round(decoder, with_keys(state, jnp.asarray(keys)), **tampering)
            outputs = completed(emitted.tokens, emitted.count, keys, settings)
            np.add.at(counts, tuple(outputs.T), 1)
            assert emitted.count.max() > 1  # A pair that accepts nothing keeps any law.
            if decoder.verifier.same_text:
                np.testing.assert_array_equal(outputs, completed(outputs, 0, keys, settings))
        if bias := find_bias(counts, law):
            return bias
    return None


PAIRS = [
    *itertools.product(DRAFTERS, ("match", "rejection", "block")),
    *itertools.product(("own rule", "fixed"), ("match", "rejection")),
    ("best_first", "match"),
    ("dflash+ngram", "match"),
    ("dflash2", "match"),
    ("dflash2", "rejection"),
]


@pytest.mark.parametrize(("name", "verifier"), [*PAIRS[:3], *slow(*PAIRS[3:])])
def test_every_lossless_pair_keeps_the_law(name, verifier):
    decoder = decoder_of(name, verifier)
    assert decoder.shape.coupled == (verifier == "match")
    assert bias_of(name, decoder) is None


def test_the_planted_biases_are_found():
    sampled, likeliest = decoder_of("model", "rejection"), decoder_of("model", "match")
    coupled = likeliest.replace(verifier=sampled.verifier)

    def said_to_be_uniform_draws(tree):
        return tree.replace(draft_probs=jnp.full((*tree.tokens.shape, VOCAB), 0.2))

    def always_the_first_tree(tree):
        return take_rows(jax.device_get(tree), np.zeros(ROWS, int))

    assert bias_of("model", sampled, tamper=pruned_by_own_score)
    assert bias_of("model", sampled, tamper=lambda tree: said_to_be_uniform_draws(always_the_first_tree(tree)))
    assert bias_of("model", sampled.replace(verifier=as_pytree(NoResidual())))
    assert bias_of("model", coupled)


def greedy_rows_of(name, decoder):
    """The trees and the tokens of the greedy rows of a batch in which others sample."""
    tree, emitted = one_round(decoder, state_of(name, [GREEDY, *SAMPLINGS], CONTEXTS))
    rows = range(CONTEXTS)
    assert emitted.count[rows].max() > 1 or name == "own rule"  # Which rules out the greedy first token.
    return [(row_paths(tree, row), emitted.tokens[row, : emitted.count[row]].tolist()) for row in rows]


@pytest.mark.parametrize("name", ["model", *slow(*list(DRAFTERS)[1:], "own rule", "fixed")])
def test_a_greedy_row_has_the_round_of_match_under_rejection(name):
    ours, theirs = (greedy_rows_of(name, decoder_of(name, verifier)) for verifier in ("rejection", "match"))
    assert ours == theirs


def test_a_greedy_row_has_the_round_of_uncoupled_match_under_block_and_under_coupling():
    match, block = decoder_of("model", "match"), decoder_of("model", "block")
    for decoder in (match, block):
        uncoupled = match.replace(shape=replace(decoder.shape, sampled=False, coupled=False))
        assert greedy_rows_of("model", decoder) == greedy_rows_of("model", uncoupled)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "verifier"), [("model", "rejection"), ("eagle1", "block"), ("ngram", "typical"), ("dspark", "match")]
)
def test_unrolled_drafting_and_verifying_equal_those_with_loops(name, verifier):
    state, decoder = state_of(name, [GREEDY, *SAMPLINGS], CONTEXTS), decoder_of(name, verifier)
    (tree, emitted), (unrolled_tree, unrolled) = (
        one_round(decoder.replace(control_flow=form), state) for form in ("loops", "unrolled")
    )
    assert all(row_paths(tree, row) == row_paths(unrolled_tree, row) for row in range(ROWS))
    np.testing.assert_array_equal(emitted.count, unrolled.count)
    is_real = np.arange(TOKENS) < emitted.count[:, None]
    np.testing.assert_array_equal(emitted.tokens[is_real], unrolled.tokens[is_real])
    assert emitted.count.max() > 1
