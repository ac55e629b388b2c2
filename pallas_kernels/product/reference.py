"""The product in plain XLA, which first widens the weights."""

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.common import precision_for
from pallas_kernels.half_width import widen


def product(x: Array, weight: Array) -> Array:
    return jnp.tensordot(x, widen(weight).astype(x.dtype), (-1, -1), precision=precision_for(x.dtype))
