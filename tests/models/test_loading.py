import shutil
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import torch

import jspec
from jspec.models.rope import Rope
from jspec.models.weights import weights_digest
from tests.support.families import family
from tests.support.models import checkpoint
from tests.support.paths import edit_json


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(checkpoint(), tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "RoPE scaling 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_hidden_layers": 4}, "lacks tensors: layers.3"),
        ({"num_hidden_layers": 2}, "unknown tensors: layers.2"),
        ({"intermediate_size": 64}, r"proj.weight .* has shape \(32, 48\), but its config calls for \(32, 64\)"),
        ({"draft_vocab_size": 8}, "is a draft head"),
    ],
)
def test_a_config_that_cannot_work_is_refused_by_name(folder, changes, message, compilations):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(jspec.JspecError, match=message):
        jspec.load_target(folder)
    assert not compilations


def test_truncated_weights(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(jspec.JspecError, match=r"model\.safetensors is truncated"):
        jspec.load_target(folder)


def test_quantised_tensors(folder):
    safetensors.numpy.save_file({"lm_head.weight": np.zeros((2, 2), np.int8)}, folder / "model.safetensors")
    with pytest.raises(jspec.JspecError, match="quantised"):
        jspec.load_target(folder)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gpt_oss", {"layer_types": ["full_attention", "linear_attention", "full_attention"]}, "'linear_attention'"),
        ("qwen3_5_text", {"attn_output_gate": False}, "sets attn_output_gate to False"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "sets final_logit_softcapping to 30"),
        ("glm4_moe", {"num_experts_per_tok": 5}, "num_experts_per_tok is 5"),
        ("glm4_moe", {"use_qk_norm": False}, "unknown tensors: layers.0.self_attn.k_norm"),
    ],
)
def test_what_would_change_a_familys_mathematics_is_refused_by_name(name, changes, message, tmp_path):
    edit_json(shutil.copytree(family(name)[0], tmp_path / "model") / "config.json", **changes)
    with pytest.raises(jspec.JspecError, match=message):
        jspec.load_target(tmp_path / "model")


def test_end_tokens_come_from_the_generation_config(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[1, 3])
    assert jspec.load_target(folder).end_tokens == (1, 3)


def same_weights(first, second):
    return weights_digest(jspec.load_target(first)) == weights_digest(jspec.load_target(second))


def test_a_stored_output_layer_wins_over_a_config_that_ties_it(folder, capsys):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert same_weights(folder, checkpoint()) and "stored lm_head differs" in capsys.readouterr().err


@pytest.mark.parametrize("keep_both", [False, True])
def test_tied_weights_may_be_stored_as_the_output_layer(tmp_path, keep_both):
    folder = shutil.copytree(checkpoint(tie_word_embeddings=True), tmp_path / "model")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = (tensors.get if keep_both else tensors.pop)("model.embed_tokens.weight")
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    assert same_weights(folder, checkpoint(tie_word_embeddings=True))


def test_a_stale_shard_index_and_pytorch_files(folder):
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone.safetensors"}}')
    assert same_weights(folder, checkpoint())
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for path in folder.glob("model.safetensors*"):
        path.unlink()
    torch.save({name: torch.tensor(array) for name, array in tensors.items()}, folder / "pytorch_model.bin")
    assert same_weights(folder, checkpoint())


def test_yarns_attn_factor_is_ignored_with_a_warning(folder, capsys):
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32, "rope_theta": 1e4}
    edit_json(folder / "config.json", rope_parameters=yarn | {"attn_factor": 0.88})
    assert jspec.load_target(folder).layer_config.rope == Rope.from_json({"rope_parameters": yarn})
    assert "attn_factor" in capsys.readouterr().err


def test_system_prompt_template_and_thinking(folder, tmp_path):
    def text(**options):
        tokenizer = jspec.load_target(folder, **options).tokenizer
        return tokenizer.decode(tokenizer.encode_chat("hi"), special=True)

    template = tmp_path / "template.jinja"
    template.write_text(
        "{{ messages[0].content }} {{ 'a' if enable_thinking else 'b' }} {{ strftime_now('%b') | lower }}"
    )
    assert text() == "<s><user>hi<end><bot>"
    assert text(system="be good") == "<s><system>be good<end><user>hi<end><bot>"
    assert text(chat_template="none") == "<s>hi"
    assert text(chat_template=str(template), thinking=True) == "hi a j<unk>l"  # The date is pinned to July.
    assert text(chat_template=str(template), thinking=False).startswith("hi b")
    with pytest.raises(jspec.JspecError, match="no thinking switch"):
        text(thinking=True)


@pytest.mark.slow
def test_a_large_model_is_never_held_twice():
    """Its file is in bfloat16, so keeping that beside the result would take 1.5 times the memory."""
    name = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    script = (
        f"import sys; sys.modules['torch'] = None; import jspec; jspec.load_target({name!r}, dtype='float32');"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    peak = 1024 * int(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    assert peak < 1.3 * 1.711e9 * 4
