"""The steps between a layer's products, in plain XLA."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array


def rms_norm(x: Array, weight: Array, eps: float) -> Array:
    wide = x.astype(jnp.float32)
    normed = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return weight * normed.astype(weight.dtype)


def rotate_halves(heads: Array, cos: Array, sin: Array) -> Array:
    # Each half times cos, plus or minus the other times sin. Unlike a concatenation, this fuses well.
    halves = heads.reshape(*heads.shape[:-1], 2, -1)
    signs = np.array([[-1], [1]], np.float32)
    rotated = halves * cos[..., None, :] + halves[..., ::-1, :] * sin[..., None, :] * signs
    return rotated.reshape(heads.shape).astype(heads.dtype)


def swiglu(both: Array) -> Array:
    return jax.nn.silu(both[..., 0, :]) * both[..., 1, :]
