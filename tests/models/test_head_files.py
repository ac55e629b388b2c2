import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch
from flax import nnx

import jspec
from jspec.models.eagle import Eagle3, Eagle3Config
from jspec.models.rope import Rope
from tests.support.decoding import ENDLESS, engine_for
from tests.support.heads import draft_logits
from tests.support.models import checkpoint, random_head, random_prompts, tiny_target, write_model, write_tokenizer
from tests.support.paths import edit_json


@pytest.fixture(scope="module")
def target():
    return tiny_target(num_hidden_layers=8)


@pytest.fixture
def saved(target, tmp_path):
    jspec.export_head(random_head(target), target, "safeailab", tmp_path / "head")
    return tmp_path / "head"


def edit_tensors(folder, change):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    change(tensors)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("format", ["safeailab", "specforge", "speculators"])
def test_an_export_gives_the_same_rounds(target, format, tmp_path):
    def rounds(head):
        engine = engine_for(jspec.build_decoder(target, jspec.EagleDrafter(head)), batch_size=1)
        return [sample.rounds for sample in engine.generate(random_prompts(4), ENDLESS)]

    head = random_head(target, own_lm_head=True)
    jspec.export_head(head, target, format, tmp_path)
    assert rounds(jspec.load_head(tmp_path, target)) == rounds(head)
    assert max(map(max, rounds(head))) > 1
    assert format in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("safeailab", {"arch": "eagle1"}),
        ("safeailab", {"arch": "eagle1", "bias": False}),
        ("safeailab", {"vocabulary": False}),
        ("specforge", {"fc_norm": True, "norm_logits": False, "taps": (1, 3, 7)}),
        ("speculators", {"norm_before_residual": True, "norm_output": True, "taps": (0, 3, 7)}),
        ("speculators", {"norm_before_fc": True, "vocabulary": False}),
        (None, {"fc_norm": True, "norm_output": True, "taps": (8,)}),
    ],
)
def test_every_option_survives(target, format, options, tmp_path):
    head = random_head(target, **options)
    jspec.export_head(head, target, format, tmp_path) if format else jspec.save_head(head, tmp_path)
    loaded = jspec.load_head(tmp_path, target)
    assert loaded.taps == head.taps
    np.testing.assert_allclose(draft_logits(loaded), draft_logits(head), atol=1e-6)


def test_formats_number_taps_differently(target, saved):
    edit_json(saved / "config.json", architectures=["LlamaForCausalLMEagle3"])
    assert jspec.load_head(saved, target).taps == (2, 4, 5)
    edit_json(saved / "config.json", eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 2, 6]})
    assert jspec.load_head(saved, target).taps == (1, 3, 7)


def test_rope_and_head_size_are_the_heads_own(target, saved, tmp_path):
    edit_json(saved / "config.json", rope_theta=..., head_dim=8)
    config = jspec.load_head(saved, target).layer_config
    assert (config.rope.theta, config.head_size) == (10_000, 16)  # SafeAILab ignores head_dim.
    layer = replace(config, head_size=32, rope=Rope(77.0))
    head = Eagle3(Eagle3Config(), target, None, nnx.Rngs(0), layer)
    jspec.export_head(head, target, "specforge", tmp_path / "wide")
    assert jspec.load_head(tmp_path / "wide", target).layer_config == layer
    with pytest.raises(jspec.JspecError, match=r"head size\. Use the format specforge or speculators"):
        jspec.export_head(head, target, "safeailab", tmp_path / "refused")


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("safeailab", {"fc_norm": True}, "fc_norm"),
        ("safeailab", {"taps": (1, 2, 3)}, "taps"),
        ("specforge", {"norm_before_residual": True}, "norm_before_residual. Use the format speculators"),
        ("speculators", {"arch": "eagle1"}, "EAGLE-1"),
    ],
)
def test_export_refuses_what_a_format_cannot_say(target, format, options, message, tmp_path):
    with pytest.raises(jspec.JspecError, match=message):
        jspec.export_head(random_head(target, **options), target, format, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_compact_head_leaves_out_the_targets_rows_and_export_restores_them(target, tmp_path):
    head = random_head(target)
    jspec.save_head(head, tmp_path / "compact", compact=True)
    assert "lm_head.weight" not in safetensors.numpy.load_file(tmp_path / "compact/model.safetensors")
    jspec.export_head(jspec.load_head(tmp_path / "compact", target), target, "safeailab", tmp_path / "full")
    rows = safetensors.numpy.load_file(tmp_path / "full/model.safetensors")["lm_head.weight"]
    np.testing.assert_array_equal(rows, head.rows_of(target))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("norm.weight"), "lacks tensors: norm.weight"),
        (lambda tensors: tensors.update({"fc_norm.0.weight": np.ones(32)}), "unknown tensors: fc_norm.0.weight"),
        (lambda tensors: tensors.update({"fc.weight": np.ones((32, 64))}), r"fc.weight .* has shape \(32, 64\)"),
        (lambda tensors: tensors.update(t2d=np.roll(tensors["t2d"], 1)), "d2t and t2d that name different tokens"),
        (lambda tensors: tensors.update(d2t=np.flatnonzero(tensors["t2d"])), "offsets, not ids"),
        (lambda tensors: tensors.pop("d2t"), "t2d but no d2t"),
    ],
)
def test_damaged_heads(target, saved, change, message):
    edit_tensors(saved, change)
    with pytest.raises(jspec.JspecError, match=message):
        jspec.load_head(saved, target)


def test_a_head_for_another_target(saved):
    with pytest.raises(jspec.JspecError, match="is for a target of hidden size 32 and vocabulary 24"):
        jspec.load_head(saved, tiny_target(vocab_size=32))


def test_another_tokenizer_is_refused_and_other_weights_get_a_warning(target, tmp_path, capsys):
    head = random_head(target)
    head.notes["target"] = target.identity()
    jspec.save_head(head, tmp_path / "head")
    jspec.load_head(tmp_path / "head", jspec.load_target(checkpoint(num_hidden_layers=8, seed=1)))
    assert "other weights" in capsys.readouterr().err
    write_model(tmp_path / "other", num_hidden_layers=8)
    write_tokenizer(tmp_path / "other", "0123456789")
    with pytest.raises(jspec.JspecError, match="tokenizer"):
        jspec.load_head(tmp_path / "head", jspec.load_target(tmp_path / "other"))


class Opens:
    """Unpickling this would create a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pytorch_files_load_without_running_code(target, saved, tmp_path):
    expected = draft_logits(jspec.load_head(saved, target))
    tensors = safetensors.numpy.load_file(saved / "model.safetensors")
    (saved / "model.safetensors").unlink()
    torch.save({name: torch.tensor(array) for name, array in tensors.items()}, saved / "pytorch_model.bin")
    np.testing.assert_array_equal(draft_logits(jspec.load_head(saved, target)), expected)
    torch.save({"fc.weight": Opens(tmp_path / "ran")}, saved / "pytorch_model.bin")
    with pytest.raises(jspec.JspecError, match="runs no code"):
        jspec.load_head(saved, target)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_cannot_name_code_or_come_from_the_future(target, tmp_path):
    jspec.save_head(random_head(target), tmp_path)
    notes = json.loads((tmp_path / "config.json").read_text())["jspec"]
    edit_json(tmp_path / "config.json", jspec=notes | {"arch": "os:getcwd"})
    with pytest.raises(jspec.JspecError, match="runs no code that a checkpoint names"):
        jspec.load_head(tmp_path, target)
    edit_json(tmp_path / "config.json", jspec=notes | {"format_version": 99})
    with pytest.raises(jspec.JspecError, match="Upgrade jspec"):
        jspec.load_head(tmp_path, target)
