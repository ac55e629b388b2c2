import jax
import numpy as np
import pytest
from flax import nnx

from jspec.models.layers import DecoderLayer, LayerConfig
from jspec.models.parts import separate_mlps
from jspec.models.weights import Stored, fill, named_variables, stored_shapes, weights_digest


@pytest.mark.parametrize("bias", [False, True])
def test_a_fused_mlp_loads_computes_and_hashes_as_the_separate_one(bias):
    sizes, rng = LayerConfig(16, 24, 2, 1, 8, mlp_bias=bias), np.random.default_rng(0)
    separate, fused = (DecoderLayer(sizes, 0, nnx.Rngs(0), fused=fused) for fused in (False, True))
    shapes = {name: variable.shape for name, variable in named_variables(separate).items()}
    assert list(stored_shapes(named_variables(fused)).items()) == list(shapes.items())
    arrays = {name: 0.3 * rng.normal(size=shape) for name, shape in shapes.items()}
    tensors = {name: Stored(array.shape, array.copy) for name, array in arrays.items()}
    for layer in (separate, fused):
        fill(named_variables(layer), tensors, "float32", "the test")
    x = jax.random.normal(jax.random.key(0), (2, 3, 16))
    np.testing.assert_allclose(fused.mlp(x), separate.mlp(x), atol=1e-4)
    assert "mlp.gate_up_weight" in named_variables(fused) and weights_digest(fused) == weights_digest(separate)
    assert list(named_variables(separate_mlps(fused))) == list(shapes)
    assert weights_digest(fused) == weights_digest(separate)
