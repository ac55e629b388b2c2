"""Every example in the docs runs, on tiny stand-ins for the models and with smaller budgets.

A block whose first line is `# NAME.py`, `# NAME.toml` or `# NAME.jsonl` is saved under that name. One that follows
`<!-- not run: REASON -->` is skipped.
"""

import re
import runpy
import shlex
import shutil
import sys

import pytest

import jspec
from jspec.cli import main
from jspec.heads import shipped
from jspec.models import hub
from jspec.models.hub import DEFAULT_TARGET
from tests.support.audits import FEW
from tests.support.blocks import random_block_head
from tests.support.heads import shipping
from tests.support.models import TEMPLATE, checkpoint, deep_checkpoint, random_head
from tests.support.paths import ROOT

pytestmark = pytest.mark.usefixtures("one_batch_size")
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    ROOT / "experiments/README.md",
    shipped.FOLDER / "README.md",
]
BLOCK = re.compile(r"(<!-- not run: .*? -->\n)?```(\w*)\n(.*?)```", re.DOTALL)
SMALLER = {
    r"(--tokens |\btokens ?= ?|build_corpus\(target, )[\d_]+": r"\g<1>400",
    r"(steps ?=? ?)\d+": r"\g<1>2",
    r"(validation.samples ?=? ?)\d+": r"\g<1>1",
    r"((?:limit|subset) ?=? ?)\d+": r"\g<1>2",
    r"(?<=[ \"])spec-bench": "builtin",
}


def blocks(page):
    return [
        (kind, code)
        for skipped, kind, code in BLOCK.findall(page.read_text())
        if kind in ("python", "sh", "toml", "jsonl") and not skipped
    ]


def shrunk(code):
    for pattern, replacement in SMALLER.items():
        code = re.sub(pattern, replacement, code)
    return code


@pytest.fixture(autouse=True)
def stand_ins(tmp_path, monkeypatch):
    fetch = hub.fetch
    is_model = re.compile("HuggingFaceTB/|meta-llama/|Qwen/").match
    monkeypatch.setattr(
        hub,
        "fetch",
        lambda name, *rest, **more: fetch(deep_checkpoint() if is_model(str(name)) else name, *rest, **more),
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jspec.evaluation.audit.SAMPLES", FEW)
    monkeypatch.setattr(shipped, "FOLDER", shipping(DEFAULT_TARGET))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_examples(page, tmp_path):
    namespace = {}
    for kind, code in blocks(page):
        if name := re.match(r"# (\w+\.(?:py|toml|jsonl))\n", code):
            assert code.count("\n") < 80
            (tmp_path / name[1]).write_text(shrunk(code).partition("\n")[2])
        elif kind == "sh":
            for line in shrunk(code).replace("\\\n", " ").splitlines():
                program, *arguments = shlex.split(line, comments=True)
                assert program == "jspec" and main(arguments) == 0, line
        else:
            exec(shrunk(code), namespace)


@pytest.mark.slow
def test_the_quickstart(monkeypatch, capsys):
    script = ROOT / "experiments/quickstart.py"
    monkeypatch.setattr(sys, "argv", [str(script), str(deep_checkpoint()), "200", "2"])
    results = runpy.run_path(str(script))["results"]
    assert results.manifest["drafter"]["name"] == "EagleDrafter" and results.acceptance_length > 1
    assert f"{results.acceptance_length:.2f}" in capsys.readouterr().out and script.read_text().count("\n") < 30


@pytest.fixture
def head(tmp_path):
    target = jspec.load_target(deep_checkpoint())
    jspec.export_head(random_head(target), target, "safeailab", tmp_path / "head")
    return tmp_path / "head"


def run_script(monkeypatch, name, arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
    runpy.run_path(str(ROOT / "experiments" / name), run_name="__main__")


@pytest.mark.slow
def test_the_rollouts_example(head, monkeypatch, capsys):
    run_script(monkeypatch, "rollouts.py", f"{deep_checkpoint()} {head} 400 2")
    assert capsys.readouterr().out.count("acceptance length") == 3


@pytest.mark.slow
def test_the_load_benchmark(head, monkeypatch, tmp_path):
    run_script(monkeypatch, "load.py", f"--draft {head} --concurrency 16 --seconds 0.1 --rollouts 4 --out load")
    assert "adaptive" in (tmp_path / "load/load.md").read_text() and (tmp_path / "load/load.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("draft", "contenders"), [("", 4), ("--draft TINY", 3)])
def test_the_speed_benchmark(draft, contenders, monkeypatch, tmp_path):
    line = f"--target TINY {draft} --prompts builtin --subset 2 --max-new-tokens 8 --out speed"
    run_script(monkeypatch, "cpu_speed.py", line.replace("TINY", str(deep_checkpoint())))
    assert (tmp_path / "speed/speed.md").read_text().count("2 of 2") == contenders


@pytest.mark.slow
@pytest.mark.parametrize("draft", ["", "--draft HuggingFaceTB/small"])
def test_the_tree_benchmark(draft, monkeypatch, tmp_path):
    assert main(["corpus", "--tokens", "200", "--out", "corpus"]) == 0
    run_script(monkeypatch, "cpu_trees.py", f"corpus {draft} --trees 3 2 4 --limit 1 --out trees.md")
    assert "| 3 | 2 | 4 |" in (tmp_path / "trees.md").read_text()


@pytest.mark.slow
def test_the_step_benchmark(monkeypatch, capsys):
    run_script(monkeypatch, "plain_step.py", str(checkpoint(max_position_embeddings=512)))
    assert "a cache of 512" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.usefixtures("head")
@pytest.mark.parametrize("name", ["llama-3.1-8b", "qwen3-8b", "qwen3-8b-dflash"])
def test_the_reproductions_on_stand_ins(name, tmp_path):
    if "dflash" in name:
        shutil.rmtree(tmp_path / "head")
        target = jspec.load_target(deep_checkpoint())
        head = random_block_head(target, vocabulary=False, taps=(2, 4), block_size=16, layers=1)
        jspec.export_head(head, target, "dflash", tmp_path / "head")
    (tmp_path / "thinking.jinja").write_text(TEMPLATE + "{{ enable_thinking }}")
    text = shrunk((ROOT / f"experiments/{name}.toml").read_text())
    text = re.sub(r"max_new_tokens = \d+", "max_new_tokens = 8", re.sub(r'draft = ".*"', 'draft = "head"', text))
    text = re.sub(r"prompts = .*", 'prompts = "builtin"\nlimit = 2\nchat_template = "thinking.jinja"', text)
    text = text.replace("[33, 129]", "33").replace("[6, 8]", "6")
    (tmp_path / "run.toml").write_text(re.sub(r"\nlimit = \d+\n(?!chat)", "\n", text))
    results = jspec.run_experiment(tmp_path / "run.toml", tmp_path / "out")
    assert results and all(run.summary["samples"] >= 2 and not run.summary["errors"] for run in results.values())


@pytest.mark.slow
def test_the_comparison_of_heads_on_a_stand_in(tmp_path):
    text = shrunk((ROOT / "experiments/block_heads.toml").read_text()).replace("0, 15, 27", "0, 3, 6")
    text = re.sub(r"wired = true, |sampled_vocab.*|batch_size.*|validation_samples.*", "", text)
    text = text.replace("max_new_tokens = 128", "max_new_tokens = 8").replace("512", "64")
    (tmp_path / "run.toml").write_text(text.partition("[[bench]]  # Speed")[0])
    results = jspec.run_experiment(tmp_path / "run.toml", tmp_path / "out").values()
    assert sorted(run.manifest["drafter"]["name"] for run in results) == sorted(2 * ["eagle", "dflash", "dspark"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link
