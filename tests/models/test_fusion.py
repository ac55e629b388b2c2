import jax
import numpy as np
import pytest
from flax import nnx

from jspec.models.fused_mlp import FusedMLP, fuse_mlps, separate_mlps
from jspec.models.layers import DecoderLayer, LayerConfig
from jspec.models.weights import named_variables, weights_digest


@pytest.mark.parametrize("bias", [False, True])
def test_a_fused_mlp_computes_and_hashes_as_the_separate_one(bias):
    layer, rng = DecoderLayer(LayerConfig(16, 24, 2, 1, 8, mlp_bias=bias), 0, nnx.Rngs(0)), np.random.default_rng(0)
    for variable in named_variables(layer).values():
        variable[...] += 0.3 * rng.normal(size=variable.shape).astype(np.float32)
    x, norm = 5 * jax.random.normal(jax.random.key(0), (2, 3, 16)).at[0, 0].set(0), layer.post_attention_layernorm
    expected, digest, names = layer.mlp(norm(x)), weights_digest(layer), list(named_variables(layer))
    assert isinstance(fuse_mlps(layer).mlp, FusedMLP) and weights_digest(layer) == digest
    np.testing.assert_allclose(layer.mlp(norm(x)), expected, atol=1e-4)
    assert list(named_variables(separate_mlps(layer))) == names and weights_digest(layer) == digest
