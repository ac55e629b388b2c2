"""Which file an option of an experiment or of a manifest is taken to name."""

import shutil
from functools import partial
from pathlib import Path

import pytest

from jspec.common.errors import JspecError
from jspec.common.options import flat_fields, to_flat
from jspec.core.settings import Settings
from jspec.evaluation.evaluate import plan_run
from jspec.storage.files import write_json
from jspec.storage.migrations.results import FORMAT
from jspec.workflows.bench import repeat
from jspec.workflows.experiment import _labels
from jspec.workflows.locations import beside, located, moved_with
from jspec.workflows.options import Run, resolve
from tests.support.paths import ROOT, write_rows

OPTIONS = flat_fields(Run)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("prompts", "hf://datasets/owner/name"),
        ("hidden_states", "http://localhost:8000/name"),
        ("draft", "owner/name"),
        ("target", "owner/name"),
        ("chat_template", "~/templates/name"),
    ],
)
def test_results_that_are_named_after_an_input_are_not_taken_for_it(option, value, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for folder in ("runs/name", "home/templates/name"):
        (tmp_path / folder).mkdir(parents=True)
    assert located(value, OPTIONS[option], partial(moved_with, tmp_path / "runs/name/summary.json")) == value


def test_a_head_is_found_after_its_parent_was_renamed(tmp_path):
    (tmp_path / "head").mkdir()
    (tmp_path / "head/config.json").touch()
    find = partial(moved_with, tmp_path / "bench/summary.json")
    assert located("gone/head", OPTIONS["draft"], find) == str(tmp_path / "head")


def test_no_code_is_taken_from_a_folder_that_is_shared(tmp_path):
    (tmp_path / "mine.py").touch()
    tmp_path.chmod(0o1700)
    find = partial(moved_with, tmp_path / "run/summary.json")
    assert located("gone/mine.py:Mine", OPTIONS["drafter"], find) == "gone/mine.py:Mine"


@pytest.mark.parametrize(("option", "value"), [("draft", "gsm8k"), ("prompts", "own"), ("target", "shipped")])
def test_a_name_is_built_in_only_for_the_option_that_knows_it(option, value, tmp_path):
    (tmp_path / value).mkdir()
    assert located(value, OPTIONS[option], partial(beside, tmp_path)) == str(tmp_path / value)


def test_a_system_prompt_that_begins_with_a_file_name_stays_as_it_is(tmp_path):
    (tmp_path / "main.py").touch()
    assert located("main.py: review it", OPTIONS["system"], partial(beside, tmp_path)) == "main.py: review it"


def test_a_cells_name_loses_only_the_folder_that_was_put_in_front():
    cell = {"drafter": "ngram+a/mine.py:Mine", "draft": "a/data/head"}
    assert _labels(cell, {}, Path("a")) == {"drafter": "ngram+mine.py:Mine", "draft": "data/head"}


def test_a_repeat_refuses_another_scorer_of_the_same_name(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/release/99d429a/target", tmp_path / "target").parent)
    write_rows(Path("prompts.jsonl"), [{"turns": ["hi"], "answer": "a"}])
    Path("mine").mkdir()
    Path("mine/scores.py").write_text("def score(text, answer):\n    return 1.0\n")
    run = resolve(Run, {"target": "target", "prompts": "prompts.jsonl", "scorer": "mine/scores.py:score"})
    _, described = plan_run(
        run.load(), run.load_prompts(), Settings(max_new_tokens=2), run.engine, measures=run.measures
    )
    write_json(Path("run/summary.json"), FORMAT.header(manifest=described | {"options": to_flat(run)}))
    monkeypatch.setattr("jspec.workflows.bench.bench", lambda run, *_, **__: run.measures.scorer)
    Path("mine/scores.py").rename("scores.py")
    assert repeat("run", "again") == f"{tmp_path}/scores.py:score"
    Path("scores.py").write_text("def score(text, answer):\n    return 0.0\n")
    with pytest.raises(JspecError, match="source code of your own method has changed"):
        repeat("run", "again")
