"""Gemma 4's layouts on disk. test_layer_kinds.py has its trees and packed rows."""

import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

import jspec
from jspec.evaluation.toy import TOY_FAMILIES, next_logits
from jspec.storage.files import read_json, write_json
from tests.support.families import family, logits_of, target_of
from tests.support.models import VOCAB, randomise_vectors
from tests.support.paths import edit_json

TEXT = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
TEXT |= {"vocab_size": VOCAB, "max_position_embeddings": 16, "num_hidden_layers": 2, "initializer_range": 0.2}
TEXT |= {"sliding_window": 4, "global_head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}
TOWER = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
PARTS = {
    "gemma4": {
        "text_config": TEXT | {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": VOCAB},
        "vision_config": TOWER | {"num_key_value_heads": 1, "position_embedding_size": 4},
        "audio_config": TOWER | {"output_proj_dims": 8},
    },
    "gemma4_unified": {
        "text_config": TEXT,
        "vision_config": {"mm_embed_dim": 8, "output_proj_dims": 8, "mm_posemb_size": 4, "patch_size": 2},
        "audio_config": {},
    },
}


@pytest.fixture
def copied(tmp_path):
    return shutil.copytree(family("gemma4_text")[0], tmp_path / "m")


@pytest.mark.parametrize("name", PARTS)
def test_the_text_of_a_multimodal_checkpoint(name, tmp_path):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(name, **PARTS[name]))
    randomise_vectors(model).eval().save_pretrained(tmp_path)
    text = [3, 9, 4, 7, 7, 12, 5, 20]
    found = next_logits(jspec.load_target(tmp_path, dtype="float32"), [text])
    np.testing.assert_allclose(found[0], logits_of(model, [text])[0][-1], atol=2e-4)


def test_the_published_layout_is_the_same_model(copied):
    """It has flat keys for the full layers, and tensors for keys that are never made."""
    assert "global_head_dim" not in read_json(copied / "config.json")
    sizes = {"global_head_dim": TOY_FAMILIES["gemma4_text"]["global_head_dim"], "num_global_key_value_heads": 1}
    write_json(
        copied / "config.json",
        {key: value for key, value in read_json(copied / "config.json").items() if key != "per_layer_config"} | sizes,
    )
    tensors = safetensors.numpy.load_file(copied / "model.safetensors")
    spare = {name.replace(".1.", ".2."): one for name, one in tensors.items() if ".1.self_attn.k_" in name}
    safetensors.numpy.save_file(tensors | spare, copied / "model.safetensors")
    found, expected = jspec.load_target(copied, dtype="float32", layers=False), target_of("gemma4_text")
    assert len(spare) == 2 and found.architecture() == expected.architecture()
    assert found.weights_digest() == expected.weights_digest()
    assert sum(leaf.size for leaf in jax.tree.leaves(found)) == (VOCAB + 1) * 32  # No per-layer table is read.


def test_a_layer_that_shares_keys_has_no_cache():
    cache = jax.eval_shape(lambda: target_of("gemma4_text").init_cache(jspec.StateSpec(1, 64)))
    assert [pool and pool.pages.shape[2::2] for pool in cache.layers] == [(2, 2 * 16), (1, 2 * 32), None]
    assert sorted(cache.experts) == [0, 1, 2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"num_kv_shared_layers": 2}, "no full_attention layer with keys"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config sets intermediate_size"),
        ({"top_k_experts": None}, "needs num_experts, top_k_experts"),
    ],
)
def test_a_variant_that_is_not_built_is_refused_by_name(changes, message, copied):
    edit_json(copied / "config.json", **changes)
    with pytest.raises(jspec.JspecError, match=message):
        jspec.load_target(copied)


def test_a_mesh_must_divide_the_full_layers_heads():
    with pytest.raises(jspec.JspecError, match="Use a divisor of 1"):
        jspec.load_target(family("gemma4_text")[0], mesh=jax.make_mesh((1, 2), ("data", "model")))


def test_which_layers_have_rope_counts_in_smollm3s_identity(tmp_path):
    edit_json(shutil.copytree(family("smollm3")[0], tmp_path / "m") / "config.json", no_rope_layers=[0, 1, 1])
    assert jspec.load_target(tmp_path / "m", layers=False).architecture() != target_of("smollm3").architecture()
