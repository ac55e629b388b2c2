"""Tree attention as a Mosaic GPU kernel for Hopper, in bfloat16.

The copy engine fetches blocks of keys and values a few steps ahead, and both products run on the tensor cores.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels import hopper
from pallas_kernels.common import MASKED
from pallas_kernels.hopper import across
from pallas_kernels.tree_attention.splits import WORD, Division, Softmax, score_scale


def _kernel(
    queries_ref: Any, cache_ref: Any, prefix_ref: Any, bits_ref: Any, out_ref: Any, log_total_ref: Any,
    queries: Any, key_stages: Any, value_stages: Any, stored_weights: Any, queries_arrived: Any, block_arrived: Any,
    *, division: Division,
) -> None:  # fmt: skip
    blocks, size, width = division.blocks, queries.shape[1], value_stages.shape[2]
    row, head, split, part = (lax.axis_index(name) for name in ("row", "head", "split", "columns"))
    own_rows, own_columns = pl.ds(lax.axis_index("queries") * blocks.rows, blocks.rows), pl.ds(part * width, width)
    prefix = prefix_ref[row]
    first, edge, end = division.blocks_of(prefix, split)

    def sources(index: Array) -> tuple[Any, Any]:
        slots = pl.ds(division.in_ring(index * blocks.keys), blocks.keys)
        return cache_ref.at[row, head, 0, slots], cache_ref.at[row, head, 1, slots, own_columns]

    pipeline = hopper.Pipeline(sources, (key_stages, value_stages), block_arrived, first, end)

    def mask_edge(index: Array, scores: Array, values: Any) -> Array:
        # Unseen slots may hold NaN or infinity, which a zero weight would not hide.
        fetched = plgpu.layout_cast(values[...], hopper.MATRIX).astype(jnp.float32)
        values[...] = jnp.where(jnp.abs(fetched) < jnp.inf, fetched, 0).astype(values.dtype)
        words = (bits_ref.at[row, 2 * (index - edge) + half, own_rows] for half in range(2))
        low, high = (across(hopper.load(word, hopper.COLUMN), scores) for word in words)
        slot = hopper.iota(scores, 1)
        visible = lax.shift_right_logical(jnp.where(slot < WORD, low, high), slot & (WORD - 1)) & 1
        return jnp.where(visible != 0, scores, MASKED)

    def add_block(index: Array, carry: Softmax, at_edge: bool) -> Softmax:
        (peak, total, out), (keys, values) = carry, pipeline.wait_for(index)
        scores = hopper.product(queries, keys.transpose((1, 0))) * score_scale(size)
        if at_edge:
            scores = mask_edge(index, scores, values)
        elif division.window:
            first_seen = across(hopper.load(bits_ref.at[row, bits_ref.shape[1] - 1, own_rows], hopper.COLUMN), scores)
            scores = jnp.where(index * blocks.keys + hopper.iota(scores, 1) >= first_seen, scores, MASKED)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        weights, decay = jnp.exp2(scores - across(new_peak, scores)), jnp.exp2(peak - new_peak)
        out = out * across(decay, out) + hopper.product_through(stored_weights, weights, values)
        pipeline.release(index)
        return new_peak, total * decay + weights.sum(axis=1), out

    @pl.when(split < division.splits_in_use(prefix))
    def _() -> None:
        plgpu.copy_gmem_to_smem(queries_ref.at[row, head, own_rows], queries, queries_arrived)
        pipeline.start()
        plgpu.barrier_wait(queries_arrived)
        zeros = hopper.zeros((blocks.rows,))
        carry = zeros + MASKED, zeros, hopper.zeros((blocks.rows, width))
        carry = lax.fori_loop(first, edge, partial(add_block, at_edge=False), carry)
        peak, total, out = lax.fori_loop(edge, end, partial(add_block, at_edge=True), carry)
        total = jnp.maximum(total, 1.0)  # Only an empty split weighs less than its own peak.
        hopper.store(out_ref.at[split, row, head, own_rows, own_columns], out / across(total, out))

        @pl.when(part == 0)
        def _() -> None:
            hopper.store(log_total_ref.at[split, row, head, own_rows], peak + jnp.log2(total))


def launch(results: Any, division: Division, queries: Array, cache: Array, *rest: Array) -> Any:
    (batch, kv_heads, rows, size), blocks = queries.shape, division.blocks
    if spare := -cache.shape[3] % blocks.keys:  # This copies the cache. Allocate whole blocks to avoid it.
        cache = jnp.pad(cache, ((0, 0),) * 3 + ((0, spare), (0, 0)))
    width = hopper.output_columns(size)
    staged = [(blocks.stages, blocks.keys, columns) for columns in (size, width)]
    buffers = [hopper.tiled(shape, size) for shape in ((blocks.rows, size), *staged, (blocks.rows, blocks.keys))]
    grid = {"row": batch, "head": kv_heads, "split": blocks.splits, "queries": rows // blocks.rows}
    return hopper.launcher(
        "tree_attention",
        partial(_kernel, division=division),
        grid | {"columns": size // width},
        (*buffers, plgpu.Barrier(), plgpu.Barrier(num_arrivals=2, num_barriers=blocks.stages)),
        results,
    )(queries, cache, *rest)
