"""The grouped product in C++."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels import native
from pallas_kernels.grouped_product import reference


def product(tiles: Array, weights: Array, groups: Array, used: Array) -> Array:
    if not native.can_run(tiles, weights):
        return reference.product(tiles, weights, groups, used)
    native.check_shapes(
        weights=(weights, (len(weights), weights.shape[1], tiles.shape[2])), groups=(groups, (len(tiles),))
    )
    out = jax.ShapeDtypeStruct((*tiles.shape[:2], weights.shape[1]), jnp.float32)
    return native.call("grouped_product", out, tiles, weights, *native.integers(groups, used))
