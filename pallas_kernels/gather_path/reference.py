"""The accept-path gather in plain XLA."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.tree_attention.layout import places


@jax.jit
def _move(pool: Array, sources: tuple[Array, ...], destinations: tuple[Array, ...]) -> Array:
    moved = pool.at[sources].get(mode="clip", wrap_negative_indices=False)
    return pool.at[destinations].set(moved, mode="drop", unique_indices=True, wrap_negative_indices=False)


def gather(pools: Sequence[Array], table: Array, prefix: Array, path: Array) -> list[Array]:
    sources, destinations = (
        places(pools[0], table, prefix[:, None] + nodes) for nodes in (path, jnp.arange(path.shape[1]))
    )
    return [_move(pool, sources, destinations) for pool in pools]
