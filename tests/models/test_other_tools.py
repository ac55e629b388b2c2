"""Heads pass between jspec and other tools' own code, which gets an environment of its own."""

import json
import os
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import filelock
import numpy as np
import optax
import pytest

import jspec
from jspec.heads.formats.eagle3 import NORM_FLAGS
from jspec.storage.identity import digest
from jspec.training.losses import lk_hybrid
from jspec.training.objectives import Objective
from jspec.training.packing import pack
from jspec.training.step import start_learning, train_step
from tests.conftest import KEPT
from tests.support.blocks import SCALED, random_block_head, slow_block_states, slow_log_probs, slow_scores
from tests.support.heads import draft_logits, head_inputs
from tests.support.models import checkpoint, random_head, tiny_target
from tests.support.paths import ROOT, edit_json

pytestmark = pytest.mark.slow
# speculators needs an older transformers. Its other requirements are for images and sound, and take gigabytes.
TOOLS = "speculators==0.9.0 hs-connectors==0.9.0 specforge==0.2.0 eagle-llm==1.2.1 dflash==0.1.0"
NEEDS = "transformers==5.19.0 pydantic-settings loguru httpx openai datasets"
RUN_EACH = "import json, runpy, sys\nfor sys.argv in json.loads(sys.argv[1]): runpy.run_path(sys.argv[0])"

SPECULATORS = {"plain": {}, "qwen3": {}, "mrope": {}, "two layers": {"layers": 2}, "sliding": {"windows": (2048,)}}
SPECULATORS |= {flag: {flag: True} for flag in NORM_FLAGS}
EAGLES = {"specforge": {"fc_norm": True, "taps": (1, 3, 7)}, "safeailab": {"arch": "eagle1", "layers": 2}}
PARTIAL_ROPE = {"partial_rotary_factor": 0.25}
# Each begins with the tool that reads it, and has the format, the head's options, and changes to the export's config.
BLOCKS = {
    "specforge-dflash": ("dflash", {}, {}),
    "specforge-dspark": ("dflash", {"arch": "dspark"}, {}),
    "speculators-dflash": ("speculators", {}, {}),
    "speculators-dspark": ("speculators", {"arch": "dspark"}, {}),
    "zlab-windows": ("dflash", {"windows": (6, 0)}, {}),
    "speculators-dflash2": ("speculators", {"arch": "dflash2"}, {}),
    "zlab-dflash2": ("dflash", {"arch": "dflash2", "windows": (6, 0), "conv_kernel_size": 3, **SCALED}, {}),
    "zlab-open-windows": ("dflash", {"windows": (6, 6), "causal_windows": False}, {}),
    "zlab-causal": ("dflash", {}, {"is_causal": True}),
    "zlab-partial-rope": ("dflash", {}, PARTIAL_ROPE),
}
FEATURES = np.random.default_rng(0).normal(size=(9, 96)).astype("f4")
TOKENS, LAST = np.random.default_rng(1).integers(24, size=9), np.random.default_rng(2).normal(size=(9, 32)).astype("f4")


def python_with_tools():
    """It sees this environment's packages, PyTorch among them, behind its own. It is kept for the next run."""
    installed = sorted({f"{one.name}=={one.version}" for one in metadata.distributions() if one.name != "jspec"})
    folder = KEPT / f"other-tools-{digest([TOOLS, NEEDS, sys.version, sys.base_prefix, installed])}"
    python, own = folder / "bin/python", sysconfig.get_path("purelib")
    with filelock.FileLock(f"{folder}.lock"):
        if not (is_ready := (folder / "ready").exists()):
            subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        Path(sysconfig.get_path("purelib", vars={"base": folder}), "outer.pth").write_text(own)
        for packages in () if is_ready else (NEEDS, f"--no-deps {TOOLS}"):
            subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *packages.split()], check=True)
        (folder / "ready").touch()
    return python


@pytest.fixture(scope="module")
def target():
    return tiny_target(num_hidden_layers=8)


@pytest.fixture(scope="module")
def exchanged(target, tmp_path_factory):
    """Every export, and what the other tools made of it. They share one process, since importing them is slow."""
    folder = tmp_path_factory.mktemp("exchanged")
    tables = {"embedding": target.embed_tokens.weight[...], "output_rows": target.output_head.weight[...]}

    def save_inputs(place, head):
        np.savez(place / "inputs.npz", **dict(zip(("tokens", "features"), head_inputs(head), strict=True)), **tables)

    for name, options in SPECULATORS.items():
        jspec.export_head(head := random_head(target, **options), target, "speculators", folder / "ours" / name)
    save_inputs(folder, head)
    (folder / "cases.json").write_text(json.dumps(SPECULATORS))
    for format, options in EAGLES.items():
        jspec.export_head(head := random_head(target, **options), target, format, folder / format / "head")
        save_inputs(folder / format, head)
    edit_json(folder / "specforge/head/config.json", **PARTIAL_ROPE)
    for name, (format, options, changes) in BLOCKS.items():
        is_reduced = format == "speculators" and "dflash2" not in name
        head = random_block_head(target, vocabulary=is_reduced, taps=(2, 4, 6), **options)
        jspec.export_head(head, target, format, folder / "blocks" / name)
        edit_json(folder / "blocks" / name / "config.json", **changes)
    np.savez(folder / "blocks/inputs.npz", features=FEATURES, tokens=TOKENS, last=LAST, **tables)
    sides = [
        ("speculators", folder, checkpoint(num_hidden_layers=8)),
        *(("eagle", folder / format, format) for format in EAGLES),
        ("block", folder / "blocks"),
    ]
    scripts = json.dumps([[ROOT / f"tests/support/{side}_side.py", *rest] for side, *rest in sides], default=str)
    command = [python_with_tools(), "-P", "-c", RUN_EACH, scripts]
    subprocess.run(command, check=True, env=os.environ | {"TORCHDYNAMO_DISABLE": "1"})
    return folder


def assert_same_logits(head, theirs):
    ours = draft_logits(head)
    for step, logits in enumerate(theirs):
        np.testing.assert_allclose(ours[step, 1 + step :], logits[: 11 - step], atol=2e-4)


@pytest.mark.parametrize("writer", ["ours", "theirs"])
@pytest.mark.parametrize("name", SPECULATORS)
def test_both_compute_the_same_draft_logits(target, exchanged, name, writer):
    head, theirs = jspec.load_head(exchanged / writer / name, target), np.load(exchanged / writer / f"{name}.npy")
    assert head.taps == {"ours": (2, 4, 5), "theirs": (1, 3, 6)}[writer] and len(theirs) == 2
    assert_same_logits(head, theirs)


@pytest.mark.parametrize("format", EAGLES)
def test_specforge_and_eagle_compute_the_same_draft_logits_from_an_export(target, exchanged, format):
    head = random_head(target, **EAGLES[format])
    assert_same_logits(head, np.load(exchanged / format / "logits.npy"))
    assert jspec.load_head(exchanged / format / "head", target).layer_config == head.layer_config


@pytest.mark.parametrize("name", BLOCKS)
def test_other_tools_compute_the_same_logits_from_exports_of_block_heads(target, exchanged, name):
    head = jspec.load_head(exchanged / "blocks" / name, target)
    assert head.layer_config.rope.fraction == 1  # The slow pass rotates whole heads.
    of_slot = slow_log_probs if "dflash2" in name else slow_scores
    ours = [of_slot(head, state, 7) for state in slow_block_states(head, FEATURES, 7)]
    np.testing.assert_allclose(ours, np.load(exchanged / "blocks" / name / "logits.npy"), atol=2e-4)


def test_dflash2s_loss_with_lk_hybrid_is_that_of_speculators(target, exchanged):
    head = jspec.load_head(folder := exchanged / "blocks/speculators-dflash2", target)
    rows, objective = pack([jspec.CorpusSample(TOKENS, ((2, 9),))], 9), Objective(optax.sgd(0.0), lk_hybrid, 3)
    learned, features = start_learning(head, objective.optimizer), np.c_[FEATURES, LAST][None]
    ours = train_step(learned, head, target, rows, features, np.zeros(2, np.uint32), objective)[1]["loss"]
    weights = np.dot([6, 5, 4], np.exp(-np.arange(3) / 2))  # jspec divides by these, and speculators by the labels.
    assert float(ours) * weights == pytest.approx(np.load(folder / "loss.npy"), rel=1e-4)
