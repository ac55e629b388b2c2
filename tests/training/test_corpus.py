import json
import re
import statistics
from dataclasses import replace

import jax
import pytest

import jspec
from jspec.cli import main
from jspec.corpus.inspection import marked_sample
from jspec.corpus.local import LocalReplier
from jspec.data import corpus_folder
from jspec.data.shard import Shard
from jspec.data.turn import Reply
from jspec.evaluation.conversations import check_prompts
from jspec.storage.identity import ResultStore
from tests.support.decoding import greedy
from tests.support.faults import interrupted
from tests.support.models import SPECIAL, TEMPLATE, checkpoint, random_prompts
from tests.support.paths import edit_json
from tests.support.training import CORPUS, rows_of, tiny_corpus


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

    monkeypatch.setattr(corpus_folder, "SHARD_TOKENS", 40)
    interrupted(monkeypatch, Shard, "write", 2, lambda: build(100))  # The last rescue fails too, as in a kill.
    (tmp_path / ".99.tmp.part-0-of-1-00002.arrow").write_text("half")
    assert rows_of(jspec.Corpus.load(tmp_path)) == rows_of(tiny_corpus()[: len(jspec.Corpus.load(tmp_path))])
    assert 100 <= build(100, batch_size=1).tokens < 300
    assert rows_of(build(300)) == rows_of(jspec.Corpus.load(tmp_path)) == rows_of(tiny_corpus())
    with pytest.raises(jspec.JspecError, match="seed was 0 and is now 1"):
        jspec.build_corpus(target, 400, config=replace(CORPUS, seed=1), out=tmp_path)


def test_only_the_assistants_turns_of_a_conversation_are_supervised(target):
    chat = jspec.Prompt(0, ("hi", "and"), replies=("ok", "no"))
    corpus = jspec.build_corpus(target, 6, [chat], replace(CORPUS, keep_replies=True))
    assert marked_sample(corpus, 0) == "<s><user>hi<end><bot>⟦ok<end>⟧<user>and<end><bot>⟦no<end>⟧"


def test_prompts_mix_with_the_targets_own(target):
    prompts = [jspec.Prompt(1, ("b",), replies=("fine",))]
    corpus = jspec.build_corpus(target, 150, prompts, replace(CORPUS, keep_replies=True, own_prompts=0.5), batch_size=4)
    texts = [target.tokenizer.decode(sample.token_ids.tolist()) for sample in corpus.samples]
    assert "bfine" in texts and len(texts) > 2


def test_a_written_reply_is_cut_where_it_starts_to_loop_unless_the_filter_is_off(target, monkeypatch, capsys):
    opening = "a fine and clean lead line "
    ids = target.tokenizer.encode_piece(opening + "pq" * 12)
    reply = Reply(ids, {"role": "assistant", "content": ""})
    monkeypatch.setattr(LocalReplier, "finished", lambda self: [(self._asked.pop(), reply)])
    corpus = jspec.build_corpus(target, None, [jspec.Prompt(0, ("a", "b"))])
    assert marked_sample(corpus, 0) == f"<s><user>a<end><bot>⟦{opening}pqpq⟧"
    said = capsys.readouterr().err
    assert "1 replies cut where they began to loop" in said and "1 replies left out: an earlier one looped" in said
    assert jspec.build_corpus(target, None, ["a"], jspec.CorpusConfig(loop_filter=False)).tokens == len(ids)


def test_parts_and_a_drafter_give_the_corpus_of_one_plain_process(target, tmp_path, capsys):
    prompts, config = random_prompts(9), replace(CORPUS, temperature=0.8, top_k=5, repetition_penalty=1.2)

    def build(config=config, **options):
        return jspec.build_corpus(target, None, prompts, config, batch_size=4, **options)

    whole = build()
    assert sorted(one.token_ids[: one.spans[0][0]].tolist() for one in whole) == sorted(prompts)
    assert rows_of(whole) != rows_of(build(replace(config, top_k=0)))
    build(shard=(2, 2), out=tmp_path)
    assert len(jspec.Corpus.load(tmp_path)) == 5 and "not finished (part-1-of-2)" in capsys.readouterr().err
    with corpus_folder.shard_writer(tmp_path, "part-0-of-2", None):  # Another process is at work on the other part.
        assert rows_of(build(shard=(1, 2), out=tmp_path, decoder=jspec.build_decoder(target, "ngram"))) == rows_of(
            whole
        )
    with pytest.raises(jspec.JspecError, match="parts was 2 and is now 3"):
        build(shard=(1, 3), out=tmp_path)


def test_each_written_turn_has_the_context_that_serving_gives_it(target):
    chats = [jspec.Prompt(id, (first, "ok")) for id, first in enumerate(["hi", "a cab", "be"])]
    corpus = jspec.build_corpus(target, None, chats, CORPUS, batch_size=4)
    served = jspec.evaluate(
        jspec.build_decoder(target), chats, CORPUS.settings(), jspec.EngineConfig(batch_size=4)
    ).samples
    ours = [
        (one.token_ids[:start].tolist(), one.token_ids[start:end].tolist())
        for one in corpus
        for start, end in one.spans
    ]
    assert sorted(ours) == sorted((one.prompt_ids, one.token_ids) for one in served)


def test_inspect_shows_what_a_file_would_become(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("prompt;completion\nhi;ok\n;no\nand;\n")
    assert main(["inspect", str(tmp_path / "a.csv"), "--target", str(checkpoint())]) == 0
    shown = capsys.readouterr().out
    assert "hi<end><bot>⟦ok<end>⟧" in shown and "and<end><bot>⟦(the target's reply)⟧" in shown
    assert "2 kept, 1 skipped" in shown and "a.csv, line 3" in shown and "--keep-replies and --bad-rows skip" in shown
    (tmp_path / "a.csv").write_text("prompt;completion\nhi;ok\n;no\n")
    line = (
        f"corpus --target {checkpoint()} --prompts {tmp_path}/a.csv --keep-replies --bad-rows skip --out {tmp_path}/c"
    )
    assert main(line.split()) == main(line.split()) == main(["inspect", f"{tmp_path}/c"]) == 0
    assert " 1 rows skipped: there is no prompt" in capsys.readouterr().out


def lengths(target, **given):
    config = jspec.CorpusConfig(**given).for_target(target)
    return config.max_new_tokens, config.max_length


@pytest.fixture
def reasoner(tmp_path):
    (tmp_path / "chat.jinja").write_text(f"{TEMPLATE}{{% if enable_thinking is false %}}<think></think>{{% endif %}}")
    return lambda **chat: jspec.load_target(checkpoint(), chat_template=str(tmp_path / "chat.jinja"), **chat)


def test_lengths_follow_the_target_and_what_is_given_wins(target, reasoner, monkeypatch):
    thinker = reasoner()
    assert lengths(target) == lengths(reasoner(thinking=False)) == (192, 1024) and lengths(thinker) == (8192, 8192)
    assert lengths(thinker, max_length=32768) == (32768, 32768) and lengths(thinker, max_new_tokens=192) == (192, 8192)
    assert lengths(target, max_new_tokens=2048) == (2048, 2880) and lengths(target, keep_replies=True) == (192, 4096)
    monkeypatch.setattr("jspec.corpus.config._LARGE_FROM", 1000)
    assert lengths(target) == (1024, 4096)
    size = sum(leaf.size for leaf in jax.tree.leaves(target))
    for least, expected in ((size, (1024, 4096)), (size + 1, (192, 1024))):
        monkeypatch.setattr("jspec.corpus.config._LARGE_FROM", least)
        assert lengths(jspec.load_target(checkpoint(), layers=False)) == expected  # Its unread layers count.


@pytest.mark.parametrize("in_a_store", [False, True])
def test_a_stored_corpus_keeps_the_default_lengths_that_it_had(in_a_store, reasoner, tmp_path):
    target, rows = reasoner(), [{"prompt": "a", "completion": letter} for letter in "bcd"]

    def build(tokens, **given):
        out = ResultStore(tmp_path / "corpora") if in_a_store else tmp_path / "corpora/one"
        return jspec.build_corpus(target, tokens, rows, jspec.CorpusConfig(keep_replies=True, **given), out=out)

    assert len(build(1, max_new_tokens=192, max_length=1024)) == 1
    (header,) = tmp_path.glob("corpora/*/corpus.json")
    edit_json(header, format_version=2)
    assert len(build(None)) == 3 and list(tmp_path.glob("corpora/*/corpus.json")) == [header]
    assert json.loads(header.read_text())["settings"]["max_new_tokens"] == 192


def test_a_dropped_system_message_is_counted_though_the_template_has_the_same_words(tmp_path, capsys):
    (tmp_path / "chat.jinja").write_text(
        "be brief" + TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    )
    target = jspec.load_target(checkpoint(), chat_template=str(tmp_path / "chat.jinja"))
    rows = [{"prompt": "a", "completion": "b", "system": system} for system in ("", "be brief")]
    jspec.build_corpus(target, None, rows, jspec.CorpusConfig(keep_replies=True))
    check_prompts(target, jspec.load_prompts(rows), CORPUS.settings(), None)
    found = re.findall(
        r"(\d) rows where the chat template leaves out a system message. The first: (.*)\.", capsys.readouterr().err
    )
    assert found == [("1", "row 2"), ("1", "prompt 1")]


def test_a_stop_string_that_is_a_special_token_ends_a_written_reply(target):
    def replies(corpus):
        return {tuple(one.token_ids[: one.spans[0][0]]): one.token_ids[one.spans[0][0] :].tolist() for one in corpus}

    whole = replies(tiny_corpus())
    token = statistics.mode(id for ids in whole.values() for id in ids[:-1] if id < len(SPECIAL))
    config = replace(CORPUS, stop=SPECIAL[token])
    stopped = replies(jspec.build_corpus(target, 300, config=config, batch_size=4))
    cut = {context: ids[: ids.index(token) + 1] for context, ids in whole.items() if token in ids[:-1]}
    assert cut.keys() & stopped.keys() and all(stopped.get(context, ids) == ids for context, ids in cut.items())
