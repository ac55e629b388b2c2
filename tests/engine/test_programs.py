"""What an engine compiles, and when."""

from collections import Counter

import pytest

import jspec
from jspec.engine import batch, programs, sizing
from jspec.evaluation.replay import replaying
from tests.support.decoding import ENDLESS, decoder_for, engine_for


def test_other_drafters_verifiers_and_trees_share_the_targets_prefill(compilations):
    def read_a_prompt(decoder):
        engine = engine_for(decoder, smaller_batches=())
        engine.submit([6] * 40)  # One step reads only part of it, and so runs no round.
        engine.step()

    read_a_prompt(decoder_for("none"))
    compilations.clear()
    read_a_prompt(decoder_for("ngram", "rejection").replace(shape=jspec.TreeShape(2, 3, 5)))
    assert compilations and not any("prefill_target" in name for name in compilations)


def test_on_a_gpu_every_program_runs_twice_after_the_last_is_loaded(monkeypatch, compilations):
    """XLA evicts all CUDA graphs when it loads a program, and builds a graph on its second run."""
    runs = []

    def noted(name, program):
        def run(*arguments):
            sizes = [len(one.sequences.length) for one in arguments if isinstance(one, jspec.State)]
            sizes += [len(arguments[1])] if name == "copy_rows" else []
            runs.append((name, *sizes, *(one for one in arguments if isinstance(one, jspec.TreeShape))))
            return program(*arguments)

        return run

    for name in ("prefill_target", "prefill_drafter", "copy_rows", "put_row", "copy_pages", "catch_up"):
        monkeypatch.setattr(programs, name, noted(name, getattr(programs, name)))
    rounds = noted("rounds", programs.jitted_rounds())
    monkeypatch.setattr(programs, "jitted_rounds", lambda: rounds)
    monkeypatch.setattr(batch, "on_cpu", lambda: False)
    engine = engine_for("ngram", speculate_up_to=2, smaller_batches=(1,))
    engine.warm_up()
    last_loaded = max(map(runs.index, runs))
    warm = {program for program, count in Counter(runs[last_loaded + 1 :]).items() if count >= 2}
    runs.clear(), compilations.clear()
    engine.generate([[6, 7, 8, 9], [6, 7, 8], [10]], [ENDLESS, *[jspec.Settings(1, max_new_tokens=4)] * 2])
    assert len(set(runs)) >= 10 and set(runs) <= warm and not compilations


def test_a_cache_that_cannot_fit_is_refused_with_the_largest_batch_that_can(monkeypatch):
    monkeypatch.setattr(sizing, "free_bytes", lambda decoder: 200_000)
    with pytest.raises(jspec.JspecError, match=r"need [\d.]+ MB, but 0.2 MB is free. Lower batch_size to") as refusal:
        engine_for("none", batch_size=1000)
    most = int(str(refusal.value).partition("at most ")[2].partition(",")[0])
    engine_for("none", batch_size=most)
    with pytest.raises(jspec.JspecError, match=f"at most {most},"):
        engine_for("none", batch_size=most + 1)
    monkeypatch.setattr(sizing, "free_bytes", lambda decoder: 1000)
    with pytest.raises(jspec.JspecError, match=r"is free\. Lower max_length\."):
        engine_for("none", batch_size=1000)


def test_the_default_pool_is_what_the_prompts_can_need_and_memory_allows(monkeypatch):
    decoder, page = decoder_for("none"), 3 * 64 * 2 * 16 * 4  # Bytes, for 3 layers with one head.

    def pool_bytes(batch_size, free, lengths=(), **config):
        monkeypatch.setattr(sizing, "free_bytes", lambda decoder: free)
        config = jspec.EngineConfig(batch_size, **config)
        return sizing.plan_layout(decoder, config, 65_536, (decoder.shape,), lengths).pools[0].pages * page

    row = (65_536 + 128) // 64 * page
    assert 16 * row < pool_bytes(16, 64e9) < 2 * 16 * row
    assert 3.5e9 < pool_bytes(256, 64e9) < 4e9 and 0.7e9 < pool_bytes(256, 2e9) < 1e9
    assert row <= pool_bytes(256, 64e9, lengths=[100] * 256) < 2 * row
    assert pool_bytes(256, 64e9, cache_tokens=10 * 65_536 * 64) > 15e9


def test_a_replay_shares_nothing_and_reads_one_prompt_in_a_pass():
    decoders = decoder_for("ngram"), replaying(decoder_for("ngram"), lookup=None)
    layouts = [sizing.plan_layout(one, jspec.EngineConfig(4), 64, (one.shape,), ()) for one in decoders]
    assert [(layout.snapshots, layout.lanes) for layout in layouts] == [(64, 4), (0, 1)]
