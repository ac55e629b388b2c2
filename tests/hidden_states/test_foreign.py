"""Checkpoints of families and quantisations whose layers jspec does not run."""

import shutil

import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import jspec
from jspec.hidden_states.config import HiddenStatesConfig
from jspec.hidden_states.opening import open_source
from jspec.models.config import complete_config
from jspec.models.foreign import ENDINGS, Foreign
from jspec.models.origin import Origin
from jspec.models.reading import read_into
from jspec.storage.files import read_json
from tests.support.hidden_states import NEMOTRON, nemotron_checkpoint
from tests.support.marks import slow
from tests.support.models import checkpoint, tiny_target, write_model
from tests.support.paths import edit_json

torch = pytest.importorskip("torch")
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "n_group": 1, "topk_group": 1}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "num_key_value_heads": 2, "qk_rope_head_dim": 16, **EXPERTS}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
OPTIONS = {
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa"), LATENT),
    **dict.fromkeys(("gemma2", "gemma3_text"), {"final_logit_softcapping": 2.0}),  # noqa: RUF024
    "gemma4_text": {"final_logit_softcapping": 2.0, "vocab_size_per_layer_input": 24, "hidden_size_per_layer_input": 4},
    "granite": {"logits_scaling": 3.0},
    "granitemoehybrid": {"logits_scaling": 3.0, "layer_types": ["mamba", "attention", "mamba"], **MAMBA},
    "falcon_h1": {"lm_head_multiplier": 0.3, "mamba_d_ssm": 64, **MAMBA},
    "nemotron_h": {key: value for key, value in NEMOTRON.items() if key != "family"},
    "glm4_moe": EXPERTS,
    "qwen3_next": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "llama4_text": {"intermediate_size_mlp": 16},
    "jamba": {"attn_layer_offset": 1, "use_mamba_kernels": False},
}
QUICK = ("nemotron_h", "gemma2", "cohere", "nemotron")
WRAPPERS = {"gemma3", "gemma4", "gemma4_unified", "llama4"}  # Of the text models, beside models for images.


@pytest.mark.parametrize("family", [*QUICK, *slow(*sorted(ENDINGS.keys() - {*QUICK} - WRAPPERS))])
def test_the_last_layers_output_gives_transformers_logits(family, tmp_path):
    model = write_model(tmp_path, family, pad_token_id=0, **OPTIONS.get(family, {}))
    target = Foreign(complete_config(read_json(tmp_path / "config.json"), family), nnx.Rngs(0))
    target.origin = Origin(family, folder=tmp_path)
    read_into(target, lambda _: True)
    source, ids = open_source(HiddenStatesConfig("transformers"), target, (0,)), [0, 7, 9, 12, 8, 7]
    with torch.no_grad():
        expected = model(torch.tensor([ids]), use_cache=False).logits[0, :-1]
    first, last = np.split(next(source.read([ids], (0, jspec.FINAL_TAP))), 2, axis=-1)
    np.testing.assert_allclose(target.logits(last), expected, atol=2e-4)
    rows = np.asarray(target.embed_tokens.weight[...])[ids[:-1]]
    np.testing.assert_allclose(first / np.linalg.norm(first), rows / np.linalg.norm(rows), atol=1e-3)


def test_a_family_that_is_not_run_points_to_hidden_states_and_an_unknown_one_is_refused(tmp_path):
    with pytest.raises(jspec.JspecError, match=r"'nemotron_h', whose layers jspec does not run.*--hidden-states"):
        jspec.load_target(nemotron_checkpoint())
    opened = jspec.load_target(nemotron_checkpoint(), layers=False)
    assert (len(opened.layers), opened.hidden_size, opened.end_tokens) == (3, 32, (1,))
    edit_json(shutil.copytree(checkpoint(), tmp_path / "m") / "config.json", model_type="rwkv")
    with pytest.raises(jspec.JspecError, match=r"'rwkv'.*--hidden-states.*nemotron_h"):
        jspec.load_target(tmp_path / "m", layers=False)


def test_a_quantisation_that_is_not_read_keeps_its_other_tensors_and_is_known_by_its_bytes(tmp_path):
    def quantise(value):
        tensors = safetensors.numpy.load_file(checkpoint() / "model.safetensors")
        packed = {name.replace("proj.weight", "proj.qweight"): one for name, one in tensors.items()}
        packed |= {name: np.full((4, 4), value, np.int32) for name in packed if "qweight" in name}
        safetensors.numpy.save_file(packed, folder / "model.safetensors")
        return jspec.load_target(folder, layers=False)

    folder = shutil.copytree(checkpoint(), tmp_path / "m")
    edit_json(folder / "config.json", quantization_config={"quant_method": "awq"})
    first = (opened := quantise(1)).identity()
    np.testing.assert_array_equal(opened.output_head.weight[...], tiny_target().output_head.weight[...])
    assert quantise(1).identity() == first != quantise(2).identity()
    with pytest.raises(jspec.JspecError, match=r"quantised by awq.*--hidden-states"):
        opened.load()


def test_code_in_a_checkpoint_is_never_run(tmp_path):
    folder = shutil.copytree(nemotron_checkpoint(), tmp_path / "m")
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"})
    source = open_source(HiddenStatesConfig("transformers"), jspec.load_target(folder, layers=False), (1,))
    assert next(source.read([[0, 7, 8]], (1,))).shape == (2, 32) and not (tmp_path / "ran").exists()
