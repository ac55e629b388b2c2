"""Tree attention as a Pallas Triton kernel, for Ampere and newer GPUs."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Array

from pallas_kernels.common import MASKED, dot, on_cpu, power_of_2_from
from pallas_kernels.tree_attention.splits import WORD, Division, Softmax, score_scale


def _kernel(
    queries_ref: Any, keys_ref: Any, values_ref: Any, prefix_ref: Any, bits_ref: Any, out_ref: Any, log_total_ref: Any,
    *, division: Division, size: int,
) -> None:  # fmt: skip
    blocks, (rows, width) = division.blocks, queries_ref.shape
    prefix, split = prefix_ref[0], pl.program_id(2) % blocks.splits
    real_columns = None if width == size else jnp.arange(width)[None, :] < size

    def load(ref: Any, start: Array | int, count: int, wanted: Array | None = None) -> Array:
        mask = real_columns if wanted is None else wanted if real_columns is None else wanted & real_columns
        return pltriton.load(ref.at[pl.ds(start, count), :], mask=mask, other=None if mask is None else 0.0)

    @pl.when(split < division.splits_in_use(prefix))
    def _() -> None:
        queries, (first, edge, end) = load(queries_ref, 0, rows), division.blocks_of(prefix, split)

        def add(carry: Softmax, scores: Array, values: Array) -> Softmax:
            peak, total, out = carry
            new_peak = jnp.maximum(peak, jnp.max(scores, axis=1))
            weights, decay = jnp.exp2(scores - new_peak[:, None]), jnp.exp2(peak - new_peak)
            out = out * decay[:, None] + dot(weights, values)
            return new_peak, total * decay + jnp.sum(weights, axis=1), out

        def add_block(index: Array, carry: Softmax) -> Softmax:
            start = index * blocks.keys
            keys, values = (load(ref, division.in_ring(start), blocks.keys) for ref in (keys_ref, values_ref))
            scores = dot(queries, keys.T) * score_scale(size)
            if division.window:
                first_seen = bits_ref[bits_ref.shape[0] - 1, :][:, None]
                scores = jnp.where(start + jnp.arange(blocks.keys)[None, :] >= first_seen, scores, MASKED)
            return add(carry, scores, values)

        def add_edge_word(word: Array, carry: Softmax) -> Softmax:
            visible = (bits_ref[word, :][:, None] >> jnp.arange(WORD)[None, :]) & 1
            # Unseen slots may hold NaN or lie past the end of the cache, so they are not loaded.
            seen = jnp.max(visible, axis=0)[:, None] != 0
            start = division.in_ring(edge * blocks.keys + word * WORD)
            keys, values = (load(ref, start, WORD, seen) for ref in (keys_ref, values_ref))
            return add(carry, jnp.where(visible != 0, dot(queries, keys.T) * score_scale(size), MASKED), values)

        zeros = jnp.zeros(rows, jnp.float32)
        carry = lax.fori_loop(first, edge, add_block, (zeros + MASKED, zeros, jnp.zeros((rows, width), jnp.float32)))
        peak, total, out = lax.fori_loop(0, (end - edge) * (blocks.keys // WORD), add_edge_word, carry)
        total = jnp.maximum(total, 1.0)  # Only an empty split weighs less than its own peak.
        pltriton.store(out_ref, (out / total[:, None]).astype(out_ref.dtype), mask=real_columns)
        log_total_ref[...] = peak + jnp.log2(total)


def launch(results: Any, division: Division, queries: Array, cache: Array, prefix: Array, bits: Array) -> Any:
    (batch, kv_heads, rows, size), blocks, splits = queries.shape, division.blocks, division.blocks.splits
    width = max(16, power_of_2_from(size))  # Triton takes only such sizes. The spare columns are masked off.
    cache_block = None, None, None, cache.shape[3], width
    sums = blocks.rows * width * (8 if queries.dtype == jnp.float32 else 1)
    return pl.pallas_call(
        partial(_kernel, division=division, size=size),
        grid=(batch, kv_heads, rows // blocks.rows * splits),
        in_specs=[
            pl.BlockSpec((None, None, blocks.rows, width), lambda b, h, i: (b, h, i // splits, 0)),
            pl.BlockSpec(cache_block, lambda b, h, i: (b, h, 0, 0, 0)),
            pl.BlockSpec(cache_block, lambda b, h, i: (b, h, 1, 0, 0)),
            pl.BlockSpec((1,), lambda b, h, i: (b,)),
            pl.BlockSpec((None, bits.shape[1], blocks.rows), lambda b, h, i: (b, 0, i // splits)),
        ],
        out_specs=(
            pl.BlockSpec((None, None, None, blocks.rows, width), lambda b, h, i: (i % splits, b, h, i // splits, 0)),
            pl.BlockSpec((None, None, None, blocks.rows), lambda b, h, i: (i % splits, b, h, i // splits)),
        ),
        out_shape=results,
        # Large sums would spill from the registers of four warps.
        compiler_params=pltriton.CompilerParams(num_warps=8 if sums > 64 * 128 else 4, num_stages=blocks.stages),
        interpret=on_cpu(),
        name="tree_attention",
    )(queries, cache, cache, prefix, bits)  # The cache is given twice, for its keys and for its values.
