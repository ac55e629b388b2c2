"""The grouped product as a loop over tiles, in plain XLA."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.common import dot, on_cpu, precision_for
from pallas_kernels.half_width import widen


def _turns(tiles: Array, used: Array) -> Array | int:
    """A GPU would ask the host at every turn of a loop whose count it must read, so it runs the spare tiles too."""
    return used if on_cpu() else len(tiles)


def product(tiles: Array, weights: Array, groups: Array, used: Array) -> Array:
    def one(index: Array, out: Array) -> Array:
        found = jnp.dot(widen(weights[groups[index]]), tiles[index].T, precision=precision_for(tiles.dtype))
        return out.at[index].set(jnp.where(index < used, found.T, 0))

    return lax.fori_loop(0, _turns(tiles, used), one, jnp.zeros((*tiles.shape[:2], weights.shape[1]), tiles.dtype))


def weight_gradient(tiles: Array, d_out: Array, count: int, groups: Array, used: Array) -> Array:
    def one(index: Array, total: Array) -> Array:
        found = dot(d_out[index].T, tiles[index])
        return total.at[groups[index]].add(jnp.where(index < used, found, 0))

    zeros = jnp.zeros((count, d_out.shape[2], tiles.shape[2]))
    return lax.fori_loop(0, _turns(tiles, used), one, zeros).astype(tiles.dtype)
