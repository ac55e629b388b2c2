"""The accept-path gather in plain XLA."""

from collections.abc import Sequence

import jax
from jax import lax
from jaxtyping import Array


@jax.jit
@jax.vmap
def _move(cache: Array, start: Array, nodes: Array) -> Array:
    return lax.dynamic_update_slice(cache, cache[:, start + nodes], (0, start, 0))


def gather(caches: Sequence[Array], prefix: Array, path: Array) -> list[Array]:
    return [_move(cache, prefix, path) for cache in caches]
