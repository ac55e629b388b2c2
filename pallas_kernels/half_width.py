"""float32 values that fit bfloat16, stored as the upper half of their bits."""

import jax
import jax.numpy as jnp
from jax import lax

# Bits, since XLA would widen a whole bfloat16 table to read one row of it.
HALF = jnp.dtype(jnp.uint16)


def is_half(array: object) -> bool:
    return getattr(array, "dtype", None) == HALF


def widen(array: jax.Array) -> jax.Array:
    """`HALF` bits as float32, which is exact. Any other array is returned as it is."""
    return lax.bitcast_convert_type(array.astype(jnp.uint32) << 16, jnp.float32) if is_half(array) else array
