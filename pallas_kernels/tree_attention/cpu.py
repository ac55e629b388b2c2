"""Tree attention for a CPU: each row reads only the pages that it sees."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.common import MASKED
from pallas_kernels.tree_attention.layout import (
    Options,
    oldest_slot,
    pack_groups,
    pack_sinks,
    unpack_groups,
    visible_in_cache,
)


def attend(
    queries: Array, pool: Array, table: Array, prefix: Array, mask: Array, options: Options, sinks: Array | None = None
) -> Array:
    batch, length, heads, size = queries.shape
    groups, _, kv_heads, block, width = pool.shape
    packed = pack_groups(queries, kv_heads).astype(jnp.float32) * options.scale
    # The same for every layer, so XLA computes these once per pass.
    visible = visible_in_cache(prefix, mask, table.shape[1] * block, options)
    used = visible.any(axis=1)
    blocks, kept = jnp.minimum(-(-(prefix + mask.shape[-1]) // block), table.shape[1]), -(-options.keep_first // block)
    if options.window:
        skipped = jnp.maximum(oldest_slot(prefix, options.window) // block - kept, 0)
        blocks -= skipped

    def part(array: Array, start: tuple[Array | int, ...], sizes: tuple[int, ...]) -> Array:
        return lax.dynamic_slice(array, start, sizes, allow_negative_indices=False)

    def attend_row(row: Array) -> Array:
        row_queries, group = packed[row], lax.div(row, batch // groups)

        def add_block(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, out = carry
            index = index + (index >= kept) * skipped[row] if options.window else index
            start, page = index * block, part(table, (row, index), (1, 1))[0, 0]

            def read(first: int, count: int) -> Array:
                return part(pool, (group, page, 0, 0, first), (1, 1, kv_heads, block, count))[0, 0].astype(jnp.float32)

            seen = part(visible, (row, 0, start), (1, length, block))[0]
            scores = jnp.einsum("hmd,hsd->hms", row_queries, read(0, size))
            scores = jnp.where(jnp.tile(seen, (heads // kv_heads, 1)), scores, MASKED)
            new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            # A zero weight does not hide a NaN value.
            in_use = part(used, (row, start), (1, block))[..., None]
            safe_values = jnp.where(in_use, read(width - options.value_size, options.value_size), 0)
            out = out * decay + jnp.einsum("hms,hsd->hmd", weights, safe_values)
            return new_peak, total * decay + weights.sum(axis=-1, keepdims=True), out

        zeros = jnp.zeros((*row_queries.shape[:2], 1))
        begun = (zeros + MASKED, zeros) if sinks is None else (pack_sinks(sinks, kv_heads, length)[row], zeros + 1)
        out = jnp.zeros((*row_queries.shape[:2], options.value_size))
        _, total, out = lax.fori_loop(0, blocks[row], add_block, (*begun, out))
        return out / total

    return unpack_groups(lax.map(attend_row, jnp.arange(batch)), length).astype(queries.dtype)
