import json
import shutil

import numpy as np
import pytest

import jspec
from jspec.cli import main
from jspec.data.sample import prompt_digest
from jspec.evaluation.evaluate import plan_run
from jspec.heads import shipped
from jspec.models.hub import DEFAULT_TARGET
from jspec.storage.identity import by_content, differences, without
from jspec.workflows.grid import read_experiment
from jspec.workflows.options import Run, resolve
from tests.support.heads import shipping
from tests.support.models import checkpoint, deep_checkpoint
from tests.support.paths import ORACLES, ROOT, edit_json
from tests.support.training import random_samples

pytestmark = pytest.mark.usefixtures("one_batch_size")
SPEC_BENCH = ORACLES.parent / "data/spec_bench.jsonl"


def test_the_default_drafter_is_the_one_that_ships(tmp_path):
    def drafter(**options):
        return resolve(Run, options).method.drafter

    assert drafter() == drafter(target=f"{DEFAULT_TARGET.lower()}@main") == "eagle"
    assert drafter(target="Qwen/Qwen3-8B") == drafter(drafter="none") == "none"
    (tmp_path / "run.toml").write_text(f'target = ["{DEFAULT_TARGET}", "Qwen/Qwen3-8B"]\nnodes = 8')
    cells = read_experiment(tmp_path / "run.toml").cells
    assert [(cell["drafter"], cell.get("nodes")) for cell in cells] == [("eagle", 8), ("none", None)]


def test_eagle_finds_its_head_by_the_weights_too(monkeypatch):
    monkeypatch.setattr(shipped, "FOLDER", shipping("some/name"))
    assert jspec.build_decoder(jspec.load_target(deep_checkpoint()), "eagle").drafter.taps == (2, 4, 5)
    with pytest.raises(jspec.JspecError, match="No head ships"):
        jspec.build_decoder(jspec.load_target(checkpoint()), "eagle")


@pytest.mark.slow
def test_a_run_made_with_an_earlier_head_repeats_and_resumes(tmp_path, monkeypatch, capsys):
    folder, target = shutil.copytree(shipping("some/name"), tmp_path / "heads"), jspec.load_target(deep_checkpoint())
    monkeypatch.setattr(shipped, "FOLDER", folder)
    monkeypatch.chdir(tmp_path)
    line = f"bench --target {deep_checkpoint()} --drafter eagle --limit 1 --max-new-tokens 6 --no-baseline --out old"
    (tmp_path / "one.toml").write_text(
        f'target = "{deep_checkpoint()}"\ndrafter = "eagle"\nlimit = 1\nmax_new_tokens = 6'
    )
    experiment = ["run", "one.toml", "--out", "cells"]
    assert main(line.split()) == main(experiment) == 0
    corpus, tuning = jspec.Corpus(random_samples(4), target.identity()), jspec.TrainConfig(init="shipped", steps=0)
    jspec.train(target, corpus, tuning, out="tuned")
    newer = jspec.load_head("shipped", target)
    newer.fc.weight[...] *= 2
    jspec.save_head(newer, folder / "head@10")
    assert list(shipped.heads_for(target)) == ["shipped@10", "shipped@1"]
    assert main([*line.split(), "--draft", "shipped@10"]) == 2 and "weights was" in capsys.readouterr().err
    for command in (line.split(), [*line.split(), "--draft", "shipped@1"], experiment):
        assert main(command) == 0 and "already finished" in capsys.readouterr().err.lower()
    jspec.train(target, corpus, tuning, out="tuned")
    assert "already trained" in capsys.readouterr().err
    assert main(["bench", "--repeat", "old", "--out", "again"]) == 0 and "shipped@1" in capsys.readouterr().err
    old, again = jspec.Results.load("old"), jspec.Results.load("again")
    assert by_content(again.manifest)["drafter"] == by_content(old.manifest)["drafter"]
    assert again.samples[0].rounds == old.samples[0].rounds
    with pytest.raises(jspec.JspecError, match=r"No head shipped@2 ships .* It has shipped@10, shipped@1"):
        jspec.load_head("shipped@2", target)


@pytest.fixture
def windowed(tmp_path, monkeypatch):
    """The folder of a head that ships, with a window of 4 among its notes."""
    monkeypatch.setattr(shipped, "FOLDER", shutil.copytree(shipping("some/name"), tmp_path / "heads"))
    path = shipped.FOLDER / "head@1/config.json"
    edit_json(path, jspec=json.loads(path.read_text())["jspec"] | {"window": 4})
    return path.parent


def test_a_heads_own_window_applies_by_any_name_and_counts_in_the_runs_that_reach_it(windowed):
    target, settings = jspec.load_target(deep_checkpoint()), jspec.Settings(max_new_tokens=1)
    options = {}, {"draft": str(windowed)}, {"window": 0}, {"window": 9, "keep_first": 2}
    decoders = [jspec.build_decoder(target, "eagle", drafter_options=one) for one in options]
    assert [decoder.drafter.head.reach for decoder in decoders] == [(4, 0), (4, 0), None, (9, 2)]
    assert jspec.load_head(windowed, target).reach == (4, 0)
    for max_length, expected in ((4, []), (8, ["head_window was None and is now 4"])):
        run = [jspec.Prompt(0, prompt_ids=(3,))], settings, jspec.EngineConfig(max_length=max_length)
        assert differences(*(by_content(plan_run(decoders[at], *run)[1]) for at in (2, 0))) == expected


@pytest.mark.slow
def test_a_run_from_before_the_window_repeats_without_it(windowed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = f"bench --target {deep_checkpoint()} --drafter eagle --limit 1 --max-new-tokens 6 --no-baseline --out old"
    assert main([*line.split(), "--drafter.window", "0"]) == 0
    manifest = json.loads((path := tmp_path / "old/summary.json").read_text())["manifest"]
    manifest["options"]["drafter_options"] = {}
    edit_json(path, manifest=without(manifest, "head_window"))
    assert main(["bench", "--repeat", "old", "--out", "again"]) == 0
    again = jspec.Results.load("again").manifest
    assert again["head_window"] is None and again["options"]["drafter_options"]["window"] == 0


def test_draft_vocab_keeps_the_lowest_ids_with_their_logits(monkeypatch):
    monkeypatch.setattr(shipped, "FOLDER", shipping("some/name"))
    target = jspec.load_target(deep_checkpoint())
    whole, part = (
        jspec.build_decoder(target, "eagle", drafter_options={"draft_vocab": size}).drafter.head for size in (None, 5)
    )
    hidden = np.random.default_rng(0).normal(size=(2, target.hidden_size)).astype(np.float32)
    assert part.token_ids().tolist() == sorted(whole.token_ids().tolist())[:5]
    np.testing.assert_allclose(part.logits(hidden), whole.logits(hidden)[:, :5], atol=1e-5)


def test_the_heads_are_small_and_the_first_was_made_by_its_recipe():
    heads = shipped.heads_for(DEFAULT_TARGET)
    # With the source, the package is then under 40 MB.
    assert sum(path.stat().st_size for folder in heads.values() for path in folder.iterdir()) <= 37_500_000
    folder = heads["shipped@1"]
    trained = json.loads((folder / "config.json").read_text())["jspec"]["training"]
    (recipe,) = read_experiment(ROOT / "experiments/shipped_head/recipe.toml").heads
    compared = recipe.keys() & trained.keys()
    assert len(compared) > 8 and all(trained[key] == recipe[key] for key in compared)


@pytest.mark.skipif(not SPEC_BENCH.exists(), reason="Spec-Bench is not at hand")
def test_the_head_saw_no_evaluation_prompt():
    notes = json.loads((shipped.head_for(DEFAULT_TARGET) / "config.json").read_text())["jspec"]
    prompts = [*jspec.load_prompts(SPEC_BENCH), *jspec.load_prompts("builtin")]
    seen = set(notes["training_prompts"].split())
    assert len(seen) > 4000 and not seen & {prompt_digest(prompt.turns[0]) for prompt in prompts}


@pytest.mark.slow
@pytest.mark.parametrize(("format", "server"), [("specforge", "sglang"), ("speculators", "vllm")])
def test_both_servers_would_read_the_head_as_jspec_does(format, server, tmp_path):
    assert main(["export", "shipped", "--format", format, "--out", str(tmp_path)]) == 0
    assert main(["check", str(tmp_path), "--for", server]) == 0
