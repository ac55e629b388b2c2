"""`check --measure`: the readings that it tries, when it names one, and the whole of it on a head that is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jspec
from jspec.engine.requests import Sample
from jspec.evaluation import misreadings
from jspec.evaluation.estimates import LENGTH, Units
from jspec.evaluation.misreadings import Misreadings, Reading, compared, measure_misreadings
from jspec.heads.eagle import Eagle3
from jspec.heads.mtp import Mtp, MtpConfig
from jspec.heads.variants import Variant, changed, variants_of
from jspec.models.weights import named_variables
from tests.support.blocks import random_block_head
from tests.support.models import LETTERS, random_head, tiny_target

PROMPTS = ["".join(letters) for letters in np.random.default_rng(0).choice(list(LETTERS), (22, 12))]


def by_name(head, target):
    return {variant.name: variant for variant in variants_of(head, target)}


def weights(head):
    return {name: np.asarray(variable[...]) for name, variable in named_variables(head).items()}


KINDS = {
    "eagle3": (
        lambda target: random_head(target, fc_norm=True),
        "taps one layer later: [1, 2, 3]|taps one layer earlier: [0, 0, 1]|taps in another order: [2, 1, 0]|"
        "norm_before_residual on|norm_output on|norm_logits off|norm_before_fc on|fc_norm off|no vocabulary map",
    ),
    "eagle1": (lambda target: random_head(target, "eagle1"), "last state before the final norm: [3]"),
    "dflash": (
        lambda target: random_block_head(target, windows=(6, 0)),
        "block is causal|no sliding window|slots predict the next token|mask token 0|vocabulary map holds ids",
    ),
    "dspark": (
        lambda target: random_block_head(target, "dspark", causal=True),
        "block attends both ways|slots predict their own token",
    ),
    "mtp": (lambda target: Mtp(MtpConfig(), target, nnx.Rngs(0)), "embedding and state swapped|first embedding zeroed"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_head_has_its_readings_and_is_left_as_it_was(kind, target):
    build, expected = KINDS[kind]
    head = build(target)
    structure, before = jax.tree.structure(head), weights(head)
    variants = by_name(head, target)
    assert {*expected.split("|"), "RoPE base 1e+06", "RoPE on neighbouring channels"} <= set(variants)
    assert jax.tree.structure(head) == structure
    np.testing.assert_equal(weights(head), before)
    with_own_taps = jax.tree.structure(changed(head, taps=head.taps))
    for name, variant in variants.items():
        is_same_program = jax.tree.structure(changed(variant.head, taps=head.taps)) == with_own_taps
        assert is_same_program == any(word in name for word in ("taps", "final norm", "channels", "vocabulary")), name


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_reading_that_is_saved_loads_as_that_reading(kind, target, tmp_path):
    for name, variant in by_name(KINDS[kind][0](target), target).items():
        if "vocabulary" not in name:  # A wrong map may have duplicates, which loading refuses.
            jspec.save_head(variant.head, tmp_path)
            again = jspec.load_head(tmp_path, target)
            assert again.describe() == variant.head.describe(), name
            np.testing.assert_equal(weights(again), weights(variant.head))


def test_reordered_rows_give_the_scores_of_rope_on_neighbouring_channels(target):
    head, x = random_block_head(target), np.random.default_rng(0).normal(size=(1, 5, 32)).astype("f4")
    stored = head.layers[0].self_attn

    def rotated(projection, norm):
        heads = np.asarray(norm(projection(x).reshape(5, -1, 16)))
        angles = np.arange(5)[:, None, None] * stored.config.rope.theta ** -(np.arange(8) / 8)
        return (heads[..., ::2] + 1j * heads[..., 1::2]) * np.exp(1j * angles)

    def attend(layer, queries, keys, values):
        found.append(np.einsum("qhd,kd->hqk", queries[0], keys[0, :, 0]))
        return queries

    found, variants = [], by_name(head, target)
    variants["RoPE on neighbouring channels"].head.layers[0].self_attn(x, jnp.arange(5)[None], attend)
    queries, keys = rotated(stored.q_proj, stored.q_norm), rotated(stored.k_proj, stored.k_norm)
    np.testing.assert_allclose(found[0], np.einsum("qhd,kd->hqk", queries, keys[:, 0].conj()).real, atol=1e-4)
    twice = by_name(variants["RoPE's channels reordered once too often"].head, target)["RoPE on neighbouring channels"]
    np.testing.assert_equal(weights(twice.head), weights(head))


def test_a_map_of_ids_is_read_as_those_ids(target):
    ids = np.array([1, 3, 6, 7])
    head = Eagle3(random_head(target).config, target, ids + np.arange(4), nnx.Rngs(0))
    assert by_name(head, target)["vocabulary map holds ids"].head.token_ids().tolist() == ids.tolist()


def judged(gains, tried):
    """Each prompt has 50 rounds, and gains this many tokens."""
    samples = [Sample(id, 0, None, [id], [], None, "length", []) for id in range(len(gains))]
    rounds = np.full(len(gains), 50.0)
    tokens = 2 * rounds + np.arange(len(gains))
    found, stored = (Units(samples).ratio(samples, one, rounds, LENGTH) for one in (tokens + gains, tokens))
    return compared(Variant("x", None, "Do y."), len(gains), 99, found, stored, tried)


def test_chance_gains_are_seldom_named_however_many_readings_are_tried():
    rng = np.random.default_rng(0)
    runs = [[judged(rng.normal(0, 10, 16), 25) for _ in range(25)] for _ in range(100)]
    assert sum(any(one.interval[0] > 0 for one in run) for run in runs) > 30
    assert sum(any(one.is_better for one in run) for run in runs) <= 5


def test_the_cause_is_the_largest_clear_gain():
    noise = np.tile([-1.0, 1.0], 8)
    tiny, small, large, unclear, tie = (
        judged(one, 25) for one in (0.5 + noise / 99, 9 + noise, 20 + noise, 30 + 90 * noise, 0 * noise)
    )
    assert [one.is_better for one in (tiny, small, large, unclear, tie)] == [False, True, True, False, False]
    stored = Reading("as read", 16, 99, 2)
    found = Misreadings((stored,), (stored, small, large, unclear), "")
    assert found.cause is large and "Cause: x. Do y." in str(found)
    assert "No misreading found" in str(Misreadings((stored, large), (stored, tiny, unclear, tie), ""))


class CopyOfTheTarget(jspec.Head):
    """The layer of a target that has only one. It drafts nearly as that does, though it never sees the first token."""

    taps = (0,)

    def __init__(self, target):
        super().__init__(target, None)
        self.layer, self.norm = target.layers[0], target.norm

    def fuse(self, features):
        return features

    def __call__(self, tokens, hidden, positions, attend):
        return self.norm(self.layer(self.embed_tokens(tokens), positions, attend))


@pytest.fixture
def shallow(monkeypatch):
    monkeypatch.setattr("jspec.heads.variants.USUAL_BASES", ())  # Each would compile a round.
    return tiny_target(num_hidden_layers=1)


def test_a_broken_head_is_mended_and_a_sound_one_is_not_blamed(shallow):
    sound = CopyOfTheTarget(shallow)
    found = measure_misreadings(sound, shallow, PROMPTS, max_new_tokens=28)
    assert found.cause is None and "no chat template" in [one.name for one in found.readings]
    decoder = jspec.build_decoder(shallow, sound.drafter(), depth=3, width=1)
    config = jspec.EngineConfig(batch_size=16, max_length=64, smaller_batches=())
    live = jspec.evaluate(decoder, PROMPTS, jspec.Settings(max_new_tokens=28), config)

    broken = by_name(sound, shallow)["RoPE's channels reordered once too often"].head
    cause = measure_misreadings(broken, shallow, PROMPTS, max_new_tokens=28).cause
    assert (cause.name, cause.prompts) == ("RoPE on neighbouring channels", len(PROMPTS))
    assert cause.acceptance_length == pytest.approx(live.acceptance_length)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dspark", "mtp"])
def test_every_reading_of_a_random_head_runs_and_none_is_better(kind, shallow, target):
    found = measure_misreadings(KINDS[kind][0](target), target, PROMPTS[:4], max_new_tokens=8)
    assert found.cause is None and set(KINDS[kind][1].split("|")) < {one.name for one in found.readings}


@pytest.mark.parametrize(("ngram_gains", "cause"), [(False, "chat as in training"), (True, None)])
def test_a_template_is_not_blamed_for_replies_that_are_easier_for_any_drafter(ngram_gains, cause, shallow, monkeypatch):
    def emitted(self, drafter, taps, prompts, new_tokens):
        gains = prompts[0][1:3] == (4, 7) and (ngram_gains or not isinstance(drafter, jspec.NgramDrafter))
        return np.array([2 + gains * (5 + np.arange(len(prompts)) % 2)])

    monkeypatch.setattr(misreadings.Replays, "emitted", emitted)
    head = CopyOfTheTarget(shallow)
    head.notes["target"] = {"chat_template": shallow.tokenizer.template, "system": "a", "thinking": None}
    found = measure_misreadings(head, shallow, PROMPTS, max_new_tokens=28)
    assert (found.cause and found.cause.name) == cause


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (PROMPTS[:3], {}, "at least 4 prompts"),
        ("builtin", {}, "load_prompts"),
        (PROMPTS, {"max_new_tokens": 1}, "at least 2"),
        ([*PROMPTS[:3], "a" * 70], {}, "no room for output"),
    ],
)
def test_what_cannot_be_measured_is_refused(prompts, options, message, shallow):
    with pytest.raises(jspec.JspecError, match=message):
        measure_misreadings(CopyOfTheTarget(shallow), shallow, prompts, **options)
