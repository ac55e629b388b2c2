import json
import math
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch

import jspec
from jspec.models.rope import Rope
from jspec.models.weights import named_variables, stored_shapes, weights_digest
from pallas_kernels import native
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
        ({"draft_vocab_size": 8}, "is a draft head, not a language model. Use it with the drafter 'head'"),
        ({"architectures": ["DFlashDraftModel"], "dflash_config": {}}, "with the drafter 'head'"),
        ({"architectures": ["Qwen3DSparkModel"]}, "with the drafter 'head'"),
        ({"architectures": ["Eagle3LlamaForCausalLM"]}, "with the drafter 'head'"),
    ],
)
def test_a_config_that_cannot_work_is_refused_by_name(folder, changes, message, compilations):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(jspec.JspecError, match=message):
        jspec.load_target(folder)
    assert not compilations


@pytest.mark.parametrize(("dtype", "advice"), [("float32", ", or set dtype to bfloat16"), ("bfloat16", "")])
def test_a_model_that_does_not_fit_says_what_it_needs_and_what_to_change(dtype, advice, monkeypatch):
    def no_room(*_):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1.00GiB")

    monkeypatch.setattr(jax, "device_put", no_room)
    size = {"float32": "0.1", "bfloat16": "0.0"}[dtype]
    with pytest.raises(jspec.JspecError, match=rf"needs {size} MB on each device\. .* tensor_parallel{advice}\."):
        jspec.load_target(checkpoint(), dtype=dtype)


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


MEASURE_LOADING = """
import sys
sys.modules["torch"] = None
import jspec

def memory(key):
    return 1024 * int(open("/proc/self/status").read().split(key)[1].split()[0])

jspec.load_target(sys.argv[1], dtype=sys.argv[2], layers=False).ends  # What libraries take does not count.
before = memory("VmRSS:")
jspec.load_target(sys.argv[1], dtype=sys.argv[2])
print(memory("VmHWM:") - before)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "width"), [("float32", 2 if native.available() else 4), ("bfloat16", 2)])
def test_a_large_model_is_never_held_twice(dtype, width, tmp_path):
    """400 million weights in bfloat16. Keeping the file beside the result would take 1.5 times the memory, or twice."""
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 1024} | sizes))
    header, end = {}, 0
    for name, shape in stored_shapes(named_variables(jspec.load_target(tmp_path, layers=False).shapes)).items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": (start, end)}
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)  # Zeros, which take no room on the disk.
    command = [sys.executable, "-c", MEASURE_LOADING, tmp_path, dtype]
    # glibc gives back a freed block only above this size. A large model's tensors are above its usual 32 MB.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "1000000"}
    growth = int(subprocess.run(command, stdout=subprocess.PIPE, check=True, env=environment).stdout)
    assert 0.9 < growth / (end / 2 * width) < 1.3
