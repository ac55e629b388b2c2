"""What an engine does to the caches in a state, wherever they lie in it. Every function is pure.

One page number means the same slots in every pool of the target and the drafter, so one table serves them all.
"""

from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jspec.cache.keys_values import KVCache
from jspec.cache.pool import Pool, is_pool
from jspec.common.pytrees import Record

T = TypeVar("T")


class Pools(Record):
    """The pages of a state's caches, by the table that they follow."""

    full: list[Array]
    windowed: list[Array]
    mesh_axes: ClassVar = Pool.mesh_axes


def split_pools(state: T) -> tuple[T, Pools]:
    """The state without its pages, which leaves every array batch-first, and the pages."""
    pools = Pools([], [])

    def take(pool: Pool) -> Pool:
        (pools.windowed if pool.windowed else pools.full).append(pool.pages)
        return pool.replace(pages=None)

    return jax.tree.map(lambda node: take(node) if is_pool(node) else node, state, is_leaf=is_pool), pools


def join_pools(rows: T, pools: Pools) -> T:
    """The inverse of `split_pools`, for any number of `rows` that the data shards divide."""
    full, windowed = iter(pools.full), iter(pools.windowed)

    def put(pool: Pool) -> Pool:
        return pool.replace(pages=next(windowed if pool.windowed else full))

    return jax.tree.map(lambda node: put(node) if is_pool(node) else node, rows, is_leaf=is_pool)


def with_tables(state: T, table: Int[Array, "B pages"], window_table: Int[Array, "B pages"] | None = None) -> T:
    """Call it inside `jit`, which gives each cache a copy, so that the state can be donated."""

    def put(cache: KVCache) -> KVCache:
        return cache.replace(table=table, window_table=None if cache.window_table is None else window_table)

    return jax.tree.map(lambda node: put(node) if _is_cache(node) else node, state, is_leaf=_is_cache)


def copy_pages(pools: list[Array], source: Int[Array, "G K"], destination: Int[Array, "G K"]) -> list[Array]:
    """Copy K pages within each group of every pool, as if all reads came first."""
    groups = jnp.arange(len(source))[:, None]
    return [pool.at[groups, destination].set(pool[groups, source]) for pool in pools]


def page_bytes(pools: list[Any]) -> int:
    """What one page takes in all of `pools` together."""
    return sum(pool.size // (pool.shape[0] * pool.shape[1]) * pool.dtype.itemsize for pool in pools)


def kept_window(state: Any) -> int:
    """How many of the latest final tokens must keep their pages in the windowed pools. It is 0 if there are none."""
    return max((max(cache.windows) for cache in caches_in(state) if cache.window_table is not None), default=0)


def caches_in(state: Any) -> list[KVCache]:
    return list(filter(_is_cache, jax.tree.leaves(state, _is_cache)))


def _is_cache(node: Any) -> bool:
    return isinstance(node, KVCache)
