"""Heads pass between jspec and other tools' own code, which gets an environment of its own."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import jspec
from jspec.heads.formats.shared import NORM_FLAGS
from tests.support.blocks import random_block_head, slow_block_logits, slow_correction
from tests.support.heads import draft_logits, head_inputs
from tests.support.models import checkpoint, random_head, tiny_target
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow
CASES = {"plain": {}, "qwen3": {}, "two layers": {"layers": 2}, "sliding": {"windows": (2048,)}} | {
    flag: {flag: True} for flag in NORM_FLAGS
}
# What its models import. Its other requirements are for images and sound, and take gigabytes.
TOOLS = "speculators==0.9.0 hs-connectors==0.9.0 specforge==0.2.0 eagle-llm==1.2.1"
NEEDS = "torch==2.13.0 transformers==5.19.0 pydantic-settings loguru httpx openai datasets"


@pytest.fixture(scope="module")
def python():
    tools = ROOT / ".other_tools_cache/bin"
    if not (tools / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", tools.parent], check=True)
        for packages in (NEEDS, f"--no-deps {TOOLS}"):
            subprocess.run([tools / "pip", "install", "--quiet", "--no-compile", *packages.split()], check=True)
        (tools / "ready").touch()
    return tools / "python"


@pytest.fixture(scope="module")
def exchanged(python, tmp_path_factory):
    folder, target = tmp_path_factory.mktemp("speculators"), tiny_target(num_hidden_layers=8)
    for name, options in CASES.items():
        head = random_head(target, **options)
        jspec.export_head(head, target, "speculators", folder / "ours" / name)
    np.savez(folder / "inputs.npz", **dict(zip(("tokens", "features"), head_inputs(head), strict=True)))
    (folder / "cases.json").write_text(json.dumps(CASES))
    command = [python, "-P", ROOT / "tests/support/speculators_side.py", folder, checkpoint(num_hidden_layers=8)]
    subprocess.run(command, check=True, env=os.environ | {"TORCHDYNAMO_DISABLE": "1"})
    return folder


@pytest.mark.parametrize("writer", ["ours", "theirs"])
@pytest.mark.parametrize("name", CASES)
def test_both_compute_the_same_draft_logits(exchanged, name, writer):
    head = jspec.load_head(exchanged / writer / name, tiny_target(num_hidden_layers=8))
    assert head.taps == {"ours": (2, 4, 5), "theirs": (1, 3, 6)}[writer]
    ours, theirs = draft_logits(head), np.load(exchanged / writer / f"{name}.npy")
    for step in range(2):
        np.testing.assert_allclose(ours[step, 1 + step :], theirs[step, : 11 - step], atol=2e-4)


@pytest.mark.parametrize(
    ("format", "options"),
    [("specforge", {"fc_norm": True, "taps": (1, 3, 7)}), ("safeailab", {"arch": "eagle1", "layers": 2})],
)
def test_specforge_and_eagle_compute_the_same_draft_logits_from_an_export(python, format, options, tmp_path):
    target = tiny_target(num_hidden_layers=8)
    jspec.export_head(head := random_head(target, **options), target, format, tmp_path / "head")
    tables = {"embedding": target.embed_tokens.weight[...], "output_rows": target.output_head.weight[...]}
    np.savez(tmp_path / "inputs.npz", **dict(zip(("tokens", "features"), head_inputs(head), strict=True)), **tables)
    command = [python, "-P", ROOT / "tests/support/eagle_side.py", tmp_path, format]
    subprocess.run(command, check=True, env=os.environ | {"TORCHDYNAMO_DISABLE": "1"})
    theirs = np.load(tmp_path / "logits.npy")
    for step, logits in enumerate(theirs):
        np.testing.assert_allclose(draft_logits(head)[step, 1 + step :], logits[: 11 - step], atol=2e-4)


def test_speculators_and_specforge_compute_the_same_logits_from_exports_of_block_heads(python, tmp_path):
    target, features = tiny_target(num_hidden_layers=8), np.random.default_rng(0).normal(size=(9, 96)).astype("f4")
    heads = {
        f"{format}-{arch}": random_block_head(target, arch, format == "speculators", taps=(2, 4, 6))
        for format in ("dflash", "speculators")
        for arch in ("dflash", "dspark")
    }
    for name, head in heads.items():
        jspec.export_head(head, target, name.partition("-")[0], tmp_path / name)
    tables = {"embedding": target.embed_tokens.weight[...], "output_rows": target.output_head.weight[...]}
    np.savez(tmp_path / "inputs.npz", features=features, **tables)
    command = [python, "-P", ROOT / "tests/support/block_side.py", tmp_path]
    subprocess.run(command, check=True, env=os.environ | {"TORCHDYNAMO_DISABLE": "1"})
    for name, head in heads.items():
        ours = slow_block_logits(head, features, 7) + slow_correction(head, 7)
        np.testing.assert_allclose(ours, np.load(tmp_path / name / "logits.npy"), atol=2e-4, err_msg=name)
