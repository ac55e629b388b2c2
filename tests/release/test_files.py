"""What a release stored opens, resumes and repeats. Each release wrote its folder here, by write_files.py."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jspec
from jspec.cli import main
from jspec.devices.tuning_file import read_tuning, tuning_file
from jspec.engine.batch import Batch
from jspec.evaluation import recordings
from jspec.hidden_states.local import LocalSource
from jspec.models.weights import weights_digest
from tests.support.heads import draft_logits
from tests.support.marks import slow
from tests.support.paths import edit_json, read_rows
from tests.support.training import rows_of

pytestmark = pytest.mark.usefixtures("one_batch_size")
HERE = Path(__file__).parent
FIRST, RELEASES = "6d2745a", ("6d2745a", "99d429a")
COMMANDS = json.loads((HERE / "commands.json").read_text())
LINES = {name: line for lines in COMMANDS.values() for name, line in lines.items()}
FINISHED = [(release, name) for release in RELEASES for name in COMMANDS["every release"] | COMMANDS[release]]
first_release_only = pytest.mark.parametrize("release", [FIRST], indirect=True)


@pytest.fixture(autouse=True, params=RELEASES)
def release(request, tmp_path, monkeypatch):
    """The release's own folder. The test runs in a copy of it."""
    monkeypatch.chdir(shutil.copytree(HERE / request.param, tmp_path / "copy"))
    return HERE / request.param


def run(line, out=None):
    assert main((line if out is None else f"{line.rpartition('--out')[0]} --out {out}").split()) == 0


def assert_same_samples(folder, released):
    keys = "id", "turn", "prompt_ids", "token_ids", "text", "finish_reason", "rounds"
    ours, theirs = (read_rows(Path(one, "samples.jsonl")) for one in (folder, released))
    assert [[row[key] for key in keys] for row in ours] == [[row[key] for key in keys] for row in theirs]


def test_the_hash_of_weights_is_the_releases():
    released = json.loads(Path("results/summary.json").read_text())["manifest"]["target"]["weights"]
    assert weights_digest(jspec.load_target("target")) == released


@pytest.mark.parametrize(("release", "name"), FINISHED, indirect=["release"])
def test_finished_work_is_recognised_and_not_done_again(name, monkeypatch):
    def work():
        return [sorted(Path(name).rglob(file)) for file in ("corpus.json", "summary.json", "model.safetensors")]

    before = work()
    monkeypatch.setattr(Batch, "__init__", None)
    monkeypatch.setattr("jspec.training.loop.Run.fit", None)
    run(LINES[name])
    assert work() == before


@pytest.mark.parametrize(
    ("release", "name"),
    [
        *itertools.product(RELEASES, ("results", "rejection")),
        ("99d429a", "limited"),
        *slow((FIRST, "with-shipped-head")),
    ],
    indirect=["release"],
)
def test_a_repeat_gives_the_same_text_and_rounds_for_a_seed(release, name, monkeypatch):
    # A baseline would compile each stage of the round apart, to time it. test_evaluate.py checks that.
    monkeypatch.setattr("jspec.evaluation.timing.stage_seconds", lambda decoder, results: None)
    run(f"bench --repeat {name} --out again")
    assert_same_samples("again", release / name)


def test_results_traces_and_an_experiment_open():
    results, stored = jspec.Results.load("results"), json.loads(Path("results/summary.json").read_text())
    renewed = {"format_version", "acceptance_interval", "manifest", "round_seconds"}  # Migrated, or worked out anew.
    summary = json.loads(json.dumps(results.summary))
    for key in stored.keys() - renewed:  # From Python 3.12 on, `sum` rounds the last digit otherwise.
        kept = pytest.approx(stored[key], rel=1e-14) if isinstance(stored[key], float) else stored[key]
        assert summary[key] == kept, key
    (low, high), (old_low, old_high) = summary["acceptance_interval"], stored["acceptance_interval"]
    assert low < old_low < old_high < high
    for key in ("name", "options", "source", "weights"):
        assert summary["manifest"]["drafter"][key] == stored["manifest"]["drafter"][key]
    assert results.traces == read_rows("results/traces.jsonl") != []
    for folder in ("results", "rejection", "experiment"):
        assert "acceptance length" in jspec.write_report(folder).read_text()


def test_an_unfinished_run_goes_on(release):
    run(LINES["results"], "unfinished-results")
    assert_same_samples("unfinished-results", release / "results")
    assert jspec.Results.load("unfinished-results").summary["timed_samples"] == 2


def test_a_recording_serves_with_no_target_pass(release, monkeypatch):
    monkeypatch.setattr(recordings, "_record", None)
    run(LINES["replayed"], "again")
    assert_same_samples("again", release / "replayed")


def test_a_recording_does_not_serve_a_tokenizer_that_has_changed():
    edit_json(Path("target/tokenizer.json"), normalizer={"type": "Replace", "pattern": {"String": "i"}, "content": "a"})
    before = len(recordings.list_recordings("recordings"))
    run(LINES["replayed"], "again")
    assert len(recordings.list_recordings("recordings")) == before + 1


def test_a_corpus_is_extended_and_written_alike(release):
    run(LINES["corpus"].replace("--tokens 60", "--tokens 90"))
    run(LINES["corpus"].replace("--tokens 60", "--tokens 90"), "fresh")
    released, extended, fresh = (rows_of(jspec.Corpus.load(one)) for one in (release / "corpus", "corpus", "fresh"))
    assert released == extended[: len(released)] != extended == fresh
    first_format = read_rows(HERE / FIRST / "corpus/samples.jsonl")
    assert [row["token_ids"] for row in released] == [row["token_ids"] for row in first_format]


@pytest.mark.parametrize(
    ("release", "folder"),
    [*itertools.product(RELEASES, ["unfinished-head"]), (FIRST, "taps[2,4]")],
    indirect=["release"],
)
def test_training_resumes_from_a_checkpoint_and_a_feature_cache(folder, monkeypatch, capsys):
    Path("unfinished-head").rename(folder)
    if "[" in folder:  # Under such a path the release wrote only the parts.
        Path(folder, "checkpoints/2/default/manifest.ocdbt").unlink()
        shutil.rmtree(Path(folder, "checkpoints/2/default/d"))
    monkeypatch.setattr(LocalSource, "_run", None)
    run(LINES["head"], folder)
    assert "Resuming from step 2" in capsys.readouterr().err
    ours, theirs = (jspec.load_head(one, jspec.load_target("target")) for one in (folder, "head"))
    np.testing.assert_allclose(draft_logits(ours), draft_logits(theirs), atol=1e-3)


def test_an_export_keeps_its_meaning():
    """The first release's has no final norm, which later ones write otherwise."""
    exported, own = (jspec.load_head(one, jspec.load_target("target")) for one in ("export", "exported-head"))
    np.testing.assert_allclose(draft_logits(exported), draft_logits(own), atol=1e-6)


def test_a_tuning_file_opens():
    tuning_file().parent.mkdir(parents=True)
    shutil.copy("tuning.json", tuning_file())
    assert [(entry.problem.slots, entry.blocks.splits, entry.seconds) for entry in read_tuning()] == [(1024, 3, 1e-5)]


@pytest.mark.slow
@first_release_only
def test_the_plug_ins_of_its_docs_run(optimised_audit):
    assert jspec.audit("plugins/bigram.py:Bigram", "plugins/first_child.py:FirstChild")
    head = "plugins/two_layers.py:TwoLayers"
    run(
        f"train --target target --corpus corpus --arch {head} --arch.tap 1 --steps 2 --out own "
        "--loss plugins/two_layers.py:squared_error"
    )
    line = "bench --target target --prompts prompts.jsonl --max-new-tokens 12 --replay --drafter eagle --draft own"
    run(f"{line} --drafter.arch {head} --out own-results")
    texts = [[row["token_ids"] for row in read_rows(f"{one}/samples.jsonl")] for one in ("own-results", "replayed")]
    assert texts[0] == texts[1]
