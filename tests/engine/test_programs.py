"""What an engine compiles, and when."""

from collections import Counter

import pytest

import jspec
from jspec.engine import batch, programs, sizing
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
