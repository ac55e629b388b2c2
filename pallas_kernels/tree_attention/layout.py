"""Array layouts shared by the attention back ends."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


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
    prefix: Int[Array, "*B"], mask: Bool[Array, "*B T N"], window: int
) -> tuple[Int[Array, "*B T"], Bool[Array, "*B T N"]]:
    """The first slot of the prefix that each query sees, and its mask less the ancestors that are too far above it."""
    from_last = jnp.cumsum(mask[..., ::-1], axis=-1)[..., ::-1]
    return prefix[..., None] + from_last[..., 0] - window, mask & (from_last <= window)


def visible_in_cache(prefix: Int[Array, "B"], mask: Bool[Array, "B T N"], slots: int, window: int) -> Array:
    """[B, T, S], every row's mask over its whole cache. With a `window`, that is a ring."""
    if not window:
        return jax.vmap(lambda start, rows: visible_slots(start, rows, slots))(prefix, mask)

    @jax.vmap
    def of_row(prefix: Array, mask: Array) -> Array:
        (first, mask), oldest = within_window(prefix, mask, window), oldest_slot(prefix, window)
        in_order = visible_slots(prefix - oldest, mask, slots)
        in_order &= oldest + jnp.arange(slots) >= jnp.minimum(first, prefix)[:, None]
        return jnp.roll(in_order, oldest, axis=1)

    return of_row(prefix, mask)


def pack_sinks(sinks: Float[Array, "B Hq"], kv_heads: int, length: int) -> Float[Array, "B Hkv M 1"]:
    """The sink of each of `pack_groups`'s rows."""
    return jnp.repeat(sinks.astype(jnp.float32).reshape(len(sinks), kv_heads, -1, 1), length, axis=2)
