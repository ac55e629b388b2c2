"""The accept-path gather in plain XLA."""

import jax
from jax import lax
from jaxtyping import Array


def gather(keys: Array, values: Array, prefix: Array, path: Array) -> tuple[Array, Array]:
    @jax.vmap
    def move(cache: Array, start: Array, nodes: Array) -> Array:
        return lax.dynamic_update_slice(cache, cache[:, start + nodes], (0, start, 0))

    return move(keys, prefix, path), move(values, prefix, path)
