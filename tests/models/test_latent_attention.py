"""What is particular to latent attention. test_layer_kinds.py and test_mtp.py compare it with transformers."""

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import jspec
from jspec.cache.paging import page_bytes, split_pools
from jspec.evaluation.toy import TOY_FAMILIES
from jspec.heads.mtp import Mtp, MtpConfig
from jspec.models.checkpoint import shapes_of
from jspec.models.config import complete_config
from pallas_kernels.common import PAGE
from tests.support.decoding import ENDLESS
from tests.support.families import family, logits_of
from tests.support.models import VOCAB, write_model

TOP_K = 12


@jax.jit
def logits(model, tokens):
    cache, mask = model.init_cache(jspec.StateSpec(*tokens.shape, mesh=model.mesh)), jspec.causal_mask(*tokens.shape)
    return model.logits(model(tokens, np.indices(tokens.shape)[1], mask, cache)[0])


def test_glm_4_7_flash_and_its_mtp_layer_cache_only_the_latent():
    model = shapes_of(complete_config({"model_type": "glm4_moe_lite", "num_hidden_layers": 2}, "GLM"), "bfloat16")
    spec = jspec.StateSpec(1, 64)
    caches = jax.eval_shape(
        lambda model: (model.init_cache(spec), Mtp(MtpConfig(), model, nnx.Rngs(0)).empty_cache(spec)), model
    )
    assert page_bytes(split_pools(caches)[1].full) == (2 + 1) * PAGE * (512 + 64) * 2


@pytest.mark.parametrize("name", ["glm_moe_dsa", pytest.param("deepseek_v32", marks=pytest.mark.slow)])
def test_sparse_attention_runs_while_it_equals_dense_attention(name, tmp_path):
    options = TOY_FAMILIES["deepseek_v3"] | {"index_topk": TOP_K, "index_head_dim": 16, "index_n_heads": 2}
    reference = write_model(tmp_path, name, num_hidden_layers=2, num_key_value_heads=2, **options)
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    mtp = {key.replace("layers.1.", "layers.2."): one for key, one in tensors.items() if "layers.1." in key}
    mtp |= {f"model.layers.2.{norm}.weight": np.ones(32, np.float32) for norm in ("enorm", "hnorm", "shared_head.norm")}
    mtp["model.layers.2.eh_proj.weight"] = np.ones((32, 64), np.float32)
    safetensors.numpy.save_file(tensors | mtp, tmp_path / "model.safetensors", {"format": "pt"})
    target = jspec.load_target(tmp_path, dtype="float32")
    tokens = np.random.default_rng(0).integers(VOCAB, size=(1, 2 * TOP_K))

    errors = np.abs(logits(target, tokens) - logits_of(reference, tokens.tolist())[0]).max(axis=-1)[0]
    assert errors[:TOP_K].max() < 2e-4 and errors[TOP_K] > 1e-3
    decoder = jspec.build_decoder(target, "mtp")
    with pytest.raises(jspec.JspecError, match=f"limit of {TOP_K}"):
        jspec.start(decoder, [[3]], ENDLESS, TOP_K + 1)
    jspec.export_head(decoder.drafter.head, target, "mtp", tmp_path / "export")
    assert any(".indexer." in key for key in mtp)
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "export/model.safetensors"), mtp)


@pytest.mark.slow
def test_a_mesh_splits_the_query_heads_and_gives_the_same_logits():
    folder, reference = family("deepseek_v3")
    target = jspec.load_target(folder, dtype="float32", mesh=jax.make_mesh((2, 2), ("data", "model")))
    assert target.layers[0].self_attn.kv_b_proj.weight[...].addressable_shards[0].data.shape == (2 * (8 + 12), 32)
    tokens = np.random.default_rng(0).integers(VOCAB, size=(2, 9))
    np.testing.assert_allclose(logits(target, tokens), logits_of(reference, tokens.tolist()), atol=5e-4)
