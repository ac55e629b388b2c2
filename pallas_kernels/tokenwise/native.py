"""The steps between a layer's products, in C++."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels import native


def rms_norm(x: Array, weight: Array, eps: float) -> Array:
    return native.call("rms_norm", native.like(x), x, jnp.broadcast_to(weight, x.shape[-1:]), eps=eps)


def rotate_halves(heads: Array, cos: Array, sin: Array) -> Array:
    *_, batch, length, _, size = heads.shape
    waves = (batch, length, 1, size // 2)
    native.check_shapes(heads=(heads, (*heads.shape[:-1], size // 2 * 2)), cos=(cos, waves), sin=(sin, waves))
    return native.call("rotate_halves", native.like(heads), heads, cos, sin)


def swiglu(both: Array) -> Array:
    *rows, _, size = both.shape
    native.check_shapes(both=(both, (*rows, 2, size)))
    return native.call("swiglu", jax.ShapeDtypeStruct((*rows, size), both.dtype), both)
