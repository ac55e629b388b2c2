import errno
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from flax import nnx

import jspec
from jspec.cli import main
from jspec.deploy.check import check_head
from jspec.heads.eagle import Eagle3, Eagle3Config
from jspec.heads.formats.reading import TAPS_KEY
from jspec.models import weights
from jspec.models.rope import Rope
from jspec.models.weights import Stored
from tests.support.decoding import outputs_and_rounds
from tests.support.heads import draft_logits, head_inputs
from tests.support.models import checkpoint, random_head, random_prompts, tiny_target, write_model, write_tokenizer
from tests.support.paths import edit_json

# What NVIDIA's Model Optimizer writes in eagle_config, and some of what other tools leave at the top.
NVIDIAS = dict.fromkeys(("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"), True)
NVIDIAS |= {"use_mtp_layernorm": False, "next_layer_regular": True, "parallel_draft_step": 1}
BOOKKEEPING = {"_name_or_path": "a", "auto_map": {}, "attention_dropout": 0.1, "eos_token_id": [1], "use_cache": True}
BOOKKEEPING |= {"num_local_experts": 8, "target_model_type": "gemma3_text", "transformers_version": "4.28.1"}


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
        decoder = jspec.build_decoder(target, jspec.EagleDrafter(head), coupled=False)
        return outputs_and_rounds(decoder, random_prompts(4))[1]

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
        ("specforge", {"fc_norm": True, "taps": (1, 3, 7)}),
        ("safeailab", {"arch": "eagle1", "layers": 2}),
        ("speculators", {"layers": 2, "windows": (0, 64), "taps": (0, 2, 5, 8)}),
        ("speculators", {"norm_before_residual": True, "norm_output": True, "taps": (0, 3, 7)}),
        ("speculators", {"norm_before_fc": True, "vocabulary": False}),
        (None, {"fc_norm": True, "norm_output": True, "taps": (8,), "layers": 2, "norm_logits": False}),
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
    edit_json(saved / "config.json", eagle_config=NVIDIAS | {TAPS_KEY: [4, 6, 8]})
    assert jspec.load_head(saved, target).taps == (4, 6, 8)
    edit_json(saved / "config.json", architectures=["Qwen3Eagle3Model"], eagle_config=..., target_layer_ids=[0, 2, 4])
    assert jspec.load_head(saved, target).taps == (1, 3, 5)


@pytest.mark.parametrize(
    ("format", "options", "section"),
    [
        ("safeailab", {"arch": "eagle1"}, None),
        ("safeailab", {}, None),
        ("specforge", {}, None),
        ("specforge", {}, "eagle_config"),
        ("speculators", {}, None),
        ("speculators", {}, "transformer_layer_config"),
        (None, {}, None),
    ],
)
def test_every_format_refuses_a_key_that_it_does_not_know(target, format, options, section, tmp_path):
    head = random_head(target, **options)
    jspec.export_head(head, target, format, tmp_path) if format else jspec.save_head(head, tmp_path)
    edit_json(tmp_path / "config.json", **BOOKKEEPING)
    jspec.load_head(tmp_path, target)
    config = json.loads((tmp_path / "config.json").read_text())
    edit_json(tmp_path / "config.json", **({section: config[section] | {"gain": 2}} if section else {"gain": 2}))
    with pytest.raises(jspec.JspecError, match=f"it uses {f'{section}.' if section else ''}gain = 2"):
        jspec.load_head(tmp_path, target)


def test_a_known_key_is_refused_where_its_value_changes_the_drafts(target, saved):
    edit_json(saved / "config.json", eagle_config=NVIDIAS | {"parallel_draft_step": 4})
    with pytest.raises(jspec.JspecError, match=r"it uses eagle_config\.parallel_draft_step = 4\. If"):
        jspec.load_head(saved, target)


def test_rope_options_that_a_head_kept_from_its_target_change_nothing(target, tmp_path):
    jspec.export_head(head := random_head(target), target, "speculators", tmp_path)
    layer = json.loads((tmp_path / "config.json").read_text())["transformer_layer_config"]
    rope = {"rope_type": "default", "mrope_section": [1, 1, 0], "partial_rotary_factor": 0.25}
    edit_json(tmp_path / "config.json", transformer_layer_config=layer | {"rope_parameters": rope})
    assert jspec.load_head(tmp_path, target).layer_config == head.layer_config
    assert "partial_rotary_factor" in check_head(tmp_path, engine="vllm").problems[0]


def test_eagles_own_loader_is_left_to_copy_the_targets_embedding(saved):
    assert "target_hidden_size" not in json.loads((saved / "config.json").read_text())


@pytest.mark.parametrize("feedback", [True, False])
def test_norm_output_means_what_the_servers_mean(target, saved, feedback, capsys):
    (saved / "README.md").unlink()
    edit_json(saved / "config.json", architectures=["LlamaForCausalLMEagle3"], norm_output=feedback)
    config = jspec.load_head(saved, target).config
    assert (config.norm_output, config.norm_logits) == (feedback, True) and "norm_output" in capsys.readouterr().err


def test_vllms_flat_layout_keeps_its_taps_flags_and_head_size(target, tmp_path):
    options = Eagle3Config(taps=(1, 2, 6, 8), norm_output=True, norm_before_residual=True, norm_before_fc=True)
    head = Eagle3(options, target, None, nnx.Rngs(0), replace(target.layer_config, head_size=32))
    jspec.save_head(head, tmp_path, compact=False)
    edit_tensors(tmp_path, lambda tensors: tensors.pop("lm_head.weight"))  # It borrows the target's.
    edit_json(
        tmp_path / "config.json", jspec=..., draft_vocab_size=..., architectures=["Eagle3LlamaForCausalLM"],
        eagle_aux_hidden_state_layer_ids=[1, 2, 6, 8], norm_output=True, norm_before_residual=True,
        eagle_config={"norm_before_fc": True},
    )  # fmt: skip
    np.testing.assert_allclose(draft_logits(jspec.load_head(tmp_path, target)), draft_logits(head), atol=1e-6)


def test_an_eagle1_head_with_qkv_bias(target, tmp_path):
    jspec.export_head(random_head(target, "eagle1"), target, "safeailab", tmp_path / "head")
    without = draft_logits(jspec.load_head(tmp_path / "head", target))
    biases = {
        f"layers.0.self_attn.{name}_proj.bias": np.ones(size, "f4")
        for name, size in zip("qkv", (32, 16, 16), strict=True)
    }
    edit_tensors(tmp_path / "head", lambda tensors: tensors.update(biases))
    edit_json(tmp_path / "head/config.json", qkv_bias=True)
    head = jspec.load_head(tmp_path / "head", target)
    jspec.export_head(head, target, "safeailab", tmp_path / "again")
    np.testing.assert_array_equal(draft_logits(jspec.load_head(tmp_path / "again", target)), draft_logits(head))
    assert np.abs(draft_logits(head) - without).max() > 0.1


def test_a_sliding_layer_sees_only_its_window(target):
    head = random_head(target, windows=(4,))
    drafter, (tokens, features) = jspec.EagleDrafter(head), head_inputs(head)

    def state_after(start):
        """RoPE is relative, so a head that sees 4 tokens cannot tell how many came before them."""
        commit = jspec.Commit(tokens[None, start:11], features[:, start:11], tokens[[11]], np.array([11 - start]))
        return drafter.observe(drafter.init(jspec.StateSpec(1, 16)), commit).hidden

    np.testing.assert_allclose(state_after(0), state_after(7), atol=1e-4)
    assert np.abs(state_after(0) - state_after(8)).max() > 0.01


def test_export_reads_none_of_the_targets_layers(target, tmp_path):
    folder = shutil.copytree(checkpoint(num_hidden_layers=8), tmp_path / "target")
    edit_tensors(folder, lambda tensors: [tensors.pop(name) for name in list(tensors) if ".layers." in name])
    jspec.save_head(head := random_head(target), tmp_path / "head", compact=False)
    assert main(f"export {tmp_path}/head --target {folder} --format speculators --out {tmp_path}/out".split()) == 0
    np.testing.assert_array_equal(draft_logits(jspec.load_head(tmp_path / "out", target)), draft_logits(head))


@pytest.mark.parametrize(
    ("format", "options", "changes", "server", "problem"),
    [
        ("specforge", {"taps": (1, 3, 7)}, {}, "sglang", None),
        ("specforge", {"taps": (1, 3, 7)}, {}, "vllm", None),
        ("speculators", {"taps": (0, 1, 3, 8), "layers": 2, "vocabulary": False}, {}, "vllm", None),
        ("specforge", {"taps": (1, 3, 7)}, {TAPS_KEY: ...}, "vllm", "reads the taps [2, 4, 5], and jspec [1, 3, 7]"),
        ("specforge", {}, {"eagle_config": {TAPS_KEY: [3, 1, 4]}}, "sglang", "--arch.taps 2 4 5"),
        ("specforge", {}, {"norm_before_residual": True}, "sglang", "without --arch.norm-before-residual"),
        ("specforge", {"vocabulary": False}, {}, "vllm", "refuses d2t"),
        ("speculators", {}, {"norm_before_residual": ...}, "vllm", "takes norm_before_residual as True"),
        ("speculators", {}, {}, "sglang", "only the architecture"),
        ("safeailab", {}, {"intermediate_size": 40}, None, "jspec cannot load it: midlayer.mlp"),
    ],
)
def test_check_reads_no_weights(target, format, options, changes, server, problem, tmp_path, capsys, monkeypatch):
    jspec.export_head(random_head(target, **options), target, format, tmp_path / "head")
    edit_json(tmp_path / "head/config.json", **changes)
    folder = shutil.copytree(checkpoint(num_hidden_layers=8), tmp_path / "target")
    (folder / "model.safetensors").unlink()
    monkeypatch.setattr(weights, "Stored", lambda shape, *_: Stored(shape, None))
    status = main(f"check {tmp_path}/head --target {folder}{f' --for {server}' if server else ''}".split())
    assert status == bool(problem) and (problem or "will load") in capsys.readouterr().out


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
        ("speculators", {"arch": "eagle1"}, "architecture, eagle1. Use the format safeailab"),
        ("specforge", {"norm_logits": False}, "norm_logits"),
        ("specforge", {"taps": (4, 2, 5)}, "taps"),
        ("speculators", {"taps": (2, 2, 5)}, "taps"),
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
        (lambda tensors: tensors.update(gain=tensors.pop("norm.weight")), "norm.weight. It has unknown tensors: gain"),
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


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("kind", ["model", "weights alone", "shards alone", "config alone", "export", "training"])
def test_saving_replaces_nothing_but_a_saved_head(target, saved, kind, tmp_path):
    folder = shutil.copytree(saved if kind == "export" else checkpoint(), tmp_path / "folder")
    if kind in ("weights alone", "shards alone", "training"):
        (folder / "config.json").unlink()
    if kind == "shards alone":
        (folder / "model.safetensors").rename(folder / "part")
        (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "part"}}')
    if kind in ("config alone", "training"):
        (folder / "model.safetensors").unlink()
    if kind == "training":
        (folder / "training.json").write_text('{"format_version": 1, "settings": {"seed": 0}}')
    head, before = random_head(target), contents(folder)
    with pytest.raises(jspec.JspecError, match="Use another folder"):
        jspec.save_head(head, folder)
    with pytest.raises(jspec.JspecError, match="Use a new folder"):
        jspec.export_head(head, target, "safeailab", folder)
    assert contents(folder) == before


def test_a_saved_head_is_replaced_whole_or_not_at_all(target, tmp_path, monkeypatch):
    def full_disk(path, *_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "notes.txt").write_text("mine")
    jspec.save_head(random_head(target), tmp_path)
    other, before = random_head(target, fc_norm=True), contents(tmp_path)
    for write in ("write_text", "write_bytes"):
        with monkeypatch.context() as patch, pytest.raises(jspec.JspecError, match="No space left"):
            patch.setattr(Path, write, full_disk)
            jspec.save_head(other, tmp_path)
        assert contents(tmp_path) == before
    jspec.save_head(other, tmp_path)
    assert jspec.load_head(tmp_path, target).config.fc_norm and contents(tmp_path).keys() == before.keys()


def test_export_and_check_use_the_heads_own_target(target, tmp_path, capsys):
    def export(head, out):
        return main(f"export {tmp_path / head} --format specforge --out {tmp_path / out}".split())

    jspec.save_head(random_head(target), tmp_path / "head")
    assert export("head", "first") == export("first", "second") == 0
    assert f"draft head for `{target.origin.name}`" in (tmp_path / "second/README.md").read_text()
    assert main(["check", str(tmp_path / "second")]) == 0 and f"target: {target.origin.name}" in capsys.readouterr().out
    (tmp_path / "second/README.md").unlink()
    assert export("second", "third") == 2 and "Give that with --target" in capsys.readouterr().err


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
