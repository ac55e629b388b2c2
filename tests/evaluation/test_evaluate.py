import json
import subprocess
import sys
import time
from dataclasses import replace

import pytest

import jspec
from jspec.data.sample import prompt_digest
from jspec.evaluation import conversations
from jspec.evaluation import evaluate as evaluating
from jspec.evaluation.idle_options import warn_of_idle_options
from jspec.evaluation.metrics import summarise
from jspec.storage.migrations.results import FORMAT
from tests.support.decoding import ENDLESS, decoder_for, engine_for, greedy
from tests.support.faults import interrupted
from tests.support.models import random_head, random_prompts
from tests.support.paths import read_rows
from tests.support.training import CORPUS

pytestmark = pytest.mark.usefixtures("one_batch_size")
# Every run has at least four prompts, so that all share the programs of one batch size.
CONFIG = jspec.EngineConfig(batch_size=4, prefill_chunk=8)
PROMPTS = random_prompts(9)


def test_the_files_of_a_live_run(tmp_path):
    results = jspec.evaluate(decoder_for("ngram"), PROMPTS, ENDLESS, CONFIG, baseline=True, trace=2, out=tmp_path)
    rows, summary = read_rows(tmp_path / "samples.jsonl"), json.loads((tmp_path / "summary.json").read_text())
    assert [(row["id"], row["prompt_ids"]) for row in rows] == list(enumerate(PROMPTS))
    assert rows[0].keys() >= {"turn", "category", "token_ids", "text", "finish_reason", "rounds"}
    assert summary["acceptance_length"] == 9 * 23 / sum(len(row["rounds"]) for row in rows)
    assert summary | json.loads(json.dumps(summarise(list(map(jspec.Sample.from_json, rows))))) == summary
    assert summary["identical_share"] == 1 and summary["speedup"] > 0 and summary["format_version"] == FORMAT.version
    assert summary["decode_tokens_per_second"] > 0
    assert summary["stage_seconds"].keys() == {"draft", "verify", "accept", "gather"}
    assert summary["plain_steps_per_round"] > 0
    assert jspec.Results.load(tmp_path).samples == results.samples
    traces = read_rows(tmp_path / "traces.jsonl")
    assert len(traces) == 2
    for trace in traces:
        assert [token for entry in trace["rounds"] for token in entry["emitted"]] == rows[trace["id"]]["token_ids"][1:]
        for entry in trace["rounds"]:
            assert [entry["tokens"][node] for node in entry["path"][1:]] == entry["emitted"][:-1]


def test_only_decoding_is_timed(tmp_path, monkeypatch):
    """The clock jumps by an hour whenever text is made or a file is written."""
    clock, hours = time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600 * len(hours))
    for owner, name in ((jspec.Request, "sample"), (conversations, "encode"), (evaluating, "append_line")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, original=original: hours.append(1) or original(*args))
    run = decoder_for("ngram"), PROMPTS, ENDLESS, CONFIG
    for speed in (jspec.evaluate(*run, out=tmp_path).speed, jspec.evaluate(*run, repeats=2).speed):
        assert 1 < speed["tokens_per_second"] < speed["decode_tokens_per_second"] * 24 / 23
        assert speed["seconds_per_round"] < 1 and len(hours) > 27


def test_a_later_turn_sees_the_reply_and_fails_alone_if_it_overflows(target):
    prompts = [jspec.Prompt("a", ("hi", "go on")), jspec.Prompt("b", ("hi", "a" * 60, "ok")), "c", "d"]
    results = jspec.evaluate(decoder_for("none"), prompts, replace(ENDLESS, max_new_tokens=8), CONFIG)
    first, second, *rest = results.samples[:5]
    expected = f"<s><user>hi<end><bot>{first.text}<end><user>go on<end><bot>"
    assert target.tokenizer.decode(second.prompt_ids, special=True) == expected
    assert [sample.finish_reason for sample in rest] == ["length", "error", "error"]
    assert (results.summary["errors"], results.acceptance_length) == (2, 1)


def test_an_over_long_first_turn_is_refused_before_compiling(compilations):
    decoder = decoder_for("none")
    compilations.clear()
    with pytest.raises(jspec.JspecError, match="Prompt 1 has 70 tokens"):
        jspec.evaluate(decoder, [[2], [2] * 70])
    assert not compilations


def test_a_run_with_no_rounds(tmp_path):
    jspec.evaluate(decoder_for("ngram"), PROMPTS, replace(ENDLESS, max_new_tokens=1), CONFIG, out=tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["acceptance_length"] is summary["decode_tokens_per_second"] is None
    assert "no rounds" in jspec.write_report(tmp_path).read_text()


def test_ctrl_c_keeps_finished_samples_and_a_rerun_goes_on(tmp_path, monkeypatch):
    def run(out):
        decoder = decoder_for("ngram", coupled=False)  # That is the program of the greedy runs.
        return jspec.evaluate(decoder, PROMPTS, replace(ENDLESS, temperature=1), CONFIG, trace=9, out=out)

    interrupted(monkeypatch, jspec.Request, "sample", 5, lambda: run(tmp_path))
    resumed, whole = run(tmp_path), run(None)
    assert (resumed.samples, resumed.traces) == (whole.samples, whole.traces)
    assert resumed.summary["timed_samples"] == 4


def test_a_folder_made_with_other_settings_is_refused(tmp_path):
    first = jspec.evaluate(decoder_for("ngram"), PROMPTS, ENDLESS, CONFIG, out=tmp_path)
    first.save(tmp_path)
    with pytest.raises(jspec.JspecError, match="another run"):
        jspec.evaluate(decoder_for("none"), PROMPTS, ENDLESS, CONFIG).save(tmp_path)
    assert jspec.evaluate(decoder_for("ngram"), PROMPTS, ENDLESS, CONFIG, out=tmp_path).samples == first.samples
    with pytest.raises(jspec.JspecError, match=r"settings\.seed was 0 and is now 1"):
        jspec.evaluate(decoder_for("ngram"), PROMPTS, replace(ENDLESS, seed=1), CONFIG, out=tmp_path)


def test_a_second_process_is_refused_and_a_killed_one_leaves_no_lock(tmp_path):
    script = "import sys, pathlib, jspec.storage.files as f\nwith f.locked(pathlib.Path(sys.argv[1])): input('held\\n')"
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        with pytest.raises(jspec.JspecError, match="Another jspec process"):
            jspec.evaluate(decoder_for("none"), PROMPTS, ENDLESS, CONFIG, out=tmp_path)
        other.kill()
    assert jspec.evaluate(decoder_for("none"), PROMPTS, ENDLESS, CONFIG, out=tmp_path).acceptance_length == 1


@pytest.mark.parametrize("trained_on_ids", [False, True])
def test_a_trained_on_prompt_is_noticed_as_text_or_as_ids(target, trained_on_ids):
    if trained_on_ids:
        corpus, asked = jspec.Corpus.of(engine_for("none").generate(["a bad cab"], ENDLESS)), "a bad cab"
    else:
        corpus = jspec.build_corpus(target, 1, ["a bad cab"], CORPUS, batch_size=4, prefill_chunk=8)
        asked = target.tokenizer.encode_chat("a bad cab")
    decoder = jspec.build_decoder(target, jspec.NgramDrafter(corpus=corpus), depth=1, width=1)
    assert evaluating._trained_on(decoder, jspec.load_prompts(["hi", asked])) == [1]


@pytest.mark.parametrize(
    ("settings", "config", "warning"),
    [
        ({"top_p": 0.9}, {}, "top_k and top_p have no effect"),
        ({"seed": 1}, {}, "seed has no effect"),
        ({"temperature": 1, "top_k": 50}, {}, "only 24 tokens"),
        ({"max_new_tokens": 60}, {}, "leaves 1 of 1 prompts less room"),
        ({}, {"batch_size": 2}, "batch_size 2 has no effect"),
        ({}, {"speculate_up_to": 1}, "speculate_up_to 1 has no effect"),
        ({}, {}, None),
    ],
)
def test_an_option_that_cannot_take_effect_is_warned_of(settings, config, warning, capsys):
    run = replace(ENDLESS, **settings), jspec.EngineConfig(**config), jspec.load_prompts(["hi"])
    warn_of_idle_options(decoder_for("ngram"), *run)
    said = capsys.readouterr().err
    assert said.count("Warning") == bool(warning) and (warning or "") in said


def test_a_failed_write_names_the_file_and_keeps_the_old_one(tmp_path):
    (tmp_path / "kept.json").write_text("{}")
    script = (
        "import pathlib, resource, sys, jspec.storage.files; resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10));"
        "jspec.storage.files.write_json(pathlib.Path(sys.argv[1]), list(range(99)))"
    )
    said = subprocess.run([sys.executable, "-c", script, tmp_path / "kept.json"], capture_output=True, text=True).stderr
    assert f"Cannot write {tmp_path}/kept.json: File too large. Its earlier contents are intact" in said
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_a_prompt_from_a_heads_training_corpus_gets_a_warning(target, capsys, monkeypatch):
    head = random_head(target)
    head.notes["training_prompts"] = prompt_digest("a  Bad cab")
    seen = jspec.EagleDrafter(head).training_prompts()
    monkeypatch.setattr(jspec.NgramDrafter, "training_prompts", lambda _: seen)  # Its round is compiled already.
    results = jspec.evaluate(decoder_for("ngram"), ["hi", "a bad cab", "a", "b"], ENDLESS, CONFIG)
    assert results.manifest["in_training_corpus"] == [1] and "flatters" in capsys.readouterr().err


def test_truncate_keeps_a_long_prompts_two_ends_and_counts_what_it_cut(capsys):
    prompts = [[2 + index % 20 for index in range(100)], [5, 6], [7], [8]]
    settings = replace(ENDLESS, max_new_tokens=8)
    with pytest.raises(jspec.JspecError, match="set truncate"):
        jspec.evaluate(decoder_for("ngram"), prompts, settings, CONFIG)
    results = jspec.evaluate(decoder_for("ngram"), prompts, replace(settings, truncate=True), CONFIG)
    long, short, *_ = results.samples
    assert long.prompt_ids == prompts[0][:28] + prompts[0][-28:] and long.token_ids == greedy(long.prompt_ids, 8)
    assert (long.truncated, short.truncated, results.summary["truncated_tokens"]) == (44, None, 44)
    assert "lost 44 tokens" in capsys.readouterr().err
