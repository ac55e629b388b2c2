"""Every format and published layout, from stand-ins with the same columns. No real data set is downloaded."""

import csv
import io
import json
import math
import random
from pathlib import Path

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jspec
from jspec.data import readers
from jspec.data.named_sets import HUB_SETS

TEXTS = ['Où est "la" gare, ou; le port?', "two\nlines", "007"]
ROWS = [{"id": id, "category": "qa", "prompt": text} for id, text in enumerate(TEXTS, 5)]
EXPECTED = [jspec.Prompt(id, (text,), "qa") for id, text in enumerate(TEXTS, 5)]


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    kind, table = readers.kind_of(path), pa.Table.from_pylist(rows)
    if kind == ".parquet":
        pq.write_table(table, path, row_group_size=2)
    elif kind == ".arrow":
        with (pa.ipc.new_stream if "stream" in path.name else pa.ipc.new_file)(str(path), table.schema) as file:
            file.write_table(table)
    else:
        with pa.output_stream(str(path)) as file:
            text = sheet(rows, "," if kind == ".csv" else "\t") if kind in readers.SHEETS else None
            file.write((text or (json.dumps(rows) if kind == ".json" else "\n".join(map(json.dumps, rows)))).encode())
    return path


def sheet(rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([rows[0].keys(), *(row.values() for row in rows)])
    return text.getvalue()


FILES = ["a.jsonl", "a.json", "a.csv", "a.TSV", "a.parquet", "a.arrow", "stream.arrow", "a.jsonl.gz", "a.csv.zst"]


@pytest.mark.parametrize("name", FILES)
def test_every_format(name, tmp_path):
    assert jspec.load_prompts(write(tmp_path / name, ROWS)) == EXPECTED


@pytest.mark.parametrize("name", [name for name in FILES if name not in ("a.jsonl", "a.csv", "a.TSV")])
def test_a_cut_off_file_is_refused_by_name_even_when_rows_are_skipped(name, tmp_path):
    path = write(tmp_path / name, ROWS)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(jspec.JspecError, match=name):
        jspec.load_prompts(tmp_path, bad_rows="skip")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_spreadsheet_as_people_save_it(delimiter, encoding, tmp_path):
    header, body = sheet(ROWS, delimiter).split("\r\n", 1)
    empty = f"{delimiter * 2}\r\n"
    text = (
        f"My prompts{empty}{empty}{header.upper().replace(delimiter, f' {delimiter}')}{delimiter}\r\n\r\n{body}{empty}"
    )
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    assert jspec.load_prompts(tmp_path / "a.csv") == EXPECTED


def test_a_sheet_with_one_column_or_unknown_names(tmp_path):
    (path := tmp_path / "a.csv").write_text('Ask\nyes, or no; or not\n"a ""b"", c"\n')
    with pytest.raises(jspec.JspecError, match=r"no header that names.*--column"):
        jspec.load_prompts(path)
    assert [one.turns for one in jspec.load_prompts(path, column="ASK")] == [("yes, or no; or not",), ('a "b", c',)]
    path.write_text('id, prompt\n1.0, "yes, or no"\n')
    assert jspec.load_prompts(path) == [jspec.Prompt(1, ("yes, or no",))]
    path.write_text("query,type\nHow?,question\nIt broke,complaint\n")
    with pytest.raises(jspec.JspecError, match="no header that names"):
        jspec.load_prompts(path)
    path.write_text("id,prompt\n1,yes, or no\n")
    with pytest.raises(jspec.JspecError, match="line 2: this row has more cells"):
        jspec.load_prompts(path)


def test_folders_patterns_paths_and_objects(tmp_path, capsys):
    shards = [
        write(tmp_path / f"set/train-{number}.parquet", [row]) for number, row in zip((1, 2, 10), ROWS, strict=True)
    ]
    for name in ("README.txt", "state.json", ".hidden.jsonl"):
        (tmp_path / "set" / name).write_text("no prompt")
    for source in (
        tmp_path / "set",
        f"{tmp_path}/**/train-*",
        f"{tmp_path}/set/*",
        shards,
        ROWS,
        iter(ROWS),
        pa.Table.from_pylist(ROWS),
    ):
        assert jspec.load_prompts(source) == EXPECTED
    assert (
        jspec.load_prompts([str(shards[0])])[0].turns == (str(shards[0]),) and "Path objects" in capsys.readouterr().err
    )
    write(tmp_path / "set/test-1.parquet", ROWS)
    with pytest.raises(jspec.JspecError, match="holds the splits test, train"):
        jspec.load_prompts(tmp_path / "set")
    with pytest.raises(jspec.JspecError, match="one split of a data set"):
        jspec.load_prompts({"train": ROWS})


def chat(*turns, role="role", content="content"):
    return [{role: name, content: text} for name, text in turns]


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": chat(("human", "q"), ("gpt", "a"), role="from", content="value"), "source": "blend"},
        {"prompt": "q", "prompt_id": "f0", "messages": chat(("user", "q"), ("assistant", "a"))},
        {"messages": json.dumps(chat(("user", "q"), ("assistant", "a")))},
        {"id": "0", "data": ["q", "a"]},
        {"instruction": "q", "input": "", "output": "a", "text": "Below is"},
        {"question": "q", "answer": "a"},
        {"problem": "q", "solution": "a", "answer": "4", "subject": "Algebra", "level": 2},
        {"task_id": "HumanEval/0", "prompt": "q", "canonical_solution": "a", "test": "t", "entry_point": "f"},
        {"task_id": 11, "text": "q", "code": "a", "test_list": ["assert f()"]},
        {"prompt": "q", "completion": "a"},
        {"prompt": chat(("user", "q")), "completion": chat(("assistant", "a"))},
    ],
)
def test_published_layouts(row, tmp_path):
    (prompt,) = jspec.load_prompts(write(tmp_path / "a.parquet", [row]))
    assert prompt.messages(prompt.answers) == chat(("user", "q"), ("assistant", "a")) and not prompt.is_document


def test_a_completion_ends_a_long_prompt_and_tools_that_are_not_definitions_are_ignored():
    turns = chat(("user", "q"), ("assistant", "a"), ("user", "r"), ("assistant", "b"))
    for odd in ({"tools": ["search"]}, {"functions": "add, sub"}, {"chat_template_kwargs": {"tools": None}}):
        (prompt,) = jspec.load_prompts([{"prompt": turns[:3], "completion": turns[3:], **odd}])
        assert prompt.messages(prompt.answers) == turns and not prompt.template_options


def test_a_sets_name_wins_over_a_folder_unless_it_is_given_as_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "gsm8k/a.jsonl", ROWS).parents[1])
    assert jspec.load_prompts("./gsm8k") == jspec.load_prompts(Path("gsm8k")) == EXPECTED
    write(tmp_path / "hub/main/test-0.parquet", [{"question": "Q", "answer": "4"}])
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: str(tmp_path / "hub"))
    assert [one.answer for one in jspec.load_prompts("gsm8k")] == ["4"]


@pytest.mark.parametrize(
    ("spelled", "revision"),
    [
        ("refs/convert/parquet", "refs/convert/parquet"),
        ("refs%2Fconvert%2Fparquet", "refs/convert/parquet"),
        ("refs/pr/12", "refs/pr/12"),
        ("team%2fbranch", "team/branch"),
        ("refs", "refs"),
    ],
)
@pytest.mark.parametrize("inside", ["", "/default/a.jsonl"])
def test_a_hub_revision_may_have_slashes(spelled, revision, inside, tmp_path, monkeypatch):
    write(tmp_path / "default/a.jsonl", ROWS)
    asked = {}
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda _, **given: asked.update(given) or str(tmp_path))
    assert jspec.load_prompts(f"hf://datasets/a/b@{spelled}{inside}") == EXPECTED and asked["revision"] == revision


def test_a_reply_in_a_column_that_the_first_release_ignored_leaves_a_prompts_identity_alone():
    (prompt,) = jspec.load_prompts([{"question": "q", "answer": "a"}])
    assert prompt.identity() == jspec.Prompt(0, ("q",)).identity() != prompt.identity(with_answers=True)


def test_tool_calls_read_alike_from_json_and_from_a_table_that_pads_them(tmp_path):
    def row(arguments):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
        return {"messages": [*chat(("user", "q")), call, *chat(("tool", "7"))], "tools": [{"name": "f"}]}

    tabled = jspec.load_prompts(write(tmp_path / "a.parquet", [row({"a": 1}), row({"b": "x"})]))
    as_text = jspec.load_prompts([row('{"a": 1}'), row('{"b": "x"}')])
    assert [one.identity() for one in tabled] == [one.identity() for one in as_text]
    assert tabled[0].turn_count == 2 and tabled[0].messages(["ignored"])[-1] == {"role": "tool", "content": "7"}


ODD = {
    "starts with the role 'assistant'": {"messages": chat(("assistant", "a"), ("user", "q"))},
    "a message is empty": {"messages": chat(("user", "q"), ("assistant", " "))},
    "two user turns are in a row": {"messages": chat(("user", "q"), ("user", "q"))},
    "an id is used twice": {"id": 5, "prompt": "q"},
    "a role is unknown": {"messages": chat(("narrator", "q"))},
}


def test_odd_rows_are_refused_by_their_place_or_counted_by_cause(tmp_path, capsys):
    path = tmp_path / "a.json"
    for cause, row in ODD.items():
        path.write_text(json.dumps([*ROWS, row]))
        with pytest.raises(jspec.JspecError, match=rf"a\.json, row 4: .*{cause}.*--bad-rows skip"):
            jspec.load_prompts(path)
    path.write_text(json.dumps([*ROWS, *ODD.values(), *ODD.values()]))
    assert jspec.load_prompts(path, bad_rows="skip") == EXPECTED
    lines = capsys.readouterr().err.splitlines()
    for number, cause in enumerate(ODD, 4):
        assert sum(" 2 rows skipped" in line and cause in line and f"row {number}." in line for line in lines) == 1


@pytest.mark.parametrize("seed", range(21))
def test_json_reads_alike_as_an_array_as_indented_objects_and_as_lines(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(readers, "_WINDOW", rng.randrange(9, 60))
    monkeypatch.setattr(readers, "MAX_ROW_SIZE", 600)
    rows = [
        {"prompt": "".join(rng.choices('a"\\\n]é😀,{', k=rng.randrange(40))) + "x", "n": [-1.5e3, math.nan, None]}
        for _ in range(40)
    ]
    lines, indented = ([json.dumps(row, indent=by, ensure_ascii=seed % 2) for row in rows] for by in (None, 2))
    broken = [*lines[:4], lines[4][: rng.randrange(1, 12)], *lines[4:]]
    text = [
        f"[{','.join(map(rng.choice, zip(lines, indented, strict=True)))},]",
        "\n".join(indented),
        "\n".join(broken),
    ]
    (tmp_path / "a.json").write_text(text[seed % 3])
    found = jspec.load_prompts(tmp_path / "a.json", bad_rows="skip")
    assert [one.turns[0] for one in found] == [row["prompt"] for row in rows]


def test_half_a_character_in_an_array_is_a_bad_row_and_a_row_that_never_ends_is_refused(tmp_path, monkeypatch):
    (path := tmp_path / "a.json").write_text('[{"prompt": "a\\ud83d b"}, {"prompt": "c"}]')
    assert [one.turns for one in jspec.load_prompts(path, bad_rows="skip")] == [("c",)]
    monkeypatch.setattr(readers, "MAX_ROW_SIZE", 1000)
    monkeypatch.setattr(readers, "_WINDOW", 100)
    path.write_text(json.dumps([{"prompt": text} for text in ("a", "b" * 9000)]))
    with pytest.raises(jspec.JspecError, match=r"row 2: .*this row is larger than"):
        jspec.load_prompts(path, bad_rows="skip")


def test_json_in_a_text_file_is_refused_and_other_brackets_are_text(tmp_path):
    path = tmp_path / "a.txt"
    for text in ("\n" + "\n".join(map(json.dumps, ROWS)), json.dumps(ROWS, indent=2)):
        path.write_text(text, encoding="utf-8-sig")
        with pytest.raises(jspec.JspecError, match=r"holds JSON.*Rename it to \.jsonl"):
            jspec.load_prompts(path, bad_rows="skip")
    for text in ("[INST] hi", "{name} is who?"):
        path.write_text(text)
        assert jspec.load_prompts(path)[0].turns == (text,)


@pytest.mark.parametrize("name", ["prompts", "a.xlsx", "a.jsonl.xz"])
def test_a_suffix_that_names_no_format_is_refused(name, tmp_path):
    (tmp_path / name).write_text('{"prompt": "a"}')
    with pytest.raises(jspec.JspecError, match=r"must say its format. Save it as one of \.jsonl"):
        jspec.load_prompts(tmp_path / name)


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "a.parquet"])
def test_a_row_over_the_size_limit(name, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_ROW_SIZE", 1000)
    monkeypatch.setattr(readers, "_WINDOW", 100)
    path = tmp_path / name
    path.write_text(f"a\n{'b' * 9000}\nc") if name == "a.txt" else write(
        path, [{"prompt": t} for t in ("a", "b" * 9000, "c")]
    )
    with pytest.raises(jspec.JspecError, match=" 2: this row is larger than"):
        jspec.load_prompts(path)
    assert [one.turns for one in jspec.load_prompts(path, bad_rows="skip")] == [("a",), ("c",)]


STAND_INS = {
    "mt-bench": ("raw/question.jsonl", {"question_id": 81, "category": "writing", "turns": ["Q", "R"]}, "Q"),
    "gsm8k": ("main/test-00000-of-00001.parquet", {"question": "Q", "answer": "#### 4"}, "Q\nThink step by step"),
    "math500": (
        "test.jsonl",
        {"problem": "Q", "solution": "s", "answer": "4", "subject": "a", "unique_id": "u"},
        "\\boxed{}.",
    ),
    "humaneval": (
        "openai_humaneval/test-00000-of-00001.parquet",
        {"task_id": "H/0", "prompt": "Q\n"},
        "```python\nQ\n```",
    ),
    "mbpp": ("full/test-00000-of-00001.parquet", {"task_id": 11, "text": "Q", "test_list": ["A", "B"]}, "tests:\nA\nB"),
    "alpaca": ("data/train-00000-of-00001-a09b.parquet", {"instruction": "Q", "input": "I", "output": "A"}, "Q\n\nI"),
}


@pytest.mark.parametrize("name", HUB_SETS)
def test_a_set_by_name_is_fetched_at_its_pinned_revision(name, tmp_path, monkeypatch):
    file, row, wording = STAND_INS[name]

    def download(repo, repo_type, revision, allow_patterns):
        assert (repo, repo_type, len(revision)) == (HUB_SETS[name].repo, "dataset", 40)
        for wanted in huggingface_hub.utils.filter_repo_objects(
            [file, "other/test-0.parquet"], allow_patterns=allow_patterns
        ):
            write(tmp_path / wanted, [row])
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    (prompt,) = jspec.load_prompts(name)
    assert wording in prompt.turns[0] and not (tmp_path / "other").exists()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: 1 / 0)
    with pytest.raises(jspec.JspecError, match=f"Cannot download hf://datasets/{HUB_SETS[name].repo}"):
        jspec.load_prompts(name)
