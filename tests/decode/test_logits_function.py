"""A user's function in the pipeline, against a cache-free recomputation that applies it in NumPy."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jspec
from jspec import decode
from jspec.build import plain
from jspec.core.logits_function import PlainFunction, changed_logits
from jspec.core.node_probs import NodeProbs
from jspec.core.sequences import Sequences
from jspec.evaluation.toy import draw_each, exact_probs, next_logits
from jspec.identity import describe
from jspec.storage.identity import by_content
from jspec.verifiers import VERIFIERS
from tests.support.decoding import ENDLESS, step
from tests.support.models import VOCAB, tiny_target
from tests.support.plug_ins import LOGITS_FUNCTIONS

PROMPTS = [[7, 12, 9, 7, 12, 9, 7], [3], [8, 5, 8, 5, 9]]


def rule(logits, text, xp=jnp):
    """It reads the whole text, its last token and the reply's length, and leaves so few tokens that guesses hit."""
    ids, total = xp.arange(VOCAB), xp.where(text.tokens >= 0, text.tokens, 0).sum()
    allowed = (ids % 8 == (text.length - text.prompt_length) % 2) & (ids != text.tokens[text.length - 1])
    return xp.where(allowed, logits + (ids + total) % 2, -xp.inf)


@functools.cache
def constrained():
    target = tiny_target(num_hidden_layers=1)
    return jspec.build_decoder(target, "ngram", depth=3, width=3, nodes=8, coupled=False, logits_function=rule)


def test_text_and_both_log_probabilities_are_those_of_plain_decoding_with_the_function():
    decoder, settings = constrained(), replace(ENDLESS, logprobs=True)
    each = [settings, replace(settings, temperature=0.7, top_k=2), replace(settings, temperature=1.5, top_p=0.9)]
    each[2] = replace(each[2], repetition_penalty=1.3)
    rows = [Sequences.of(prompt, own, 64, 0, 0) for prompt, own in zip(PROMPTS, each, strict=True)]
    state = decode.allocate(decoder, jax.tree.map(lambda *arrays: np.concatenate(arrays), *rows))
    state, emitted = jax.jit(decode.prefill_chunk, static_argnums=2)(decoder, state, 8)
    passes = [emitted]
    while state.sequences.active.any():
        state, info = step(decoder, state)
        passes.append(info.emitted)
    passes = jax.device_get(passes)
    assert max(one.count.max() for one in passes) == 4
    for row, (prompt, reply) in enumerate(zip(PROMPTS, state.sequences.outputs(), strict=True)):
        texts = [prompt + reply[:length] for length in range(24)]
        raw = next_logits(decoder.target, texts)
        given = [jspec.NodeText(np.array(text), len(text), len(prompt), ()) for text in texts]
        changed = [rule(*pair, np) for pair in zip(raw, given, strict=True)]
        probs = np.array([exact_probs(*pair, each[row]) for pair in zip(changed, texts, strict=True)])
        assert draw_each(np.repeat(rows[row].key, 24, 0), np.array([*map(len, texts)]), probs).tolist() == reply
        for name, expected in (("logprobs", scipy.special.softmax(raw, axis=1)), ("sampled_logprobs", probs)):
            found = np.concatenate([getattr(one, name)[row, : one.count[row]] for one in passes])
            np.testing.assert_allclose(found, np.log(expected[np.arange(24), reply]), atol=1e-4)


@pytest.mark.parametrize("name", VERIFIERS)
def test_no_verifier_accepts_or_draws_what_was_ruled_out(name):
    """The target is sure of the guesses, and nothing at all is allowed after the one that is ruled out."""

    def only_odd(logits, text):
        return jnp.where((jnp.arange(4) % 2 == 1) & (text.tokens[text.length - 1] % 2 == 1), logits, -jnp.inf)

    rows = [Sequences.of([1], jspec.Settings(temperature=seed % 2, seed=seed), 8, 0, 0) for seed in range(16)]
    rows, tokens = jax.tree.map(lambda *arrays: np.concatenate(arrays), *rows), np.tile([1, 3, 2, 1], (16, 1))
    logits = 20 * np.eye(4, dtype=np.float32)[np.roll(tokens, -1, axis=1)]

    @jax.jit
    def judge(probs):
        def one(probs):
            return VERIFIERS[name]().verify(probs.row.key, 0, probs.tree, probs)

        return jax.vmap(one)(probs.changed_by(PlainFunction(only_odd)))

    nodes, drawn = judge(NodeProbs(rows, jspec.Tree.chain(tokens), logits, 1))
    assert (set(nodes.tolist()), set(drawn.tolist())) == ({1}, {1, 3})


@pytest.mark.parametrize(("ends", "left"), [([2, -1], [2]), ([-1, -1], [0, 1, 2])])
def test_where_nothing_is_allowed_the_reply_ends_if_it_can(ends, left):
    text = jspec.NodeText(np.zeros(4, int), 1, 1, np.array(ends))
    found = changed_logits(lambda *_: jnp.array([-jnp.inf, jnp.nan, -jnp.inf]), jnp.ones(3), text)
    assert np.flatnonzero(np.isfinite(found)).tolist() == left


def test_it_is_named_as_other_plug_ins_are_and_joins_the_identity(target, tmp_path):
    def identity(folder, name, source=LOGITS_FUNCTIONS, **options):
        (file := tmp_path / folder / "rules.py").parent.mkdir(exist_ok=True)
        file.write_text(source)
        decoder = jspec.build_decoder(
            target, "ngram", logits_function=f"{file}:{name}", logits_function_options=options
        )
        found = by_content(describe(decoder))["logits_function"]
        assert describe(plain(decoder))["logits_function"] == found
        return str(found)

    assert identity("a", "Ban") == identity("moved", "Ban")
    edited = LOGITS_FUNCTIONS.replace("/ 2", "/ 3")
    cases = identity("a", "Ban"), identity("a", "Ban", token=4), identity("a", "halve"), identity("b", "halve", edited)
    assert len(set(cases)) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logits_function": lambda logits, text: logits[:3]}, rf"floats of shape \({VOCAB},\), not \(3,\)"),
        ({"logits_function": lambda logits, text: None}, "not None"),
        ({"logits_function": lambda logits, text: logits > 0}, "must return floats"),
        ({"logits_function": 3}, "must subclass jspec.LogitsFunction"),
        ({"logits_function_options": {"token": 1}}, "need its name"),
    ],
)
def test_a_wrong_function_is_refused_before_anything_compiles(target, options, message):
    with pytest.raises(jspec.JspecError, match=message):
        jspec.build_decoder(target, **options)
