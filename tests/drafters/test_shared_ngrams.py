"""The n-gram store against a dictionary, and one request that drafts from another."""

from collections import defaultdict
from dataclasses import replace

import jax
import numpy as np
import pytest

import jspec
from jspec.core.ngram_store import BUCKET, LENGTHS, NgramStore, endings_at
from jspec.core.sequences import Sequences
from jspec.evaluation.toy import greedy_outputs, sampled_outputs
from tests.support.decoding import ENDLESS, engine_for
from tests.support.models import checkpoint, tiny_target

SHARING = {"depth": 3, "width": 2, "nodes": 6, "drafter_options": {"shared_tokens": 4096}}
PROMPT = [7, 12, 9, 20]


@pytest.mark.parametrize("size", [2 * BUCKET, 1 << 16])
def test_the_store_keeps_the_latest_tokens_after_each_ngram(size):
    """The large store forgets only within one n-gram. The small one forgets much, and still invents nothing."""
    rng, store, seen = np.random.default_rng(0), NgramStore.empty(size, 3), defaultdict(list)
    texts, length, add = rng.integers(3, size=(4, 64)), np.full(4, 6), jax.jit(NgramStore.with_latest, static_argnums=4)
    for count in rng.integers(4, size=(19, 4)):
        for text, start, end in zip(texts.tolist(), length, length + count, strict=True):
            for place, n in ((place, n) for place in range(start, end) for n in LENGTHS):
                seen[tuple(text[place - n : place])].append(text[place])
        length = length + count
        store = add(store, texts, length, count, 3)
    found = np.asarray(jax.jit(NgramStore.after)(store, endings_at(texts, np.tile(np.arange(5, 64), (4, 1)))))
    for (row, place, table), _ in np.ndenumerate(found[..., 0]):
        stored = np.bincount(found[row, place, table] + 1, minlength=4)[1:]
        latest = np.bincount(
            seen[tuple(texts[row, place + 6 - LENGTHS[table] : place + 6])][-BUCKET:] or [3], minlength=4
        )
        assert (stored == latest[:3]).all() if size > 2 * BUCKET else (stored <= latest[:3]).all()
    assert max(map(len, seen.values())) > BUCKET
    assert ((store.following >= 0).sum(axis=(1, 2)) <= size).all()
    assert (store.counts.sum() < size) and (found >= 0).any()


def check_one_request_drafts_from_another(target, compilations):
    engine = engine_for(jspec.build_decoder(target, "ngram", **SHARING), batch_size=2, smaller_batches=())
    engine.warm_up()
    compilations.clear()
    first, second = (engine.generate([PROMPT], ENDLESS)[0] for _ in range(2))
    together = engine.generate([PROMPT] * 2, ENDLESS)  # On a mesh, one is on each device.
    sampled = engine.generate([PROMPT] * 3, replace(ENDLESS, temperature=1))
    engine.update_weights(target=target)
    assert engine.generate([PROMPT], ENDLESS)[0].rounds == first.rounds
    assert not compilations
    assert len(first.rounds) > 9
    assert [one.rounds for one in (second, *together)] == [[4, 4, 4, 4, 4, 3]] * 3
    alone = tiny_target(num_hidden_layers=1)
    assert first.token_ids == second.token_ids == greedy_outputs(alone, [PROMPT], ENDLESS)[0]
    keys = np.concatenate([Sequences.of(PROMPT, ENDLESS, 64, one.id, 0).key for one in sampled])
    expected = sampled_outputs(alone, [PROMPT] * 3, replace(ENDLESS, temperature=1), keys)
    assert [one.token_ids for one in sampled] == expected


def test_one_request_drafts_from_another_until_the_weights_change(compilations):
    check_one_request_drafts_from_another(tiny_target(num_hidden_layers=1), compilations)


@pytest.mark.slow
def test_the_devices_of_a_mesh_share_one_store(compilations):
    mesh = jax.make_mesh((2, 1), ("data", "model"), devices=jax.devices()[:2])
    target = jspec.load_target(checkpoint(num_hidden_layers=1), dtype="float32", mesh=mesh)
    check_one_request_drafts_from_another(target, compilations)


def test_what_needs_independent_rows_refuses_the_store(target):
    with pytest.raises(jspec.JspecError, match="shared_tokens needs the verifier 'match'"):
        jspec.build_decoder(target, "ngram+ngram", "rejection", drafter_options={"second_shared_tokens": 64})
    with pytest.raises(jspec.JspecError, match="shared_tokens they are not"):
        jspec.audit("ngram", drafter_options={"shared_tokens": 64})
    with pytest.raises(jspec.JspecError, match="cannot be used with shared_tokens"):
        jspec.evaluate(jspec.build_decoder(target, "ngram", **SHARING), [PROMPT], replay=True, diagnose="all")
    with pytest.raises(jspec.JspecError, match="shared_tokens must be from"):
        jspec.NgramConfig(shared_tokens=0)
