"""Array layouts shared by the attention back ends."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int


@dataclass(frozen=True)
class Options:
    """How a layer attends. `tree_attention` fills in the two defaults that depend on the size of a key."""

    scale: float = 0  # Of the scores. The default is 1 over the root of that size.
    value_size: int = 0  # The default is that size.
    window: int = 0  # If not 0, a query sees only the last so many tokens of its own path,
    keep_first: int = 0  # and the first so many.


def places(pool: Array, table: Int[Array, "B pages"], slots: Int[Array, "B T"]) -> tuple[Array, ...]:
    """The index at which `pool` has [B, T, Hkv, W] for these `slots`. One past the table is out of bounds."""
    groups, pages, heads, page_size, _ = pool.shape
    rows, entry, within = jnp.arange(len(table))[:, None], lax.div(slots, page_size), lax.rem(slots, page_size)
    page = jnp.asarray(table).at[rows, entry].get(mode="fill", fill_value=pages, wrap_negative_indices=False)
    # With a slice in place of the heads' index, XLA would transpose the pool to write to it.
    return rows[..., None] // (len(table) // groups), page[..., None], jnp.arange(heads), within[..., None]


def by_row(pool: Array, table: Int[Array, "B pages"]) -> Float[Array, "B Hkv S W"]:
    """A copy of each row's slots, in order."""
    groups = jnp.arange(len(table))[:, None] // (len(table) // len(pool))
    return jnp.asarray(pool)[groups, table].swapaxes(1, 2).reshape(len(table), pool.shape[2], -1, pool.shape[-1])


def pack_groups(queries: Float[Array, "B T Hq D"], kv_heads: int) -> Float[Array, "B Hkv M D"]:
    """Fold the query heads that share a KV head into rows, so that each key is read once."""
    batch, length, _, size = queries.shape
    grouped = queries.reshape(batch, length, kv_heads, -1, size)
    return grouped.transpose(0, 2, 3, 1, 4).reshape(batch, kv_heads, -1, size)


def unpack_groups(packed: Float[Array, "B Hkv M D"], length: int) -> Float[Array, "B T Hq D"]:
    batch, _, _, size = packed.shape
    return packed.reshape(batch, -1, length, size).transpose(0, 2, 1, 3)


def visible_slots(prefix: Int[Array, ""], mask: Bool[Array, "T N"], slots: int) -> Bool[Array, "T S"]:
    """One row's mask over its whole cache."""
    node = jnp.arange(slots) - prefix
    in_tree = jnp.take(mask, node, axis=1, mode="clip") & (node < mask.shape[1])
    return (node < 0) | in_tree


def oldest_slot(prefix: Array, window: int) -> Array:
    """The first slot that any query of a pass can see."""
    return jnp.maximum(prefix + 1 - window, 0)


def within_window(
    prefix: Int[Array, "*B"], mask: Bool[Array, "*B T N"], options: Options
) -> tuple[Int[Array, "*B T"], Bool[Array, "*B T N"]]:
    """The first slot of each query's window, and its mask less the ancestors that are neither in that nor kept.

    Under a square mask query t is node t. Any later nodes that it sees, as in a block, take no room in its window.
    """
    length, nodes = mask.shape[-2:]
    counted = mask & jnp.tri(nodes, dtype=bool) if length == nodes else mask
    from_last = jnp.cumsum(counted[..., ::-1], axis=-1)[..., ::-1]
    end, in_reach = prefix[..., None] + from_last[..., 0], from_last <= options.window
    if options.keep_first:
        in_reach |= end[..., None] - from_last < options.keep_first
    return end - options.window, mask & in_reach


def visible_in_cache(prefix: Int[Array, "B"], mask: Bool[Array, "B T N"], slots: int, options: Options) -> Array:
    """[B, T, S], every row's mask over all its slots."""

    @jax.vmap
    def of_row(prefix: Array, mask: Array) -> Array:
        if not options.window:
            return visible_slots(prefix, mask, slots)
        (first, mask), slot = within_window(prefix, mask, options), jnp.arange(slots)
        in_reach = (slot >= jnp.minimum(first, prefix)[:, None]) | (slot < options.keep_first)
        return visible_slots(prefix, mask, slots) & in_reach

    return of_row(prefix, mask)


def pack_sinks(sinks: Float[Array, "B Hq"], kv_heads: int, length: int) -> Float[Array, "B Hkv M 1"]:
    """The sink of each of `pack_groups`'s rows."""
    return jnp.repeat(sinks.astype(jnp.float32).reshape(len(sinks), kv_heads, -1, 1), length, axis=2)
