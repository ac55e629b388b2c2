"""Tree attention as dense XLA over the whole cache: the definition the others are tested against."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.common import MASKED, precision_for
from pallas_kernels.tree_attention.layout import (
    Options,
    by_row,
    pack_groups,
    pack_sinks,
    unpack_groups,
    visible_in_cache,
)


def attend(
    queries: Array, pool: Array, table: Array, prefix: Array, mask: Array, options: Options, sinks: Array | None = None
) -> Array:
    (_, length, heads, size), cache = queries.shape, by_row(pool, table)
    keys, values = cache[..., :size], cache[..., -options.value_size :]
    _, kv_heads, slots, _ = keys.shape
    precision = precision_for(queries.dtype)
    visible = visible_in_cache(prefix, mask, slots, options)
    # A zero weight does not hide a NaN value.
    values = jnp.where(visible.any(axis=1)[:, None, :, None], values, 0)
    packed = pack_groups(queries, kv_heads)
    scores = jnp.einsum("bhmd,bhsd->bhms", packed, keys, precision=precision, preferred_element_type=jnp.float32)
    scores = jnp.where(jnp.tile(visible, (1, heads // kv_heads, 1))[:, None], scores * options.scale, MASKED)
    if sinks is not None:
        scores = jnp.concatenate([scores, pack_sinks(sinks, kv_heads, length)], axis=-1)
    weights = jax.nn.softmax(scores)[..., :slots].astype(values.dtype)
    return unpack_groups(jnp.einsum("bhms,bhsd->bhmd", weights, values, precision=precision), length)
