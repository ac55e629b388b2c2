"""Training on hidden states from outside jspec: from transformers, from a stand-in for vLLM, and from its files."""

import json
import shutil

import numpy as np
import pytest

import jspec
from jspec.cli import main
from jspec.common.errors import JspecError
from jspec.hidden_states.config import HiddenStatesConfig
from jspec.hidden_states.vllm_files import StoredSource
from jspec.hidden_states.vllm_server import IN_FLIGHT, ServerSource
from jspec.training import loop
from tests.support.heads import draft_logits
from tests.support.hidden_states import extracting, greedy_reply, nemotron_checkpoint, write_stored
from tests.support.models import checkpoint, tiny_target
from tests.support.paths import read_rows, write_rows
from tests.support.training import config, tiny_corpus

pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("one_batch_size")
LAYERS = 0, 1, 2, 3


def outline(**changes):
    return jspec.load_target(checkpoint(**changes), dtype="float32", layers=False)


def train(source, out=None, **changes):
    return jspec.train(outline(), tiny_corpus(), config(hidden_states=source, **changes), out=out)


def losses(folder):
    return [row["loss"] for row in read_rows(folder / "metrics.jsonl")]


def token_ids(corpus):
    return [sample.token_ids.tolist() for sample in corpus]


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    return jspec.train(tiny_target(), tiny_corpus(), config(), out=folder), losses(folder)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return write_stored(checkpoint(), tmp_path_factory.mktemp("stored"), token_ids(tiny_corpus()), LAYERS)


@pytest.fixture(scope="module")
def streamed(tmp_path_factory):
    """The folder of a run that nothing interrupts, and the most bytes that its server's folder held."""
    root = tmp_path_factory.mktemp("streamed")
    with extracting(checkpoint(), root / "shared", LAYERS) as server:
        train(HiddenStatesConfig(server.url, str(root / "shared")), root / "head", features="auto")
    return root, server.most_bytes


def assert_equals_local(folder, local):
    np.testing.assert_allclose(losses(folder), local[1], rtol=1e-4)
    np.testing.assert_allclose(draft_logits(jspec.load_head(folder, tiny_target())), draft_logits(local[0]), atol=2e-3)


def test_a_head_from_transformers_equals_a_local_one(local, tmp_path):
    train("transformers", tmp_path)
    assert_equals_local(tmp_path, local)


def test_a_head_from_a_server_equals_a_local_one_and_little_is_on_the_disk(local, streamed):
    root, most_bytes = streamed
    assert_equals_local(root / "head", local)
    longest = max(map(len, token_ids(tiny_corpus())))
    assert 0 < most_bytes <= IN_FLIGHT * (longest * (len(LAYERS) * 32 * 4 + 8) + 200)
    assert not any((root / "shared").iterdir())


def test_a_head_from_files_equals_a_local_one_and_each_batch_loads_a_step_ahead(local, stored, tmp_path, monkeypatch):
    events, read, step = [], StoredSource.read, loop.train_step
    monkeypatch.setattr(StoredSource, "read", lambda *arguments: events.append("loaded") or read(*arguments))
    monkeypatch.setattr(loop, "train_step", lambda *arguments: events.append("queued") or step(*arguments))
    run = config(hidden_states=stored)
    jspec.train(outline(), tiny_corpus(), run, out=tmp_path, on_metrics=lambda row: events.append(row["step"]))
    assert_equals_local(tmp_path, local)
    assert events[events.index("queued") :][:7] == ["queued", "loaded", "queued", 1, "loaded", "queued", 2]

    run = config(hidden_states=shutil.copytree(stored, tmp_path / "moved"))
    monkeypatch.setattr(loop.Run, "fit", None)
    jspec.train(outline(), tiny_corpus(), run, out=tmp_path)
    for other in ("transformers", None):
        with pytest.raises(JspecError, match=r"hidden_states\S* was"):
            train(other, tmp_path)


def test_a_run_whose_server_fails_goes_on_from_another_and_equals_an_unbroken_one(streamed, tmp_path, monkeypatch):
    out, step = tmp_path / "head", loop.train_step

    def go_down(*_):
        raise JspecError("The server is down.")

    with extracting(checkpoint(), tmp_path / "first", LAYERS) as server, monkeypatch.context() as patch:
        steps = []

        def third_step_is_the_last(*arguments):
            steps.append(1)
            if len(steps) == 3:
                patch.setattr(ServerSource, "streams", go_down)
            return step(*arguments)

        patch.setattr(loop, "train_step", third_step_is_the_last)
        with pytest.raises(JspecError, match="is down"):
            train(HiddenStatesConfig(server.url, str(tmp_path / "first")), out, features="auto")
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["3"] and len(losses(out)) == 3

    with extracting(checkpoint(), tmp_path / "second", LAYERS) as server:
        source = HiddenStatesConfig(server.url, str(tmp_path / "second"))
        train(source, out, features="auto")
    whole = streamed[0] / "head"
    assert (out / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    assert losses(out) == losses(whole)
    headers = (out / "training.json").read_text() + (out / "config.json").read_text()
    assert "http" not in headers and str(tmp_path) not in headers
    train(source, out, features="auto")  # A finished run needs no server.


@pytest.mark.parametrize(
    ("layers", "options", "left_out", "message"),
    [
        ((1, 1, 2, 3), {}, 0, "layer 0 are not the target's embeddings"),
        ((0, 1, 3), {}, 0, "of 3 layers"),
        (LAYERS, {"normed": True}, 0, "through the final norm"),
        (LAYERS, {}, 1, "No file in .* holds the sample"),
    ],
)
def test_a_wrong_source_is_refused_before_the_first_step(layers, options, left_out, message, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "train_step", None)
    samples = token_ids(tiny_corpus())
    write_stored(checkpoint(), tmp_path, samples[: len(samples) - left_out], layers, **options)
    with pytest.raises(JspecError, match=message):
        train(tmp_path)


def test_validation_prompts_need_a_target_that_runs():
    with pytest.raises(JspecError, match="use validation_samples"):
        jspec.TrainConfig(hidden_states="transformers", validation_prompts="builtin")


def test_the_wired_start_and_the_taps_scales_need_no_layers():
    sizes = {"num_hidden_layers": 7, "num_attention_heads": 4, "head_dim": 4, "hidden_size": 16}
    corpus, run = jspec.Corpus(tiny_corpus().samples), {"steps": 0, "row_length": 64}
    theirs = jspec.train(outline(**sizes), corpus, jspec.TrainConfig(hidden_states="transformers", **run))
    ours = jspec.train(tiny_target(**sizes), corpus, jspec.TrainConfig(**run))
    assert theirs.config.wired
    np.testing.assert_allclose(theirs.fc.weight[...], ours.fc.weight[...], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("arch", [{}, {"arch": "dflash", "arch_options": {"taps": (1,), "layers": 1, "block_size": 3}}])
def test_the_labels_of_a_target_that_caps_its_logits_are_capped(arch):
    target, rows = outline(family="gemma2", final_logit_softcapping=0.01), []
    run = config(steps=1, hidden_states="transformers", **arch)

    def largest_logit(_, target):
        return abs(target.logits).max(axis=-1)

    jspec.train(target, jspec.Corpus(tiny_corpus().samples), run, loss=largest_logit, on_metrics=rows.append)
    assert rows[0]["loss"] == pytest.approx(0.01, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "format"),
    [
        ("eagle3 --arch.taps 0 1 2", "speculators"),
        ("dflash --arch.taps 1 2 --arch.layers 1 --arch.block-size 4", "dflash"),
    ],
)
def test_a_head_for_a_family_that_jspec_lacks_is_trained_measured_and_exported(arch, format, tmp_path, monkeypatch):
    def run(line):
        assert main(line.split()) == 0

    monkeypatch.chdir(tmp_path)
    folder, target = nemotron_checkpoint(), f"--target {nemotron_checkpoint()} --hidden-states transformers"
    prompts = [sample.token_ids[: sample.spans[0][0]].tolist() for sample in tiny_corpus()[:8]]
    samples = [jspec.Sample(0, 0, None, ids, greedy_reply(folder, ids, 12), None, "length", []) for ids in prompts]
    jspec.Corpus.of(samples).save("corpus")
    sizes = "--steps 120 --batch-tokens 128 --learning-rate 0.01 --validation-samples 1"
    run(f"train {target} --corpus corpus --arch {arch} {sizes} --out head")
    _, validated = (row["acceptance_length"] for row in read_rows("head/metrics.jsonl") if "acceptance_length" in row)

    nemotron = jspec.load_target(folder, layers=False)
    head = jspec.load_head("head", nemotron)
    decoder, settings = jspec.build_decoder(nemotron, head.drafter()), jspec.Settings(max_new_tokens=12)
    results = jspec.evaluate(decoder, prompts[1:], settings, replay=True, hidden_states="transformers")
    assert results.acceptance_length > 2.5  # It has learned these replies by heart.
    held_out = jspec.evaluate(decoder, prompts[:1], settings, replay=True, hidden_states="transformers")
    assert validated == held_out.acceptance_length
    run(f"export head --format {format} --out export")
    exported = jspec.load_head("export", nemotron)
    np.testing.assert_allclose(exported.fc.weight[...], head.fc.weight[...], atol=1e-6)


@pytest.mark.slow
def test_an_experiment_trains_and_measures_from_one_source(tmp_path):
    chats = [[{"role": "user", "content": word}, {"role": "assistant", "content": word * 3}] for word in ("hi", "cab")]
    write_rows(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
    (tmp_path / "prompts.txt").write_text("big\n")
    (tmp_path / "one.toml").write_text(f"""
        target = "{nemotron_checkpoint()}"
        hidden_states = "transformers"
        drafter = "head"
        prompts = "prompts.txt"
        max_new_tokens = 4
        corpus = {{ prompts = "chats.jsonl", keep_replies = true }}
        train = {{ steps = 0, arch_options = {{ taps = [0, 1, 2] }} }}
    """)
    (results,) = jspec.run_experiment(tmp_path / "one.toml", tmp_path / "out").values()
    (header,) = tmp_path.glob("out/heads/*/training.json")
    assert json.loads(header.read_text())["settings"]["hidden_states"]["source"] == "transformers"
    assert results.manifest["hidden_states"]["source"] == "transformers" and results.samples[0].rounds
