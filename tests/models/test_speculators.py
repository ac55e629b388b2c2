"""Heads pass between jspec and the `speculators` package, which gets an environment of its own."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import jspec
from jspec.models.head_formats import SPECULATORS_FLAGS
from tests.support.heads import draft_logits, head_inputs
from tests.support.models import checkpoint, random_head, tiny_target
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow
CASES = {"plain": {}, "qwen3": {}} | {flag: {flag: True} for flag in SPECULATORS_FLAGS}
# What its models import. Its other requirements are for images and sound, and take gigabytes.
NEEDS = "torch==2.13.0 transformers==5.19.0 pydantic-settings loguru httpx openai datasets"


@pytest.fixture(scope="module")
def python():
    tools = ROOT / ".speculators_cache/bin"
    if not (tools / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", tools.parent], check=True)
        for packages in (NEEDS, "--no-deps speculators==0.9.0 hs-connectors==0.9.0"):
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
