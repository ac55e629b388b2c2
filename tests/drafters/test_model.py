from dataclasses import replace

import jax
import numpy as np
import pytest

import jspec
from jspec.evaluation.toy import greedy_outputs, next_logits
from tests.support.decoding import ENDLESS, decoder_for, outputs_and_rounds, prefilled, row_paths, step
from tests.support.models import random_prompts, tiny_target, write_model, write_tokenizer


def expand_and_rerank(model, context, shape):
    """EAGLE-2's growth, slowly and with no cache."""
    pool, frontier = [], [(0.0, ())]
    for _ in range(shape.depth):
        log_probs = jax.nn.log_softmax(next_logits(model, [[*context, *path] for _, path in frontier]))
        level = [
            (score + row[token], (*path, int(token)))
            for (score, path), row in zip(frontier, np.asarray(log_probs), strict=True)
            for token in np.argsort(-row)[: shape.width]
        ]
        pool, frontier = pool + level, sorted(level, reverse=True)[: shape.width]
    return {(context[-1], *path) for _, path in [(0, ()), *sorted(pool, reverse=True)[: shape.nodes - 1]]}


def test_trees_equal_a_slow_recomputation():
    decoder, prompt = decoder_for("model", coupled=False), [9, 8, 7, 20]
    state = prefilled(decoder, [prompt])
    for _ in range(8):
        context = prompt + state.sequences.outputs()[0]
        state, info = step(decoder, state)
        assert row_paths(info.tree) == expand_and_rerank(decoder.drafter.model, context, decoder.shape)


@pytest.mark.parametrize(("verifier", "width"), [("match", 1), ("match", None), ("rejection", 1), ("block", 1)])
def test_the_target_drafting_for_itself_is_always_right(verifier, width):
    """A greedy row's wide tree holds the likeliest paths, which need not be deep, so there every row samples."""
    target = tiny_target(num_hidden_layers=2)
    decoder = jspec.build_decoder(target, jspec.ModelDrafter(target, target), verifier, depth=width and 6, width=width)
    each, temperatures = decoder.shape.depth + 1, (0 if width else 0.1, 0.3, 1, 2)
    cuts = [{}, {"top_k": 3}, {"top_p": 0.6}, {"top_k": 10, "top_p": 0.8}]
    settings = [
        replace(ENDLESS, max_new_tokens=1 + 4 * each, temperature=one, **cut) for one in temperatures for cut in cuts
    ]
    assert outputs_and_rounds(decoder, random_prompts(16), settings)[1] == [[each] * 4] * 16


@pytest.mark.parametrize("sizes", [(64, 72), (72, 64)])
def test_vocabularies_may_be_padded_differently(sizes):
    target, small = (tiny_target(vocab_size=size, num_hidden_layers=1) for size in sizes)
    for verifier in ("match", "rejection"):
        decoder, prompts = jspec.build_decoder(target, jspec.ModelDrafter(small, target), verifier), random_prompts(3)
        assert outputs_and_rounds(decoder, prompts)[0] == greedy_outputs(target, prompts, ENDLESS)


def test_different_tokenizers_are_refused(target, tmp_path):
    write_model(tmp_path)
    write_tokenizer(tmp_path, "0123456789")
    with pytest.raises(jspec.JspecError, match="different tokenizers"):
        jspec.build_decoder(target, "model", drafter_options={"draft": str(tmp_path)})


@jax.jit
def proposed(decoder, state):
    return decoder.drafter.propose(state.sequences.key, state.drafter, decoder.shape, state.sequences.sampling)


def test_low_confidence_ends_drafting_and_saves_the_passes(target):
    small, state = decoder_for("model").drafter.model, prefilled(decoder_for("model"), [[6, 7]])

    def levels_and_passes(min_confidence):
        decoder = jspec.build_decoder(target, jspec.ModelDrafter(small, target, min_confidence), depth=4, width=1)
        tree, drafted = proposed(decoder, state)
        return int(tree.valid.sum()) - 1, int((drafted.cache.keys[0] != state.drafter.cache.keys[0]).any(axis=-1).sum())

    assert levels_and_passes(0.0) == (4, 3)
    assert levels_and_passes(0.99) == (1, 0)


def test_low_confidence_ends_a_heads_drafting_too(target):
    head, state = decoder_for("eagle").drafter.head, prefilled(decoder_for("eagle"), [[6, 7]])

    def depth_drafted(min_confidence):
        decoder = jspec.build_decoder(target, jspec.EagleDrafter(head, min_confidence), depth=4, width=1)
        return int(proposed(decoder, state)[0].valid.sum()) - 1

    assert (depth_drafted(None), depth_drafted(0.99)) == (4, 1)
    with pytest.raises(jspec.JspecError, match="below 1"):
        depth_drafted(1)
