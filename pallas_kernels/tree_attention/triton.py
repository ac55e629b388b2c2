"""Tree attention as a Pallas Triton kernel, for Ampere and newer GPUs.

A program takes one block of packed query rows and one share of its row's real prefix. The last
share also takes the tree. The shares are merged by log-sum-exp afterwards.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Array, Bool, Int

from pallas_kernels.dispatch import precision_for
from pallas_kernels.tree_attention.layout import MASKED, pack_groups, unpack_groups

WORD = 32  # Tree keys per word of the mask, and so per masked block.
PROGRAMS = 256  # About two for each multiprocessor of an H100.
MAX_SPLITS = 16
SLOTS_PER_SPLIT = 256  # A shorter share costs more to merge than it saves.

Softmax = tuple[Array, Array, Array]  # The running peak, total weight and weighted sum.


def supports(head_size: int) -> bool:
    return head_size >= 16 and head_size == pl.next_power_of_2(head_size)


def pack_bits(mask: Bool[Array, "B M N"]) -> Int[Array, "B words M"]:
    padded = jnp.pad(mask, ((0, 0), (0, 0), (0, -mask.shape[-1] % WORD)))
    bits = padded.reshape(*mask.shape[:2], -1, WORD).astype(jnp.int32) << jnp.arange(WORD, dtype=jnp.int32)
    return bits.sum(axis=-1).swapaxes(1, 2)


def _kernel(
    queries_ref: Any, keys_ref: Any, values_ref: Any, prefix_ref: Any, bits_ref: Any, out_ref: Any, lse_ref: Any,
    *, block: int, splits: int,
) -> None:  # fmt: skip
    queries, prefix, split = queries_ref[...], prefix_ref[0], pl.program_id(2) % splits
    rows, size = queries.shape
    dot = partial(jnp.dot, precision=precision_for(queries.dtype), preferred_element_type=jnp.float32)

    def add(carry: Softmax, start: Array, count: int, visible: Array | None = None) -> Softmax:
        peak, total, out = carry
        window = pl.ds(start, count), slice(None)
        if visible is None:
            keys, values = keys_ref[window], values_ref[window]
        else:
            # Unseen slots may hold NaN or lie past the end of the cache, so they are not loaded.
            seen = jnp.max(visible.astype(jnp.int32), axis=0) > 0
            wanted = (seen & (start + jnp.arange(count) < keys_ref.shape[0]))[:, None]
            keys, values = (pltriton.load(ref.at[window], mask=wanted, other=0.0) for ref in (keys_ref, values_ref))
        scores = dot(queries, keys.T) * size**-0.5
        if visible is not None:
            scores = jnp.where(visible, scores, MASKED)
        new_peak = jnp.maximum(peak, jnp.max(scores, axis=1))
        weights, decay = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
        out = out * decay[:, None] + dot(weights.astype(values.dtype), values)
        return new_peak, total * decay + jnp.sum(weights, axis=1), out

    whole_blocks = prefix // block
    share = (whole_blocks + splits - 1) // splits
    carry = jnp.full(rows, MASKED, jnp.float32), jnp.zeros(rows, jnp.float32), jnp.zeros((rows, size), jnp.float32)
    last_block = jnp.minimum((split + 1) * share, whole_blocks)
    carry = lax.fori_loop(split * share, last_block, lambda index, acc: add(acc, index * block, block), carry)

    def add_tree_word(word: Array, acc: Softmax) -> Softmax:
        visible = (bits_ref[word, :][:, None] >> jnp.arange(WORD)[None, :]) & 1
        return add(acc, prefix + word * WORD, WORD, visible != 0)

    def add_edges(acc: Softmax) -> Softmax:
        start = whole_blocks * block
        acc = add(acc, start, block, jnp.broadcast_to(start + jnp.arange(block)[None, :] < prefix, (rows, block)))
        return lax.fori_loop(0, bits_ref.shape[0], add_tree_word, acc)

    peak, total, out = lax.cond(split == splits - 1, add_edges, lambda acc: acc, carry)
    total = jnp.maximum(total, 1.0)  # Only an empty share weighs less than its own peak.
    out_ref[...] = out / total[:, None]
    lse_ref[...] = peak + jnp.log(total)


def attend(queries: Array, keys: Array, values: Array, prefix: Array, mask: Array, *, interpret: bool) -> Array:
    batch, length, heads, size = queries.shape
    _, kv_heads, slots, _ = keys.shape
    packed = pack_groups(queries, kv_heads)
    real_rows = packed.shape[2]
    # Full-precision float32 runs outside the tensor cores and needs far more registers.
    most_rows, block = (16, 32) if queries.dtype == jnp.float32 else (64, 64)
    block_rows = min(most_rows, max(16, pl.next_power_of_2(real_rows)))
    padding = -real_rows % block_rows
    rows = real_rows + padding
    row_blocks = rows // block_rows
    splits = max(1, min(MAX_SPLITS, PROGRAMS // (batch * kv_heads * row_blocks), slots // SLOTS_PER_SPLIT))
    bits = pack_bits(jnp.pad(jnp.tile(mask, (1, heads // kv_heads, 1)), ((0, 0), (0, padding), (0, 0))))

    cache_spec = pl.BlockSpec((None, None, slots, size), lambda b, h, i: (b, h, 0, 0))
    out, lse = pl.pallas_call(
        partial(_kernel, block=block, splits=splits),
        grid=(batch, kv_heads, row_blocks * splits),
        in_specs=[
            pl.BlockSpec((None, None, block_rows, size), lambda b, h, i: (b, h, i // splits, 0)),
            cache_spec,
            cache_spec,
            pl.BlockSpec((1,), lambda b, h, i: (b,)),
            pl.BlockSpec((None, bits.shape[1], block_rows), lambda b, h, i: (b, 0, i // splits)),
        ],
        out_specs=[
            pl.BlockSpec((None, None, None, block_rows, size), lambda b, h, i: (i % splits, b, h, i // splits, 0)),
            pl.BlockSpec((None, None, None, block_rows), lambda b, h, i: (i % splits, b, h, i // splits)),
        ],
        out_shape=[
            jax.ShapeDtypeStruct((splits, batch, kv_heads, rows, size), jnp.float32),
            jax.ShapeDtypeStruct((splits, batch, kv_heads, rows), jnp.float32),
        ],
        compiler_params=pltriton.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
        name="tree_attention",
    )(jnp.pad(packed, ((0, 0), (0, 0), (0, padding), (0, 0))), keys, values, prefix, bits)
    merged = (out * jax.nn.softmax(lse, axis=0)[..., None]).sum(axis=0)
    return unpack_groups(merged[:, :, :real_rows], length).astype(queries.dtype)
