import functools
import hashlib
import json
import threading
from collections import Counter
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

import jspec
from jspec.data import named_sets as module
from jspec.data.prompts import SPEC_BENCH_GROUPS, spread_over_categories

TEXT = "Où est la gare ?"
ROWS = {
    "spec-bench": {"question_id": 7, "turns": [TEXT], "reference": ["x"]},
    "openai": {"messages": [{"role": "user", "content": [{"type": "text", "text": TEXT}]}]},
    "sharegpt": {"conversations": [{"from": "human", "value": TEXT}, {"from": "gpt", "value": "Ici."}]},
    "alpaca": {"instruction": TEXT, "input": "", "output": "Ici."},
    "prompt": {"Prompt": TEXT},
    "question": {"QUESTION": TEXT},
}


def read(tmp_path, content, name="prompts.jsonl"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return jspec.load_prompts(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("form", ROWS)
def test_every_form_in_every_encoding(form, encoding, tmp_path):
    row = json.dumps(ROWS[form], ensure_ascii=False)
    for text, name in ((f"\r\n{row}\r\n\r\n", "a.jsonl"), (f"[\n{row},\n]", "a.json"), (f"{TEXT}\r\n\r\n", "a.txt")):
        assert [prompt.turns for prompt in read(tmp_path, text.encode(encoding), name)] == [(TEXT,)]


def test_a_conversation_keeps_its_system_prompt_and_replies(tmp_path):
    messages = [{"role": r, "content": c} for r, c in zip(["system", "user", "assistant", "user"], "sabc", strict=True)]
    (prompt,) = read(tmp_path, json.dumps({"messages": messages}))
    assert (prompt.system, prompt.turns, prompt.replies) == ("s", ("a", "c"), ("b",))


def test_a_row_with_no_id_gets_its_place(tmp_path):
    assert [p.id for p in read(tmp_path, '{"prompt": "a"}\n\n{"id": "x", "prompt": "b"}\n{"prompt_ids": [3]}')] == [
        0,
        "x",
        2,
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n\n", "holds no prompts"),
        ("first\nsecond\n", "line 1: this row is not valid JSON"),
        ('{"prompt": "a"}\n\0\n', "line 2: there is a NUL character"),
        (
            '{"id": 1, "prompt": "a"}\n\n{"id": "1", "prompt": "b"}',
            "line 3: an id is used twice .'1' is already on .*line 1",
        ),
        ('{"prompt": "a"}\n{"prompt": "b"', "line 2: this row is not valid JSON"),
        ('[{"prompt": "a"},\n{"answer": "b"}]', "row 2: there is no prompt"),
        ('[{"prompt": "a"}', "not a whole JSON array"),
        ('{"prompt": "a", "question": "b"}', "line 1: prompt and question give different prompts"),
        ('{"turns": []}', "line 1: the conversation is empty"),
        ('{"messages": [{"role": "tool", "content": "a"}]}', "the role 'tool'"),
        ('{"prompt_ids": [1.5]}', "prompt_ids must list token ids"),
        (b'{"prompt": "a"}\n{"prompt": "\xe9"}', "line 2: this is not UTF-8"),
    ],
)
def test_a_broken_file_names_the_file_line_and_cause(content, message, tmp_path):
    with pytest.raises(jspec.JspecError, match=rf"prompts\.jsonl.*{message}"):
        read(tmp_path, content)


def test_an_old_runs_limit_is_spread_over_the_categories():
    prompts = [jspec.Prompt(id, ("a",), category) for id, category in enumerate("aaaabbbc")]
    assert [prompt.id for prompt in spread_over_categories(prompts, 5)] == [0, 1, 4, 5, 7]


def test_spec_bench_is_fetched_once_and_checked(tmp_path, monkeypatch):
    source, content = tmp_path / "remote.jsonl", b'{"turns": ["a"]}'
    server = HTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setattr(module, "SPEC_BENCH_URL", f"http://127.0.0.1:{server.server_port}/{source.name}")
    monkeypatch.setattr(module, "SPEC_BENCH_SHA256", hashlib.sha256(content).hexdigest())
    with pytest.raises(jspec.JspecError, match=r"Cannot download.*404.*save it as"):
        jspec.load_prompts("spec-bench")
    source.write_bytes(content + b" ")
    with pytest.raises(jspec.JspecError, match="does not match the known hash"):
        jspec.load_prompts("spec-bench")
    source.write_bytes(content)
    fetched = jspec.load_prompts("spec-bench")
    server.shutdown()
    server.server_close()
    assert jspec.load_prompts("spec-bench") == fetched


def test_a_subset_keeps_spec_benchs_groups_in_proportion_and_so_does_a_limit(capsys):
    categories = [name for name, group in SPEC_BENCH_GROUPS.items() for _ in range(10 if group == "mt_bench" else 80)]
    prompts = [jspec.Prompt(id, ("hi",), category) for id, category in enumerate(categories)]

    def groups(*limit, **choice):
        return Counter(SPEC_BENCH_GROUPS[one.category] for one in jspec.load_prompts(prompts, *limit, **choice))

    assert list(groups(subset=6).values()) == [1] * 6 and list(groups(subset=48).values()) == [8] * 6
    assert len({one.category for one in jspec.load_prompts(prompts, subset=48)}) == 13
    assert {*jspec.load_prompts(prompts, subset=7)} < {*jspec.load_prompts(prompts, subset=20)}
    assert groups(category=["QA", "writing"]) == {"qa": 80, "mt_bench": 10}
    assert groups(category="mt_bench", subset=9) == {"mt_bench": 9} and not capsys.readouterr().err
    assert jspec.load_prompts(prompts, 26) == jspec.load_prompts(prompts, subset=26) and not capsys.readouterr().err
    with pytest.raises(jspec.JspecError, match="second spelling"):
        groups(6, subset=7)
    with pytest.raises(jspec.JspecError, match="Did you mean 'translation'"):
        groups(category="translate")
