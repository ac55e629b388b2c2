"""The scripts and files in experiments/ run, on tiny stand-ins for the models."""

import re
import runpy
import shutil
import sys
from functools import partial

import pytest

import jspec
from jspec.cli import main
from tests.support.blocks import random_block_head
from tests.support.models import TEMPLATE, checkpoint, deep_checkpoint, random_head
from tests.support.paths import ROOT
from tests.support.stand_ins import shrunk

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("stand_ins")]


def test_the_quickstart(monkeypatch, capsys):
    script = ROOT / "experiments/quickstart.py"
    monkeypatch.setattr(sys, "argv", [str(script), str(deep_checkpoint()), "200", "2"])
    results = runpy.run_path(str(script))["results"]
    assert results.manifest["drafter"]["name"] == "eagle" and results.acceptance_length > 1
    assert f"{results.acceptance_length:.2f}" in capsys.readouterr().out and script.read_text().count("\n") < 30


@pytest.fixture
def head(tmp_path):
    target = jspec.load_target(deep_checkpoint())
    jspec.export_head(random_head(target), target, "safeailab", tmp_path / "head")
    return tmp_path / "head"


def run_script(monkeypatch, name, arguments):
    # The scripts decode greedily, so coupling would only be compiled and never used.
    monkeypatch.setattr(jspec, "build_decoder", partial(jspec.build_decoder, coupled=False))
    monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
    runpy.run_path(str(ROOT / "experiments" / name), run_name="__main__")


def test_the_rollouts_example(head, monkeypatch, capsys):
    run_script(monkeypatch, "rollouts.py", f"{deep_checkpoint()} {head} 400 2")
    assert capsys.readouterr().out.count("acceptance length") == 3


def test_the_load_benchmark(head, monkeypatch, tmp_path):
    run_script(monkeypatch, "load.py", f"--draft {head} --concurrency 16 --seconds 0.1 --rollouts 4 --out load")
    assert "adaptive" in (tmp_path / "load/load.md").read_text() and (tmp_path / "load/load.png").exists()


@pytest.mark.parametrize(("draft", "contenders"), [("", 4), ("--draft TINY", 3)])
def test_the_speed_benchmark(draft, contenders, monkeypatch, tmp_path):
    line = f"--target TINY {draft} --prompts builtin --subset 2 --max-new-tokens 8 --turns 1 --out speed"
    run_script(monkeypatch, "cpu_speed.py", line.replace("TINY", str(deep_checkpoint())))
    assert (tmp_path / "speed/speed.md").read_text().count("2 of 2") == contenders


@pytest.mark.parametrize("draft", ["", "--draft HuggingFaceTB/small"])
def test_the_tree_benchmark(draft, monkeypatch, tmp_path):
    assert main(["corpus", "--tokens", "200", "--out", "corpus"]) == 0
    run_script(monkeypatch, "cpu_trees.py", f"corpus {draft} --trees 3 2 4 --limit 1 --out trees.md")
    assert "|3|2|4|" in (tmp_path / "trees.md").read_text().replace(" ", "")


def test_the_step_benchmark(monkeypatch, capsys):
    run_script(monkeypatch, "plain_step.py", str(checkpoint(max_position_embeddings=512)))
    assert "a cache of 512" in capsys.readouterr().out


@pytest.mark.usefixtures("head")
@pytest.mark.parametrize("name", ["llama-3.1-8b", "qwen3-8b", "qwen3-8b-dflash", "qwen3.8-27b-dflash2"])
def test_the_reproductions_on_stand_ins(name, tmp_path):
    if "dflash" in name:
        shutil.rmtree(tmp_path / "head")
        target = jspec.load_target(deep_checkpoint())
        own = {"arch": "dflash2", "block_size": 8, "windows": (16,)} if "dflash2" in name else {"block_size": 16}
        head = random_block_head(target, vocabulary=False, taps=(2, 4), layers=1, **own)
        jspec.export_head(head, target, "dflash", tmp_path / "head")
    (tmp_path / "thinking.jinja").write_text(TEMPLATE + "{{ enable_thinking }}")
    text = shrunk((ROOT / f"experiments/{name}.toml").read_text())
    text = re.sub(r'draft = ".*"', 'draft = "head"', text)
    text = re.sub(r"prompts = .*", 'prompts = "builtin"\nlimit = 2\nchat_template = "thinking.jinja"', text)
    text = re.sub(r"subset = .*", "", text)
    text = re.sub(r'system = """.*"""', 'system = "Be kind."', text, flags=re.DOTALL)
    if name != "qwen3-8b":  # One of them is enough to time plain decoding and a round's stages in bfloat16.
        text = f"baseline = false\n{text}"
    text = text.replace("[33, 129]", "33").replace("[6, 8]", "6")
    (tmp_path / "run.toml").write_text(re.sub(r"\nlimit = \d+\n(?!chat)", "\n", text))
    results = jspec.run_experiment(tmp_path / "run.toml", tmp_path / "out")
    assert results and all(run.summary["samples"] >= 2 and not run.summary["errors"] for run in results.values())


def test_the_comparison_of_heads_on_a_stand_in(tmp_path):
    text = shrunk((ROOT / "experiments/block_heads.toml").read_text()).replace("0, 15, 27", "0, 3, 6")
    text = re.sub(r"wired = true, |sampled_vocab.*|batch_size.*|validation_samples.*", "", text)
    (tmp_path / "run.toml").write_text(text.partition("[[bench]]  # Speed")[0])
    results = jspec.run_experiment(tmp_path / "run.toml", tmp_path / "out").values()
    assert sorted(run.manifest["drafter"]["name"] for run in results) == sorted(
        2 * ["eagle", "dflash", "dspark", "dflash2"]
    )


def test_acceptance_at_long_contexts(head, monkeypatch, capsys):
    run_script(monkeypatch, "long_context.py", f"{deep_checkpoint()} {head}")
    assert re.search(r"\| none +\| +\| +[1-7]\.\d\d \|\n\| 2048 +\| +0 +\| +[1-7]\.\d\d \|", capsys.readouterr().out)
