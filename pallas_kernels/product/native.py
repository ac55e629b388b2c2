"""The product in C++, with its rules for `vmap` and for derivatives."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from pallas_kernels import native
from pallas_kernels.product import reference


def multiply(x: Array, weight: Array) -> Array:
    return native.call("product", jax.ShapeDtypeStruct((*x.shape[:-1], *weight.shape[:-1]), jnp.float32), x, weight)


_product = jax.custom_batching.custom_vmap(multiply)


@_product.def_vmap
def _batched(size: int, is_batched: list[bool], x: Array, weight: Array) -> tuple[Array, bool]:
    if not is_batched[1]:
        return _product(x, weight), True
    rows = x if is_batched[0] else jnp.broadcast_to(x, (size, *x.shape))
    return lax.map(lambda pair: _product(*pair), (rows, weight)), True


@jax.custom_jvp
def product(x: Array, weight: Array) -> Array:
    return _product(x, weight)


def _derivative(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (x, weight), (d_x, d_weight) = primals, tangents
    pairs = [pair for pair in ((d_x, weight), (x, d_weight)) if SymbolicZero not in map(type, pair)]
    first, *others = (reference.product(*pair) for pair in pairs)
    return product(x, weight), sum(others, first)


product.defjvp(_derivative, symbolic_zeros=True)
