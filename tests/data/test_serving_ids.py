"""Training ids are serving ids, by transformers' account. The templates are model-written, after real families'."""

import json

import numpy as np
import pytest
import transformers

import jspec
from jspec.corpus.inspection import marked
from tests.support.models import write_model
from tests.support.tokenizers import write_small_tokenizer

TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
CALLS = "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
LOOP = "{% for m in messages %}"
TEMPLATES = {
    "chatml": LOOP + "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    # Only the last reply keeps its reasoning.
    "qwen3": TOOLS + LOOP + "<|im_start|>{{ m.role }}\n{% set text = m.content.split('</think>')[-1].lstrip() %}"
    "{% if m.role == 'assistant' and loop.last %}<think>\n{{ m.reasoning_content or ('</think>' in m.content and "
    "m.content.split('</think>')[0].split('<think>')[-1].strip()) or '' }}{{ '\n' }}</think>\n\n{% endif %}{{ text }}"
    + CALLS + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}",
    # It opens the tag itself, and never shows reasoning.
    "r1": LOOP + "<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1].lstrip() }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}",
    "llama2": LOOP + "{% if m.role == 'user' %}{{ bos_token }}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}",
}  # fmt: skip
KEEP = jspec.CorpusConfig(keep_replies=True)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def folder(request, tmp_path_factory):
    folder = write_small_tokenizer(tmp_path_factory.mktemp(request.param), request.param)
    end = transformers.AutoTokenizer.from_pretrained(folder).eos_token_id
    write_model(folder, vocab_size=320, max_position_embeddings=1024, num_hidden_layers=1, eos_token_id=end)
    return folder


def load(folder, template):
    (folder / "own.txt").write_text(TEMPLATES.get(template, ""))
    return jspec.load_target(folder, chat_template=str(folder / "own.txt") if template else "none", layers=False)


def supervised_texts(target, corpus):
    return [part.partition("⟧")[0] for one in corpus for part in marked(one, target.tokenizer).split("⟦")[1:]]


def assert_contexts_are_served(folder, template, row, corpus):
    theirs, messages = transformers.AutoTokenizer.from_pretrained(folder), row["messages"]
    options = {key: value for key, value in row.items() if key != "messages"} | {"chat_template": TEMPLATES[template]}
    places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    served = [
        theirs.apply_chat_template(messages[:at], add_generation_prompt=True, **options)["input_ids"] for at in places
    ]
    assert [one.token_ids[:start].tolist() for one in corpus for start, _ in one.spans] == served


def conversation(first, **extras):
    return [
        {"role": "user", "content": "why is the sea salty"},
        {"role": "assistant", "content": first, **extras},
        {"role": "user", "content": "héllo"},
        {"role": "assistant", "content": "the sky"},
    ]


THOUGHT, NO_THOUGHT = "<think>\nhm\n</think>\n\n", "<think>\n\n</think>\n\n"
PLAIN, INLINE = conversation("a b"), conversation(f"{THOUGHT}a b")
APART = conversation("a b", reasoning_content="hm")
END = "<|im_end|>"


@pytest.mark.parametrize(
    ("template", "row", "samples", "replies"),
    [
        ("chatml", {"messages": PLAIN}, 1, [f"a b{END}", f"the sky{END}"]),
        ("chatml", {"messages": INLINE}, 1, [f"{THOUGHT}a b{END}", f"the sky{END}"]),
        ("llama2", {"messages": PLAIN}, 1, [" a b </s>", " the sky </s>"]),
        *(("qwen3", {"messages": m}, 2, [f"{THOUGHT}a b{END}", f"{NO_THOUGHT}the sky{END}"]) for m in (INLINE, APART)),
        ("qwen3", {"messages": APART, "enable_thinking": False}, 2, [f"a b{END}", f"the sky{END}"]),
        *(
            ("r1", {"messages": m}, 2, [f"hm\n</think>\n\na b{END}", f"\n</think>\n\nthe sky{END}"])
            for m in (INLINE, APART)
        ),
    ],
)
def test_only_what_the_target_would_generate_is_supervised(folder, template, row, samples, replies, capsys):
    target = load(folder, template)
    corpus = jspec.build_corpus(target, None, [row], KEEP)
    assert_contexts_are_served(folder, template, row, corpus)
    assert (len(corpus), supervised_texts(target, corpus)) == (samples, replies) and target._model is None
    assert ("1 replies whose reasoning is left out" in capsys.readouterr().err) == ("enable_thinking" in row)


def test_tool_calls_are_supervised_and_their_answers_are_not(folder, capsys):
    call = {"name": "tide", "arguments": {"sea": "é"}}
    row = {"messages": conversation("", tool_calls=[{"type": "function", "function": call}])}
    row["messages"][2], row["tools"] = (
        {"role": "tool", "content": "high"},
        [{"type": "function", "function": {"name": "tide"}}],
    )
    target = load(folder, "qwen3")
    corpus = jspec.build_corpus(target, None, [row], KEEP)
    assert_contexts_are_served(folder, "qwen3", row, corpus)
    assert (
        supervised_texts(target, corpus)[0] == f"{NO_THOUGHT}<call>{json.dumps(call, ensure_ascii=False)}</call>{END}"
    )

    target, rows = load(folder, "chatml"), [row, {"messages": row["messages"]}, {"messages": PLAIN}]
    with pytest.raises(jspec.JspecError, match="the chat template has no form for tool"):
        jspec.build_corpus(target, None, rows, KEEP)
    assert len(jspec.build_corpus(target, None, rows, KEEP, bad_rows="skip")) == 1
    assert capsys.readouterr().err.count("1 rows skipped: the chat template has no form for tool") == 2


def test_a_base_model_trains_on_documents_pairs_and_ids(folder, capsys):
    target = load(folder, None)

    def texts(row, **options):
        corpus = jspec.build_corpus(target, None, [row], jspec.CorpusConfig(**options))
        return [marked(one, target.tokenizer).removeprefix("<s>").strip() for one in corpus], corpus

    assert texts({"prompt": "the sea", "completion": " is salty"}, keep_replies=True)[0] == ["the sea⟦ is salty</s>⟧"]
    assert texts({"prompt": "the se", "completion": "a is"}, keep_replies=True)[0] == ["the se⟦a is</s>⟧"]
    document = "the sea is salty " * 9
    corpus, whole = texts({"text": document}, max_length=8)[1], target.tokenizer.encode(document)
    assert np.concatenate([one.token_ids for one in corpus]).tolist() == [*whole, target.tokenizer.end_token]
    assert corpus[0].spans == ((1, 8),) and "1 documents split at max_length" in capsys.readouterr().err
    for mask in ({"loss_mask": [0, 0, 1, 0, 1]}, {"labels": [-100, -100, 7, -100, 9]}):
        (sample,) = texts({"input_ids": [5, 6, 7, 8, 9], **mask})[1]
        assert sample.token_ids.tolist() == [5, 6, 7, 8, 9] and sample.spans == ((2, 3), (4, 5))
    with pytest.raises(jspec.JspecError, match="row 1: a token id is not in the target's vocabulary"):
        texts({"input_ids": [5, 999]})


def test_a_kept_reply_is_never_cut_for_repeating_and_every_cut_is_counted(folder, capsys):
    target, code = load(folder, "chatml"), "x = q(z);\n" * 20
    rows = [{"messages": conversation(code)}]
    assert supervised_texts(target, jspec.build_corpus(target, None, rows, KEEP))[0] == code + END
    assert "Nothing was left out or cut" in capsys.readouterr().err
    jspec.build_corpus(target, None, rows, jspec.CorpusConfig(keep_replies=True, max_length=60))
    said = capsys.readouterr().err
    assert "1 replies cut at max_length. The first: row 1" in said and "1 replies left out: what comes before" in said
