"""6d2745a misread some targets and heads. Its results with those are refused, and 99d429a's stay finished."""

import json
import shutil
from pathlib import Path

import pytest

from jspec.cli import main
from jspec.cli.bench import Bench
from jspec.cli.parsing import parse
from jspec.engine.batch import Batch
from jspec.identity import describe
from tests.support.paths import edit_json

HERE = Path(__file__).parent
LINE = json.loads((HERE / "commands.json").read_text())["every release"]["rejection"]


def undeclared_end_token():
    edit_json(Path("target/generation_config.json"), eos_token_id=[])


def dropped_first_space():
    spaced = {"type": "Replace", "pattern": {"String": "b"}, "content": " b"}
    stripped = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    steps = [spaced, {"type": "Fuse"}, stripped]
    edit_json(Path("target/tokenizer.json"), decoder={"type": "Sequence", "decoders": steps})
    Path("target/chat_template.jinja").unlink()


def foreign_head(**config):
    def write():
        shutil.rmtree("head")
        shutil.copytree(HERE / "6d2745a/export", "head", ignore=shutil.ignore_patterns("README.md"))
        edit_json(Path("head/config.json"), **{"norm_output": ...} | config)

    return write


AS_SERVERS_DO = "drafter.layout_from_config", "reads its config as the servers do"
# How to make such an input, the key that tells of it now, and the words that 99d429a stored.
CASES = {
    "end token": (undeclared_end_token, "target.template_adds_end_token", "ends at the template's closing token"),
    "first space": (dropped_first_space, "target.keeps_first_space", "keeps the first space of a continuation"),
    "specforge": (foreign_head(norm_output=True), *AS_SERVERS_DO),
    "vllm": (foreign_head(architectures=["Eagle3LlamaForCausalLM"]), *AS_SERVERS_DO),
}


def pretend_it_ran_with_these_files(part, correction):
    """Give the stored run today's values for `part`, but only under the keys that its release wrote."""
    run = parse(Bench, "bench", LINE.split()[1:])
    now = describe(run.load(), run.settings)[part] | {"corrections": [correction]}
    for file, key in (("run.json", "settings"), ("summary.json", "manifest")):
        path = Path("rejection", file)
        stored = json.loads(path.read_text())[key]
        edit_json(path, **{key: stored | {part: {name: now[name] for name in stored[part]}}})


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("release", ["6d2745a", "99d429a"])
def test_only_the_release_that_misread_an_input_has_stale_results(release, case, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(HERE / release, tmp_path / "copy"))
    monkeypatch.setattr(Batch, "__init__", None)
    make, key, correction = CASES[case]
    make()
    pretend_it_ran_with_these_files(key.partition(".")[0], correction)
    status, said = main(LINE.split()), capsys.readouterr().err
    if release == "99d429a":
        assert status == 0 and "already finished" in said, said
        return
    assert status == 2 and f"other settings: {key} was None and is now True. Restore" in said
    assert main(["bench", "--repeat", "rejection", "--out", "again"]) == 2
    assert f"have changed: {key} was None and is now True." in capsys.readouterr().err
