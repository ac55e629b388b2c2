"""Features that are kept while decoding, against a pass of their own."""

from dataclasses import replace

import numpy as np
import pytest

import jspec
from jspec.common.sharding import make_mesh
from jspec.engine.features import engine_with_features
from jspec.hidden_states.local import LocalSource
from jspec.hidden_states.store import feature_cache
from tests.support.marks import slow
from tests.support.models import VOCAB, checkpoint, make_drafter
from tests.support.training import CORPUS

TAPS = (1, -1)  # The head reads one of these, and two others.


@pytest.mark.parametrize("case", ["eagle", *slow("mesh")])
def test_shared_prefixes_set_backs_and_rejected_guesses_leave_each_token_its_own(case):
    mesh = make_mesh(data=2, model=2) if case == "mesh" else None
    folder = checkpoint(max_position_embeddings=512, num_key_value_heads=2)
    target = jspec.load_target(folder, dtype="float32", mesh=mesh)
    decoder = jspec.build_decoder(target, "none" if mesh else make_drafter(case, target))
    config = jspec.EngineConfig(batch_size=6, max_length=256, prefill_chunk=32, cache_tokens=400, smaller_batches=())
    rng, kept = np.random.default_rng(0), {}
    opening = rng.integers(VOCAB, size=70).tolist()
    prompts = [opening + rng.integers(VOCAB, size=size).tolist() for size in rng.integers(1, 40, 8)]
    lengths = [jspec.Settings(max_new_tokens=count, end_tokens=()) for count in (1, 140, 2, 140, 130, 140, 30, 140)]
    engine = engine_with_features(decoder, config, TAPS, kept.__setitem__)
    engine.generate(prompts, lengths)
    assert len(kept) == len(prompts) and engine.stats.prefix_hits and engine.stats.set_backs
    expected = LocalSource(target, 256).read([one.prompt_ids + one.token_ids for one in kept], TAPS)
    for found, own in zip(kept.values(), expected, strict=True):
        np.testing.assert_allclose(found, own, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("keep_replies", [False, True])
def test_a_corpus_runs_the_target_again_only_for_replies_that_it_did_not_write(
    target, keep_replies, tmp_path, monkeypatch
):
    prompts = [jspec.Prompt(0, ("hi", "ok"), replies=("a", "b")), jspec.Prompt(1, ("a big cab", "p"))]
    config, passes, run = replace(CORPUS, keep_replies=keep_replies), [], LocalSource._run
    monkeypatch.setattr(LocalSource, "_run", lambda *arguments: passes.append(1) or run(*arguments))
    corpus = jspec.build_corpus(target, None, prompts, config, batch_size=4, feature_folder=tmp_path, feature_taps=(1,))
    assert len(passes) == keep_replies and len(corpus) >= len(prompts)
    source, texts = LocalSource(target, 64), [sample.token_ids for sample in corpus]
    for ids, own in zip(texts, source.read(texts, TAPS), strict=True):
        stored = feature_cache(tmp_path, source).get(ids, TAPS)
        np.testing.assert_allclose(stored.astype(float), own, rtol=1e-2, atol=1e-4)
