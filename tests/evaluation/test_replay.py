import json
import shutil
from dataclasses import replace

import pytest

import jspec
from jspec.cli import main
from jspec.evaluation.recordings import clear_recordings, list_recordings
from jspec.models import hub
from jspec.models.model import Model
from jspec.models.weights import weights_digest
from tests.support.decoding import decoder_for
from tests.support.faults import interrupted
from tests.support.models import DRAFTERS, checkpoint, random_head, tiny_target
from tests.support.paths import edit_json, read_rows, write_rows

pytestmark = pytest.mark.usefixtures("one_batch_size")
CONFIG = jspec.EngineConfig(batch_size=4, prefill_chunk=8)
PROMPTS = [
    jspec.Prompt(id, turns) for id, turns in enumerate([("hi", "ok"), ("a big cab",), ("lemon",), ("p",), ("dd",)])
]
GREEDY = jspec.Settings(max_new_tokens=16)
SAMPLED = replace(GREEDY, temperature=0.9, top_p=0.9, repetition_penalty=1.2, stop=("ab",))


def replay(decoder, settings=GREEDY, **options):
    return jspec.evaluate(decoder, PROMPTS, settings, CONFIG, replay=True, diagnose="off", **options)


@pytest.mark.parametrize("name", DRAFTERS)
def test_replayed_rounds_equal_live_rounds(name):
    for settings in (GREEDY, SAMPLED):
        replayed = replay(decoder_for(name), settings)
        assert replayed.samples == jspec.evaluate(decoder_for(name), PROMPTS, settings, CONFIG).samples
        assert replayed.summary["tokens_per_second"] is None


def test_a_recording_serves_any_tree_and_fewer_taps_with_no_target_pass(monkeypatch):
    chain = decoder_for("ngram").replace(shape=jspec.TreeShape(2, 1, 3))
    live = jspec.evaluate(chain, PROMPTS, GREEDY, CONFIG)
    replay(decoder_for("eagle"))
    monkeypatch.setattr(Model, "forward", None)
    monkeypatch.setattr(jspec.evaluation.recordings, "_record", None)
    assert replay(chain).samples == live.samples and live.acceptance_length > 1
    assert len(list_recordings()) == 1


def test_a_recording_from_a_gpu_is_swept_with_no_layer_read(tmp_path, monkeypatch):
    def bench(out):
        line = (
            f"bench --target {checkpoint()} --prompts {tmp_path}/p.txt --drafter head --draft {tmp_path}/head --replay"
        )
        assert (
            main(f"{line} --max-new-tokens 9 --diagnose off --recordings {tmp_path}/r --out {tmp_path / out}".split())
            == 0
        )
        return jspec.Results.load(tmp_path / out)

    def fetch_tensors(*arguments):
        asked.extend(tensors := real_fetch(*arguments))
        return tensors

    (tmp_path / "p.txt").write_text("a big cab\nlemon")
    jspec.save_head(random_head(tiny_target()), tmp_path / "head")
    first, real_fetch, asked = bench("first"), hub.fetch_tensors, []
    assert first.manifest["target"]["weights"] == weights_digest(tiny_target())
    (header,) = tmp_path.glob("r/*/recording.json")
    edit_json(header, settings=json.loads(header.read_text())["settings"] | {"device": "H100", "kernel": "mosaic"})
    monkeypatch.setattr(hub, "fetch_tensors", fetch_tensors)
    second = bench("second")
    assert second.samples == first.samples and second.manifest["recorded_on"] == "H100"
    assert "model.embed_tokens.weight" in asked and not [name for name in asked if "model.layers" in name]


def test_whatever_changes_the_text_or_features_makes_a_new_recording(tmp_path):
    replay(decoder_for("ngram"), recordings=tmp_path)
    replay(decoder_for("eagle"), recordings=tmp_path)
    replay(decoder_for("eagle"), replace(SAMPLED, seed=1), recordings=tmp_path)
    replay(decoder_for("eagle"), replace(SAMPLED, seed=2), recordings=tmp_path)
    replay(decoder_for("eagle").replace(target=tiny_target(seed=5)), recordings=tmp_path)
    (tmp_path / "mine.txt").touch()
    assert [row["turns"] for row in list_recordings(tmp_path)] == ["6/6"] * 5
    assert clear_recordings(tmp_path) == 5
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def files_in(folder):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in (folder, *folder.rglob("*"))}


def test_a_finished_recording_is_neither_written_nor_locked(tmp_path, monkeypatch):
    expected = replay(decoder_for("eagle"), recordings=tmp_path).samples
    for lock in tmp_path.glob("*/.lock"):
        lock.unlink()
    before = files_in(tmp_path)
    monkeypatch.setattr(jspec.evaluation.recordings, "locked", None)
    assert replay(decoder_for("eagle"), recordings=tmp_path).samples == expected
    assert files_in(tmp_path) == before


def test_clearing_deletes_only_the_files_of_recordings(tmp_path):
    replay(decoder_for("eagle"), recordings=tmp_path)
    (folder,) = tmp_path.iterdir()
    shutil.copytree(folder, tmp_path / "renamed")
    (shutil.copytree(folder, tmp_path / f"{'0' * 16}-000000") / "recording.json").write_text("{")
    (tmp_path / "interview").mkdir()
    mine = [folder / "notes.txt", folder / "features/probe.safetensors"]
    mine += [tmp_path / "interview" / name for name in ("recording.json", "samples.jsonl")]
    for path in mine:
        path.write_text('{"format_version": 1, "settings": {}}')
    assert len(list_recordings(tmp_path)) == 2 and clear_recordings(tmp_path) == 3
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(mine)
    assert {path.name for path in tmp_path.iterdir()} == {folder.name, "interview"}


def test_an_interrupted_recording_goes_on(monkeypatch, tmp_path):
    interrupted(monkeypatch, jspec.Request, "sample", 3, lambda: replay(decoder_for("eagle")))
    assert list_recordings()[0]["turns"] == "3/6"
    assert replay(decoder_for("eagle")).samples == replay(decoder_for("eagle"), recordings=tmp_path / "fresh").samples


def test_damaged_or_missing_files_of_a_recording_are_made_again(tmp_path):
    expected = replay(decoder_for("eagle"), recordings=tmp_path).samples
    (folder,) = tmp_path.iterdir()
    gone, short, flipped, *_ = sorted(folder.glob("features/*"))
    gone.unlink()
    short.write_bytes(short.read_bytes()[:-9])
    flipped.write_bytes(flipped.read_bytes()[:-400] + bytes(400))
    before = flipped.read_bytes()
    (folder / "samples.jsonl").write_text("{oops\n[]\n" + (folder / "samples.jsonl").read_text().partition("\n")[2])
    (folder / "recording.json").write_text("{")
    assert replay(decoder_for("eagle"), recordings=tmp_path).samples == expected
    assert gone.exists() and flipped.read_bytes() != before and list(tmp_path.iterdir()) == [folder]


def test_a_turn_that_would_now_be_asked_otherwise_is_made_again(tmp_path):
    expected = replay(decoder_for("eagle"), recordings=tmp_path).samples
    rows = read_rows(path := next(tmp_path.glob("*/samples.jsonl")))
    (later,) = (row for row in rows if row["turn"] == 1)
    later["prompt_ids"][-2] += 1
    later["token_ids"] = [7] * len(later["token_ids"])
    write_rows(path, rows)
    assert replay(decoder_for("eagle"), recordings=tmp_path).samples == expected


def test_a_recording_that_will_not_fit_is_refused(monkeypatch, capsys):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100))
    with pytest.raises(jspec.JspecError, match=r"The recording needs .* free"):
        replay(decoder_for("eagle"))
    assert "takes up to" in capsys.readouterr().err


def test_replay_needs_match_and_a_fixed_tree():
    with pytest.raises(jspec.JspecError, match="'match'"):
        replay(decoder_for("ngram", "rejection"))
    with pytest.raises(jspec.JspecError, match="fixed tree"):
        jspec.evaluate(decoder_for("ngram"), PROMPTS, GREEDY, replace(CONFIG, adaptive=True), replay=True)


def no_sevens(logits, text):
    return logits.at[7::2].set(-float("inf"))


def test_a_logits_function_has_its_own_recording_and_a_budget_is_replayed(tmp_path):
    def run(name, **options):
        decoder = jspec.build_decoder(target, "ngram", depth=3, nodes=8, coupled=False, **options)
        return replay(decoder, out=tmp_path / name)

    target = tiny_target(num_hidden_layers=1)
    free, constrained = run("free"), run("constrained", logits_function=no_sevens)
    used = [{token for one in results.samples for token in one.token_ids} for results in (free, constrained)]
    assert [bool(tokens & set(range(7, 99, 2))) for tokens in used] == [True, False]
    assert len(list_recordings()) == 2

    shared = run("shared", node_budget=10)
    assert [one.token_ids for one in shared.samples] == [one.token_ids for one in free.samples]
    assert 1 < shared.summary["nodes_per_round"] < free.summary["nodes_per_round"]
    assert all(len(one.nodes) == len(one.rounds) for one in shared.samples)
    # A run that was cut short starts again, since the rest would have other neighbours.
    (tmp_path / "shared/summary.json").unlink()
    write_rows(tmp_path / "shared/progress.jsonl", [one.to_json() for one in shared.samples[:3]])
    assert [(one.rounds, one.nodes) for one in run("shared", node_budget=10).samples] == [
        (one.rounds, one.nodes) for one in shared.samples
    ]
