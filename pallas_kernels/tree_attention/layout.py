"""Array layouts shared by the attention back ends."""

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
