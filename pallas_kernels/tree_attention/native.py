"""Tree attention in C++, and the write of new keys and values that comes before it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels import native
from pallas_kernels.tree_attention.layout import Options, within_window


def check_pages(pool: Array, table: Array, prefix: Array, batch: int) -> None:
    if pool.ndim != 5 or batch % len(pool):
        raise TypeError(f"A pool of shape {pool.shape} does not serve {batch} rows.")
    native.check_shapes(table=(table, (batch, table.shape[-1])), prefix=(prefix, (batch,)))


def _check_heads(pool: Array, heads: int, *sizes: int) -> None:
    if heads % pool.shape[2] or max(sizes) > pool.shape[-1]:
        raise TypeError(f"A pool of shape {pool.shape} does not serve {heads} heads of sizes {sizes}.")


def attend(
    queries: Array, pool: Array, table: Array, prefix: Array, mask: Array, options: Options, sinks: Array | None = None
) -> Array:
    batch, length, heads, size = queries.shape
    check_pages(pool, table, prefix, batch)
    _check_heads(pool, heads, size, options.value_size)
    mask, optional = jnp.broadcast_to(mask, (batch, length, mask.shape[-1])).astype(bool), []
    if options.window:
        first, mask = within_window(prefix, mask, options)
        optional += native.integers(first)
    if sinks is not None:
        optional.append(jnp.broadcast_to(sinks, (batch, heads)).astype(jnp.float32))
    return native.call(
        "tree_attention", jax.ShapeDtypeStruct((batch, length, heads, options.value_size), jnp.float32),
        queries, pool, *native.integers(table, prefix), mask, *optional,
        scale=options.scale, keep_first=options.keep_first, has_window=options.window > 0, has_sinks=sinks is not None,
    )  # fmt: skip


def write(pool: Array, table: Array, keys: Array, values: Array, start: Array) -> Array:
    """`pool` with `keys` and `values` [B, T, Hkv, D] in the slots from `start` [B] on. None past the table is kept."""
    check_pages(pool, table, start, len(keys))
    _check_heads(pool, keys.shape[2], keys.shape[-1], values.shape[-1])
    slots = (*keys.shape[:2], pool.shape[2])
    native.check_shapes(keys=(keys, (*slots, keys.shape[-1])), values=(values, (*slots, values.shape[-1])))
    table, start = native.integers(table, start)
    return native.call("write_slots", native.like(pool), pool, table, keys, values, start, aliases={0: 0})
