"""What a drafter is told, and what a plug-in must be."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec import decode
from jspec.evaluation.replay import recorded_taps, replaying
from jspec.evaluation.toy import next_logits
from jspec.hidden_states.local import LocalSource
from tests.support.decoding import ENDLESS, decoder_for, prefilled, step
from tests.support.models import tiny_target

PROMPTS = [[6, 7, 8, 6, 7], [9], [10, 11, 10, 11, 10, 11, 12, 13, 14], [7, 7]]


class Spy(jspec.Drafter):
    """Its state is the context that it was given."""

    def __init__(self, *layers):
        self.reads_layers = layers

    def init(self, spec):
        return jnp.zeros(spec.batch)

    def observe(self, state, commit):
        return state

    def propose(self, key, state, shape, context):
        return jspec.Tree.chain(jnp.zeros((len(key), shape.nodes), int)), context


def after_some_rounds():
    """Row 1 has finished. The scratch slots of the others hold rejected guesses."""
    settings = [ENDLESS, jspec.Settings(max_new_tokens=2), ENDLESS, ENDLESS]
    decoder = decoder_for("ngram", coupled=False)
    state = prefilled(decoder, PROMPTS, settings)
    for _ in range(3):
        state, _ = step(decoder, state)
    return decoder, state


def test_the_targets_layers_give_the_logits_of_a_recomputation_and_rows_are_marked_live():
    decoder, state = after_some_rounds()
    merged = jspec.MergedDrafter(Spy(2), Spy(0, 1))
    _, (first, second) = jax.jit(decode.propose)(
        decoder.replace(drafter=jspec.build_decoder(decoder.target, merged).drafter),
        state.replace(drafter=(None, None)),
    )
    assert first.live.tolist() == second.live.tolist() == [True, False, True, True]

    @jax.jit
    def logits_of_the_root(target, views):
        def attend(layer, queries, keys, values):
            view = views[layer]
            keys, values = jnp.concatenate([view.keys, keys], 1), jnp.concatenate([view.values, values], 1)
            visible = jnp.pad(view.visible, ((0, 0), (0, 1)), constant_values=True)
            return jax.nn.dot_product_attention(queries, keys, values, mask=visible[:, None, None])

        return target.logits(target.forward(state.sequences.newest[:, None], state.cache.length[:, None], attend)[0])

    texts = [prompt + reply for prompt, reply in zip(PROMPTS, state.sequences.outputs(), strict=True)]
    found = logits_of_the_root(decoder.target, second.target_layers + first.target_layers)
    np.testing.assert_allclose(found[:, 0], next_logits(decoder.target, texts), atol=1e-4)


def test_a_layer_that_the_target_lacks_is_refused_before_prefill():
    with pytest.raises(jspec.JspecError, match="no layer 3"):
        jspec.start(jspec.build_decoder(tiny_target(), Spy(3)), PROMPTS, ENDLESS)


def test_replay_shows_a_drafter_the_keys_and_values_that_the_target_stored():
    decoder, state = after_some_rounds()
    texts = [prompt + reply for prompt, reply in zip(PROMPTS, state.sequences.outputs(), strict=True)]
    spying = jspec.build_decoder(decoder.target, Spy(2, 0))
    recorded = replaying(spying, lambda _: None).target
    cache = recorded.init_cache(spying.spec(len(texts), 64))
    features = np.zeros(cache.features.shape, np.float32)
    for row, found in enumerate(LocalSource(decoder.target, 64).read(texts, recorded_taps(spying))):
        features[row, : len(found)] = found
    cache = jax.jit(lambda target, cache: target.with_next(cache, 32))(recorded, cache.replace(features=features))
    for layer in (2, 0):
        found, live = cache.advance(state.cache.length).view(layer), state.cache.view(layer)
        for part in ("keys", "values"):
            np.testing.assert_allclose(
                getattr(found, part)[found.visible], getattr(live, part)[live.visible], atol=1e-4
            )


def test_replay_refuses_a_layer_that_the_target_lacks_before_it_records(tmp_path):
    with pytest.raises(jspec.JspecError, match="no layer 3"):
        jspec.evaluate(jspec.build_decoder(tiny_target(), Spy(3)), PROMPTS, ENDLESS, replay=True, recordings=tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kind", "base", "needed"),
    [("drafter", jspec.Drafter, "init"), ("verifier", jspec.Verifier, "verify"), ("growth", jspec.Growth, "priority")],
)
def test_a_method_must_subclass_its_base_and_define_its_methods(kind, base, needed):
    plain, empty = type("Mine", (), {needed: lambda: None}), type("Mine", (base,), {})
    for cls, message in ((plain, f"Mine must subclass jspec.{base.__name__}"), (empty, f"has no method '{needed}'")):
        with pytest.raises(jspec.JspecError, match=message):
            jspec.build_decoder(tiny_target(), **{"drafter": "ngram", kind: cls()})
