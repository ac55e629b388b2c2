import pytest

import jspec
from tests.support.decoding import ENDLESS, decoder_for, engine_for
from tests.support.models import random_head, random_prompts
from tests.support.training import tiny_corpus


def test_objects_print_in_a_line_and_long_calls_speak(target, capsys):
    config = jspec.EngineConfig(batch_size=4, prefill_chunk=8)
    results = jspec.evaluate(decoder_for("ngram"), random_prompts(4), ENDLESS, config)
    said = capsys.readouterr().err
    assert said.index("Compiling") < said.index("Finished")
    decoder, corpus = decoder_for("eagle+ngram"), tiny_corpus()
    drafters = decoder.drafter, decoder_for("model").drafter
    for value in (
        target,
        target.tokenizer,
        random_head(target),
        decoder,
        *drafters,
        engine_for("none"),
        corpus,
        corpus[0],
        results,
    ):
        assert len(repr(value)) < 250 and "\n" not in str(value), type(value)
    assert "3 layers of size 32" in repr(target) and f"{results.acceptance_length:.3f}" in repr(results)

    rows = results.rows()
    assert sum(row["new_tokens"] - 1 for row in rows) / sum(row["rounds"] for row in rows) == results.acceptance_length
    summary = results.summary_row()
    assert summary["acceptance_low"] <= summary["acceptance_length"] <= summary["acceptance_high"]
    assert all(isinstance(value, str | int | float | None) for row in (*rows, summary) for value in row.values())


def test_a_corpus_is_a_sequence():
    corpus = tiny_corpus()
    joined = corpus[:3] + corpus[3:]
    assert (len(corpus[:3]), joined.digest(), joined.target) == (3, corpus.digest(), corpus.target)
    assert list(corpus)[-1] == corpus[-1] != corpus[0]
    with pytest.raises(jspec.JspecError, match="different tokenizers"):
        corpus + jspec.Corpus(corpus.samples, corpus.target | {"tokenizer": "other"})
