from dataclasses import replace

import pytest

import jspec
from jspec.training import corpus_writer as module
from jspec.training.inspection import marked_sample
from tests.support.decoding import greedy
from tests.support.faults import interrupted
from tests.support.training import CORPUS, tiny_corpus


def rows(corpus):
    return [sample.to_json() for sample in corpus.samples]


def test_the_target_writes_both_sides_and_training_ids_are_what_it_saw(target):
    corpus = tiny_corpus()
    assert corpus.tokens >= 300 and len({sample.prompt for sample in corpus.samples}) > 10
    for sample in corpus.samples[:8]:
        ids, ((start, end),) = sample.token_ids.tolist(), sample.spans
        assert ids[:2] == [0, 2] and ids[start - 2 : start] == [1, 3] and ids.count(0) == 1 + ids[start:].count(0)
        assert ids[start:] == greedy(ids[:start], end - start)


def test_batching_interruption_and_extension_change_nothing(target, tmp_path, monkeypatch):
    def build(tokens, batch_size=4):
        return jspec.build_corpus(target, tokens, config=CORPUS, out=tmp_path, batch_size=batch_size)

    interrupted(monkeypatch, module, "append_line", 3, lambda: build(100))
    with (tmp_path / "samples.jsonl").open("a") as file:
        file.write('{"index": 9, "tok')
    assert 100 <= build(100, batch_size=1).tokens < 300
    assert rows(build(300)) == rows(jspec.Corpus.load(tmp_path)) == rows(tiny_corpus())
    with pytest.raises(jspec.JspecError, match="seed was 0 and is now 1"):
        jspec.build_corpus(target, 400, config=replace(CORPUS, seed=1), out=tmp_path)


def test_only_the_assistants_turns_of_a_conversation_are_supervised(target):
    chat = jspec.Prompt(0, ("hi", "and"), replies=("ok", "no"))
    corpus = jspec.build_corpus(target, 6, [chat], replace(CORPUS, keep_replies=True))
    assert marked_sample(corpus, 0) == "<s><user>hi<end><bot>⟦ok<end>⟧<user>and<end><bot>⟦no<end>⟧"


def test_prompts_mix_with_the_targets_own_and_loops_are_left_out(target):
    prompts = [jspec.Prompt(0, ("a",), replies=("ab" * 20,)), jspec.Prompt(1, ("b",), replies=("fine",))]
    corpus = jspec.build_corpus(target, 150, prompts, replace(CORPUS, keep_replies=True, own_prompts=0.5), batch_size=4)
    texts = [target.tokenizer.decode(sample.token_ids.tolist()) for sample in corpus.samples]
    assert "bfine" in texts and len(texts) > 2 and not any("abababab" in text for text in texts)


def test_a_reply_is_cut_where_it_starts_to_loop(target):
    opening = "a fine and clean lead line "
    chat = jspec.Prompt(0, ("a", "b"), replies=(opening + "pq" * 12, "ok"))
    corpus = jspec.build_corpus(target, 6, [chat], replace(CORPUS, keep_replies=True))
    assert marked_sample(corpus, 0) == f"<s><user>a<end><bot>⟦{opening}pqpq⟧"
