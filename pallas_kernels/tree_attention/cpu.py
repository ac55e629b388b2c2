"""Tree attention for a CPU: each row reads only the blocks of its cache that are in use."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.common import MASKED
from pallas_kernels.tree_attention.layout import oldest_slot, pack_groups, pack_sinks, unpack_groups, visible_in_cache

BLOCK = 64


def attend(
    queries: Array, cache: Array, prefix: Array, mask: Array, window: int = 0, sinks: Array | None = None
) -> Array:
    batch, length, heads, size = queries.shape
    _, kv_heads, _, slots, _ = cache.shape
    block = min(BLOCK, slots)
    packed = pack_groups(queries, kv_heads).astype(jnp.float32) * size**-0.5
    # The same for every layer, so XLA computes these once per pass.
    visible = visible_in_cache(prefix, mask, slots, window)
    used = visible.any(axis=1)
    blocks = -(-jnp.minimum(prefix + mask.shape[-1], slots) // block)
    all_blocks = -(-slots // block)
    if window:  # The blocks in use may go round the end, where one may be short.
        oldest = oldest_slot(prefix, window)
        skipped, blocks = (
            oldest % slots // block,
            jnp.minimum((prefix - oldest + mask.shape[-1]) // block + 3, all_blocks),
        )

    def attend_row(row: Array) -> Array:
        row_queries = packed[row]

        def add_block(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, out = carry
            index = (skipped[row] + index) % all_blocks if window else index
            # The last block is moved back to fit, and skips what the one before it covered.
            start = jnp.minimum(index * block, slots - block)
            fresh = start + jnp.arange(block) >= index * block

            def read(half: int) -> Array:
                part = lax.dynamic_slice(cache, (row, 0, half, start, 0), (1, kv_heads, 1, block, size))
                return part[0, :, 0].astype(jnp.float32)

            seen = lax.dynamic_slice(visible, (row, 0, start), (1, length, block))[0] & fresh
            scores = jnp.einsum("hmd,hsd->hms", row_queries, read(0))
            scores = jnp.where(jnp.tile(seen, (heads // kv_heads, 1)), scores, MASKED)
            new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            # A zero weight does not hide a NaN value.
            in_use = lax.dynamic_slice(used, (row, start), (1, block))[..., None]
            safe_values = jnp.where(in_use, read(1), 0)
            out = out * decay + jnp.einsum("hms,hsd->hmd", weights, safe_values)
            return new_peak, total * decay + weights.sum(axis=-1, keepdims=True), out

        zeros = jnp.zeros((*row_queries.shape[:2], 1))
        begun = (zeros + MASKED, zeros) if sinks is None else (pack_sinks(sinks, kv_heads, length)[row], zeros + 1)
        _, total, out = lax.fori_loop(0, blocks[row], add_block, (*begun, jnp.zeros_like(row_queries)))
        return out / total

    return unpack_groups(lax.map(attend_row, jnp.arange(batch)), length).astype(queries.dtype)
