"""A run is known by what its inputs hold, and not by where they lie."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest

import jspec
from jspec.cli import main
from jspec.common.options import flat_fields
from jspec.engine.batch import Batch
from jspec.identity import describe
from jspec.storage.identity import by_content, differences
from jspec.workflows.locations import beside, located, moved_with
from jspec.workflows.options import Run
from tests.support.paths import ROOT, read_rows
from tests.support.training import tiny_corpus

pytestmark = pytest.mark.usefixtures("one_batch_size")


@pytest.fixture(params=["6d2745a", "99d429a"])
def moved(request, tmp_path, monkeypatch):
    """A release's folder, with its target and prompts, in another place. Its experiment also has another name."""
    folder = shutil.copytree(ROOT / "tests/release" / request.param, tmp_path / "moved")
    (folder / "experiment").rename(folder / "renamed")
    monkeypatch.chdir(tmp_path)
    return folder


def test_a_moved_experiment_runs_nothing_again(moved, monkeypatch):
    def work():
        return sorted((moved / "renamed").glob("*/*"))

    before = work()
    monkeypatch.setattr(Batch, "__init__", None)
    assert list(jspec.run_experiment(moved / "experiment.toml", moved / "renamed")) == ["eagle", "ngram"]
    assert work() == before


def test_a_moved_run_is_finished(moved, capsys):
    inputs = f"--target {moved}/target --prompts {moved}/prompts.jsonl --drafter eagle --draft {moved}/head"
    line = f"bench {inputs} --verifier rejection --max-new-tokens 12 --temperature 1 --out {moved}/rejection"
    assert main(line.split()) == 0 and "already finished" in capsys.readouterr().err


def test_a_cell_of_a_moved_experiment_is_repeated_with_its_trained_head(moved):
    cell = moved / "renamed" / json.loads((moved / "renamed/experiment.json").read_text())["cells"][0]["folder"]
    assert main(["bench", "--repeat", str(cell), "--out", "again"]) == 0
    again, first = (read_rows(Path(folder, "samples.jsonl")) for folder in ("again", cell))
    assert [(row["token_ids"], row["rounds"]) for row in again] == [(row["token_ids"], row["rounds"]) for row in first]


def test_a_corpus_to_search_counts_by_its_tokens(target, tmp_path):
    def described(name, corpus):
        corpus.save(tmp_path / name)
        return by_content(describe(jspec.build_decoder(target, "ngram", drafter_options={"corpus": tmp_path / name})))

    first, corpus = described("first", tiny_corpus()), tiny_corpus()
    assert differences(first, described("copy", corpus)) == []
    (change,) = differences(first, described("shorter", corpus.first(corpus.tokens // 2)))
    assert change.startswith("drafter.weights was")


@pytest.mark.parametrize(
    ("option", "value", "expected"),
    [
        ("prompts", "mt-bench", "mt-bench"),
        ("prompts", "./mt-bench", "HERE/mt-bench"),
        ("prompts", "*.py", "HERE/*.py"),
        ("prompts", "absent.jsonl", "absent.jsonl"),
        ("draft", "shipped", "shipped"),
        ("draft", "ngram", "HERE/ngram"),
        ("drafter", "ngram+mine.py:Mine", "ngram+HERE/mine.py:Mine"),
        ("scorer", "mine.py:score", "HERE/mine.py:score"),
        ("system", "mine.py", "mine.py"),
    ],
)
def test_a_name_wins_over_a_folder_and_only_paths_are_looked_for(option, value, expected, tmp_path):
    for name in ("mt-bench", "shipped", "ngram"):
        (tmp_path / name).mkdir()
    (tmp_path / "mine.py").touch()
    for find in (partial(beside, tmp_path), partial(moved_with, tmp_path / "run/summary.json")):
        # A pattern with no folder before it is not looked for above a run, where it could match anything.
        found = value if "*" in value and find.func is moved_with else expected.replace("HERE", str(tmp_path))
        assert located(value, flat_fields(Run)[option], find) == found
