import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.grouped_product import grouped_product
from tests.support.kernels import skip_unless_supported


@pytest.mark.parametrize("kernel", ["xla", "pallas"])
def test_values_and_gradients_equal_a_plain_product_and_unused_weights_are_not_read(kernel):
    skip_unless_supported(kernel, 64, "float32")
    rng, groups = np.random.default_rng(0), jnp.array([2, 0, 2, 1])
    tiles, weights, d_out = (rng.normal(size=shape).astype("f4") for shape in ((4, 5, 72), (3, 96, 72), (4, 5, 96)))

    def plain(tiles, weights):
        return jnp.einsum("tri,toi->tro", tiles, weights[groups]).at[3].set(0)

    def grouped(tiles, weights):
        return grouped_product(tiles, weights.at[1].add(jnp.nan), groups, jnp.int32(3), kernel)

    def with_gradients(function):
        out, pull_back = jax.vjp(function, jnp.asarray(tiles), jnp.asarray(weights))
        return out, *pull_back(jnp.asarray(d_out))

    found, expected = (jax.jit(with_gradients, static_argnums=0)(one) for one in (grouped, plain))
    for pair in zip(found, expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-4)
