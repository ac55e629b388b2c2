"""The accept-path gather in plain XLA."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


@jax.jit
@jax.vmap
def _move(cache: Array, start: Array, nodes: Array) -> Array:
    return lax.dynamic_update_slice(cache, cache[:, start + nodes], (0, start, 0))


@jax.jit
@jax.vmap
def _move_in_ring(cache: Array, start: Array, nodes: Array) -> Array:
    slots = cache.shape[1]
    return cache.at[:, (start + jnp.arange(len(nodes))) % slots].set(cache[:, (start + nodes) % slots])


def gather(caches: Sequence[Array], prefix: Array, path: Array, ring: bool = False) -> list[Array]:
    return [(_move_in_ring if ring else _move)(cache, prefix, path) for cache in caches]
