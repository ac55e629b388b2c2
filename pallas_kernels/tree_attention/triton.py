"""Tree attention as a Pallas Triton kernel, for Ampere and newer GPUs."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Array

from pallas_kernels.dispatch import MASKED, precision_for
from pallas_kernels.tree_attention.blocks import Blocks
from pallas_kernels.tree_attention.shares import WORD, Softmax, score_scale, share_of


def _kernel(
    queries_ref: Any, keys_ref: Any, values_ref: Any, prefix_ref: Any, bits_ref: Any, seen_ref: Any,
    edge_blocks_ref: Any, out_ref: Any, log_total_ref: Any, *, blocks: Blocks,
) -> None:  # fmt: skip
    queries, split = queries_ref[...], pl.program_id(2) % blocks.splits
    (rows, size), whole_blocks = queries.shape, prefix_ref[0] // blocks.keys
    dot = partial(jnp.dot, precision=precision_for(queries.dtype), preferred_element_type=jnp.float32)

    def add(carry: Softmax, scores: Array, values: Array) -> Softmax:
        peak, total, out = carry
        new_peak = jnp.maximum(peak, jnp.max(scores, axis=1))
        weights, decay = jnp.exp2(scores - new_peak[:, None]), jnp.exp2(peak - new_peak)
        out = out * decay[:, None] + dot(weights.astype(values.dtype), values)
        return new_peak, total * decay + jnp.sum(weights, axis=1), out

    def add_block(index: Array, carry: Softmax) -> Softmax:
        window = pl.ds(index * blocks.keys, blocks.keys), slice(None)
        return add(carry, dot(queries, keys_ref[window].T) * score_scale(size), values_ref[window])

    def add_edge_word(word: Array, carry: Softmax) -> Softmax:
        window = pl.ds(whole_blocks * blocks.keys + word * WORD, WORD), slice(None)
        # Unseen slots may hold NaN or lie past the end of the cache, so they are not loaded.
        seen = seen_ref[pl.ds(word * WORD, WORD)][:, None] != 0
        keys, values = (pltriton.load(ref.at[window], mask=seen, other=0.0) for ref in (keys_ref, values_ref))
        visible = (bits_ref[word, :][:, None] >> jnp.arange(WORD)[None, :]) & 1
        return add(carry, jnp.where(visible != 0, dot(queries, keys.T) * score_scale(size), MASKED), values)

    carry = jnp.full(rows, MASKED, jnp.float32), jnp.zeros(rows, jnp.float32), jnp.zeros((rows, size), jnp.float32)
    carry = lax.fori_loop(*share_of(whole_blocks, split, blocks.splits), add_block, carry)
    words = jnp.where(split == blocks.splits - 1, edge_blocks_ref[0] * (blocks.keys // WORD), 0)
    peak, total, out = lax.fori_loop(0, words, add_edge_word, carry)
    total = jnp.maximum(total, 1.0)  # Only an empty share weighs less than its own peak.
    out_ref[...] = out / total[:, None]
    log_total_ref[...] = peak + jnp.log2(total)


def launch(results: Any, *operands: Array, blocks: Blocks, interpret: bool) -> Any:
    queries, keys, _, _, bits, seen, _ = operands
    (batch, kv_heads, rows, size), splits = queries.shape, blocks.splits
    cache_spec = pl.BlockSpec((None, None, *keys.shape[2:]), lambda b, h, i: (b, h, 0, 0))
    number_spec = pl.BlockSpec((1,), lambda b, h, i: (b,))
    warps = 8 if blocks.rows > 64 or (queries.dtype == jnp.float32 and size > 64) else 4  # Fewer would spill.
    return pl.pallas_call(
        partial(_kernel, blocks=blocks),
        grid=(batch, kv_heads, rows // blocks.rows * splits),
        in_specs=[
            pl.BlockSpec((None, None, blocks.rows, size), lambda b, h, i: (b, h, i // splits, 0)),
            cache_spec,
            cache_spec,
            number_spec,
            pl.BlockSpec((None, bits.shape[1], blocks.rows), lambda b, h, i: (b, 0, i // splits)),
            pl.BlockSpec((None, seen.shape[1]), lambda b, h, i: (b, 0)),
            number_spec,
        ],
        out_specs=(
            pl.BlockSpec((None, None, None, blocks.rows, size), lambda b, h, i: (i % splits, b, h, i // splits, 0)),
            pl.BlockSpec((None, None, None, blocks.rows), lambda b, h, i: (i % splits, b, h, i // splits)),
        ),
        out_shape=results,
        compiler_params=pltriton.CompilerParams(num_warps=warps, num_stages=blocks.stages),
        interpret=interpret,
        name="tree_attention",
    )(*operands)
