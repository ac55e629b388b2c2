"""What must hold of the round whichever drafter is in it."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.cache.keys_values import KVCache
from jspec.evaluation.audit import toy_decoder
from jspec.evaluation.toy import greedy_outputs, next_logits
from jspec.models.weights import cast
from tests.support.decoding import (
    ENDLESS,
    decoder_for,
    engine_for,
    greedy,
    outputs_and_rounds,
    prefilled,
    row_paths,
    step,
)
from tests.support.marks import slow
from tests.support.models import DRAFTERS, checkpoint, make_drafter, random_head, random_prompts, tiny_target
from tests.support.paths import edit_json

pytestmark = pytest.mark.usefixtures("one_batch_size")
PROMPTS = random_prompts(6)
every_drafter = pytest.mark.parametrize("name", DRAFTERS)


def tokens(samples):
    return [sample.token_ids for sample in samples]


@pytest.mark.parametrize("name", ["none", *DRAFTERS])
def test_greedy_output_is_the_targets(name, target):
    samples = engine_for(name).generate(PROMPTS, ENDLESS)
    assert tokens(samples) == greedy_outputs(target, PROMPTS, ENDLESS)
    assert all(1 + sum(sample.rounds) == 24 for sample in samples)
    assert (max(max(sample.rounds) for sample in samples) > 1) == (name != "none")


@pytest.mark.parametrize(
    ("name", "tree"),
    [("model", (1, 1, 2)), *slow(*(("eagle+ngram", tree) for tree in [(1, 1, 2), (5, 1, 6), (3, 10, 100)]))],
)
def test_at_any_tree_size(name, tree):
    """A merged drafter grows both of its parts' trees at that size."""
    decoder = decoder_for(name).replace(shape=jspec.TreeShape(*tree))
    assert outputs_and_rounds(decoder, PROMPTS[:1])[0] == [greedy(PROMPTS[0])]


@pytest.mark.slow
@pytest.mark.parametrize("tree", [(2, 12, 150), (40, 5, 64)])
def test_trees_that_outgrow_the_usual_scratch_run_up_to_the_context_limit(tree, target):
    decoder = jspec.build_decoder(target, jspec.ModelDrafter(target, target))
    engine = engine_for(decoder.replace(shape=jspec.TreeShape.checked(*tree)), batch_size=1)
    (sample,) = engine.generate([PROMPTS[0]], replace(ENDLESS, max_new_tokens=64))
    assert sample.token_ids == greedy(PROMPTS[0], 64 - len(PROMPTS[0])) and max(sample.rounds) > 2


MIXED = [
    replace(ENDLESS, temperature=row / 4, top_k=row * 3, top_p=1 - row / 20, repetition_penalty=1 + row % 2 / 9)
    for row in range(6)
]


@pytest.mark.slow
def test_an_unrolled_engine_gives_the_tokens_and_rounds_of_one_with_loops():
    """It is coupled. tests/verifiers/test_law.py compares the two forms of the other verifiers."""
    loops, unrolled = (
        engine_for(decoder_for("eagle+ngram").replace(control_flow=form)).generate(PROMPTS, MIXED)
        for form in ("loops", "unrolled")
    )
    assert unrolled == loops and max(max(sample.rounds) for sample in loops) > 1


@pytest.mark.parametrize(
    ("drafter", "verifier", "family"), [("dflash", "rejection", "llama"), *slow(("mtp", "match", "qwen3_5_text"))]
)
def test_an_unrolled_round_gives_the_tokens_and_rounds_of_one_with_loops(drafter, verifier, family):
    decoder, prompts = toy_decoder(drafter, verifier, family=family), [[token % 5 for token in one] for one in PROMPTS]
    loops, unrolled = (
        outputs_and_rounds(decoder.replace(control_flow=form), prompts, MIXED) for form in ("loops", "unrolled")
    )
    assert unrolled == loops and max(map(max, loops[1])) > 2


@every_drafter
def test_one_seed_gives_the_text_of_plain_sampling(name):
    settings = [
        replace(ENDLESS, temperature=0.6 + 0.2 * row, top_k=row * 3, top_p=1 - row / 20, repetition_penalty=1 + row / 9)
        for row in range(6)
    ]
    plain = tokens(engine_for("none").generate(PROMPTS, settings))
    assert tokens(engine_for(name).generate(PROMPTS, settings)) == plain
    assert tokens(engine_for(name).generate(PROMPTS, [replace(each, seed=1) for each in settings])) != plain


@every_drafter
def test_end_tokens_and_limits(name):
    output = greedy(PROMPTS[0])
    cases = [(token, limit) for token in set(output) for limit in (1, 2, 3, 5, 8, 24)]
    settings = [replace(ENDLESS, end_tokens=(token,), max_new_tokens=limit) for token, limit in cases]
    for (token, limit), sample in zip(
        cases, engine_for(name).generate(PROMPTS[:1] * len(cases), settings), strict=True
    ):
        end = output.index(token) + 1
        assert (sample.token_ids, sample.finish_reason) == (
            output[: min(end, limit)],
            "stop" if end <= limit else "length",
        )
        assert 1 + sum(sample.rounds) == len(sample.token_ids)


@every_drafter
def test_prompts_up_to_the_context_limit_and_past_it(name):
    text = [token for prompt in random_prompts(20) for token in prompt]
    lengths = range(64 - 12, 66)
    for length, sample in zip(lengths, engine_for(name).generate([text[:n] for n in lengths], ENDLESS), strict=True):
        if length < 64:
            assert (sample.token_ids, sample.finish_reason) == (greedy(text[:length], 64 - length), "length")
        else:
            assert sample.finish_reason == "error" and f"has {length} tokens" in sample.error


@every_drafter
def test_log_probabilities_are_the_targets(name, target):
    (sample,) = engine_for(name).generate(PROMPTS[:1], replace(ENDLESS, temperature=0.7, top_k=3, logprobs=True))
    logits = next_logits(target, [PROMPTS[0] + sample.token_ids[:count] for count in range(24)])
    np.testing.assert_allclose(sample.logprobs, jax.nn.log_softmax(logits)[np.arange(24), sample.token_ids], atol=1e-4)


def assert_same_tree(ours, theirs):
    assert row_paths(ours) == row_paths(theirs)
    np.testing.assert_allclose(np.sort(ours.scores), np.sort(theirs.scores), atol=1e-4)


@every_drafter
def test_the_draft_does_not_depend_on_the_prefill_chunk(name):
    decoder, prompt = decoder_for(name, coupled=False), [6, 7, 8, 6, 7, 9] * 3
    trees = [step(decoder, prefilled(decoder, [prompt], chunk=chunk))[1].tree for chunk in (1, 7, 18)]
    assert_same_tree(trees[0], trees[1])
    assert_same_tree(trees[0], trees[2])


@every_drafter
def test_after_any_rounds_the_draft_is_that_of_a_fresh_prefill_and_scratch_may_hold_nan(name):
    def poison(part):
        if not isinstance(part, KVCache):
            return part
        _, pages, _, size, _ = part.layers[0].pages.shape  # Each row has its own, in order.
        scratch = jnp.arange(pages * size).reshape(pages, 1, size, 1) >= part.length.reshape(-1, 1, 1, 1, 1)
        return part.replace(layers=jax.tree.map(lambda pool: jnp.where(scratch, jnp.nan, pool), part.layers))

    decoder, prompt = decoder_for(name, coupled=False), PROMPTS[1]
    state = prefilled(decoder, [prompt])
    while state.sequences.active[0]:
        fresh = prefilled(decoder, [prompt + state.sequences.outputs()[0][:-1]])
        state, info = step(decoder, jax.tree.map(poison, state, is_leaf=lambda part: isinstance(part, KVCache)))
        assert_same_tree(info.tree, step(decoder, fresh)[1].tree)
    assert state.sequences.outputs() == [greedy(prompt)]


@every_drafter
def test_varied_requests_and_new_weights_compile_nothing(name, compilations):
    engine, rng = engine_for(name), np.random.default_rng(0)
    other = tiny_target(seed=5)
    drafter = make_drafter(name, other, seed=1)
    settings = [
        jspec.Settings(rng.choice([0, 0.5, 1]), int(rng.integers(4)), seed=seed, max_new_tokens=int(rng.integers(1, 9)))
        for seed in range(200)
    ]
    engine.warm_up()
    compilations.clear()
    assert all(sample.ok for sample in engine.generate(random_prompts(200, longest=50), settings))
    engine.update_weights(target=other, drafter=drafter)
    samples = engine.generate(PROMPTS, ENDLESS)
    assert not compilations
    assert tokens(samples) == greedy_outputs(other, PROMPTS, ENDLESS)


@every_drafter
def test_no_weight_becomes_a_constant(name):
    decoder = decoder_for(name, coupled=False)
    text = step.lower(decoder, prefilled(decoder, PROMPTS[:1])).as_text()
    constants = re.findall(r'constant dense<("0x\w+"|\[.*\])>', text)
    assert max(map(len, constants), default=0) < 1000  # The smallest matrix would take 4,096.


def test_a_head_that_declares_few_positions_drafts_to_the_targets_limit(target, tmp_path):
    jspec.save_head(random_head(target), tmp_path)
    edit_json(tmp_path / "config.json", max_position_embeddings=8)
    decoder = decoder_for("eagle").replace(drafter=jspec.EagleDrafter(jspec.load_head(tmp_path, target)))
    settings = replace(ENDLESS, max_new_tokens=100)
    (sample,) = engine_for(decoder).generate([[8, 9]], settings)
    assert sample.token_ids == greedy([8, 9], 62)
    assert sample.rounds == engine_for("eagle").generate([[8, 9]], settings)[0].rounds


@pytest.mark.slow
def test_in_bfloat16_the_text_parts_from_plain_decoding_only_at_a_near_tie(target, record_property):
    rounded = jspec.load_target(checkpoint(), dtype="bfloat16")
    drafter = jspec.EagleDrafter(cast(random_head(target), jnp.bfloat16))
    prompts = random_prompts(16)
    plain, fast = (
        outputs_and_rounds(jspec.build_decoder(rounded, each, coupled=False), prompts)[0] for each in ("none", drafter)
    )
    for prompt, ours, theirs in zip(prompts, fast, plain, strict=True):
        if ours != theirs:
            first = next(index for index in range(24) if ours[index] != theirs[index])
            second, best = np.sort(next_logits(rounded, [prompt + theirs[:first]])[0])[-2:]
            record_property("first difference and gap", (first, float(best - second)))
            assert best - second < 0.25, f"The outputs part at token {first}, where the gap is {best - second}."
    assert sum(ours == theirs for ours, theirs in zip(fast, plain, strict=True)) >= 8
