"""A prompt that is too long or too deep is refused on every path, before it reaches the template or the tokenizer."""

import json

import pytest

import jspec
from jspec.data.encoding import encode
from jspec.models.text_limits import MAX_DEPTH

USER = {"role": "user", "content": "hi"}


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"a": value}
    return value


def tools_text(depth):
    return '[{"name": "f", "parameters": ' + '{"a": ' * depth + "1" + "}" * depth + "}]"


@pytest.mark.parametrize("text", ["ab " * 5_000_000, "中" * 3_000_000], ids=["15 MB", "9 MB in 3M characters"])
def test_a_prompt_that_is_too_long(text, target, tmp_path):
    (tmp_path / "a.txt").write_text(f"hi\n{text}")
    halves = {"turns": [text[: len(text) // 2]] * 2}
    for source in (tmp_path / "a.txt", ["hi", text], ["hi", jspec.Prompt(1, (text,))], ["hi", halves]):
        with pytest.raises(jspec.JspecError, match=" 2: this row has more than 8 MB of text"):
            jspec.load_prompts(source)
        assert len(jspec.load_prompts(source, bad_rows="skip")) == 1
    for row in ({"text": text}, {"prompt": "a", "completion": text}, {"prompt": "a", "tools": [{"name": text}]}):
        with pytest.raises(jspec.JspecError, match="row 1: this row has more than 8 MB"):
            jspec.build_corpus(target, None, [row], jspec.CorpusConfig(keep_replies=True))
    with pytest.raises(jspec.JspecError, match="The prompt has more than 8 MB"):
        encode(target.origin, text)


def test_the_limits_lie_above_what_users_bring():
    row = {"prompt": "word " * 1_000_000, "unused": "b" * 9_000_000, "tools": json.loads(tools_text(MAX_DEPTH - 5))}
    assert len(jspec.load_prompts([row])) == 1


@pytest.mark.parametrize("depth", [MAX_DEPTH, 982, 100_000])
def test_a_row_that_is_nested_too_deeply(depth, target, tmp_path):
    tools, text = [{"name": "f", "parameters": nested(depth)}], tools_text(depth)
    (tmp_path / "a.jsonl").write_text(f'{{"prompt": "hi"}}\n{{"prompt": "hi", "tools": {text}}}')
    (tmp_path / "a.tsv").write_text(f"prompt\ttools\nhi\t\nhi\t{text}")
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": text}]}
    rows = [{"prompt": "hi", "tools": tools}, {"prompt": "hi", "tools": text}, {"messages": [USER, call]}]
    rows += [{"id": tools, "prompt": "hi"}, jspec.Prompt(1, ("hi",), template_options={"tools": tools})]
    for source in (tmp_path / "a.jsonl", tmp_path / "a.tsv", *(["hi", row] for row in rows)):
        with pytest.raises(jspec.JspecError, match=r"(line|row) \d: this row has lists or objects nested more than"):
            jspec.build_corpus(target, None, source)
        assert len(jspec.load_prompts(source, bad_rows="skip")) == 1
    for prompt in ({"prompt": "hi", "tools": tools}, rows[-1], [USER | {"extra": tools}]):
        with pytest.raises(jspec.JspecError, match="nested more than 100 deep"):
            encode(target.origin, prompt)


def test_a_row_that_holds_itself():
    row = {"prompt": "hi"}
    row["tools"] = [row, row]
    with pytest.raises(jspec.JspecError, match="nested more than"):
        jspec.load_prompts([row])
