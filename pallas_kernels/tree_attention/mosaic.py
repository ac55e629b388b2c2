"""Tree attention as a Mosaic GPU kernel for Hopper, in bfloat16.

One warpgroup runs each program. The copy engine fetches blocks of keys and values a few steps ahead,
and both products run on the tensor cores from shared memory.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from pallas_kernels.dispatch import MASKED, mosaic_kernel, plgpu
from pallas_kernels.tree_attention.blocks import Blocks
from pallas_kernels.tree_attention.shares import WORD, Softmax, score_scale, share_of


def _across(column: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(column, like.shape, [0])


def _product(first: Any, second: Any) -> Array:
    def multiply(accumulator: Any) -> Array:
        plgpu().wgmma(accumulator, first, second)
        return accumulator[...]  # Reading waits for the tensor cores.

    return pl.run_scoped(multiply, plgpu().ACC((first.shape[0], second.shape[1]), jnp.float32))


def _kernel(
    queries_ref: Any, keys_ref: Any, values_ref: Any, prefix_ref: Any, bits_ref: Any, seen_ref: Any,
    edge_blocks_ref: Any, out_ref: Any, log_total_ref: Any, queries: Any, keys: Any, values: Any, stored_weights: Any,
    queries_arrived: Any, block_arrived: Any, *, blocks: Blocks,
) -> None:  # fmt: skip
    gpu, size = plgpu(), queries.shape[1]
    matrix, column = gpu.Layout.WGMMA, gpu.Layout.WGMMA.reduce(1)
    row, head, split = (lax.axis_index(name) for name in ("row", "head", "split"))
    own_rows = pl.ds(lax.axis_index("queries") * blocks.rows, blocks.rows)
    whole_blocks = lax.div(prefix_ref[row], jnp.int32(blocks.keys))
    first, edge_start = share_of(whole_blocks, split, blocks.splits)
    # The last share ends where the edge begins, so one pipeline runs through both.
    end = edge_start + jnp.where(split == blocks.splits - 1, edge_blocks_ref[row], 0)

    def stage_of(index: Array) -> Array:
        return lax.rem(index - first, jnp.int32(blocks.stages))

    def fetch(index: Array) -> None:
        @pl.when(index < end)
        def _() -> None:
            window, stage = (row, head, pl.ds(index * blocks.keys, blocks.keys)), stage_of(index)
            gpu.copy_gmem_to_smem(keys_ref.at[window], keys.at[stage], block_arrived.at[stage])
            gpu.copy_gmem_to_smem(values_ref.at[window], values.at[stage], block_arrived.at[stage])

    def mask_edge(index: Array, scores: Array) -> Array:
        block, stage = index - edge_start, stage_of(index)
        read = partial(gpu.load, layout=column, optimized=False)
        # Unseen slots may hold NaN, which a zero weight would not hide.
        seen, fetched = read(seen_ref.at[row, pl.ds(block * blocks.keys, blocks.keys)]), values[stage]
        values[stage] = jnp.where(_across(seen, fetched) != 0, gpu.layout_cast(fetched, matrix), 0)
        low, high = (_across(read(bits_ref.at[row, 2 * block + half, own_rows]), scores) for half in range(2))
        slot = gpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=matrix)
        visible = lax.shift_right_logical(jnp.where(slot < WORD, low, high), slot & (WORD - 1)) & 1
        return jnp.where(visible != 0, scores, MASKED)

    def add_block(index: Array, carry: Softmax, at_edge: bool) -> Softmax:
        (peak, total, out), stage = carry, stage_of(index)
        gpu.barrier_wait(block_arrived.at[stage])
        scores = _product(queries, keys.at[stage].transpose((1, 0))) * score_scale(size)
        if at_edge:
            scores = mask_edge(index, scores)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        weights, decay = jnp.exp2(scores - _across(new_peak, scores)), jnp.exp2(peak - new_peak)
        # Hopper could take these from registers, but the interpreter could then not test the kernel.
        stored_weights[...] = weights.astype(values.dtype)
        gpu.commit_smem()
        out = out * _across(decay, out) + _product(stored_weights, values.at[stage])
        fetch(index + blocks.stages)
        return new_peak, total * decay + weights.sum(axis=1), out

    gpu.copy_gmem_to_smem(queries_ref.at[row, head, own_rows], queries, queries_arrived)
    for ahead in range(blocks.stages):
        fetch(first + ahead)
    gpu.barrier_wait(queries_arrived)
    zeros = gpu.layout_cast(jnp.zeros(blocks.rows, jnp.float32), column)
    carry = zeros + MASKED, zeros, gpu.layout_cast(jnp.zeros(queries.shape, jnp.float32), matrix)
    carry = lax.fori_loop(first, edge_start, partial(add_block, at_edge=False), carry)
    peak, total, out = lax.fori_loop(edge_start, end, partial(add_block, at_edge=True), carry)
    total = jnp.maximum(total, 1.0)  # Only an empty share weighs less than its own peak.
    out_ref[split, row, head, own_rows] = out / _across(total, out)
    log_total_ref[split, row, head, own_rows] = peak + jnp.log2(total)


def launch(
    results: Any, queries: Array, keys: Array, values: Array, *rest: Array, blocks: Blocks, interpret: bool
) -> Any:
    gpu, (batch, kv_heads, rows, size) = plgpu(), queries.shape
    if spare := -keys.shape[2] % blocks.keys:  # This copies the cache. Allocate whole blocks to avoid it.
        keys, values = (jnp.pad(cache, ((0, 0), (0, 0), (0, spare), (0, 0))) for cache in (keys, values))
    tiled = partial(gpu.SMEM, dtype=queries.dtype, transforms=(gpu.TilingTransform((8, 64)), gpu.SwizzleTransform(128)))
    staged = tiled((blocks.stages, blocks.keys, size))
    barriers = gpu.Barrier(), gpu.Barrier(num_arrivals=2, num_barriers=blocks.stages)
    return mosaic_kernel(
        partial(_kernel, blocks=blocks),
        grid={"row": batch, "head": kv_heads, "split": blocks.splits, "queries": rows // blocks.rows},
        scratch=(tiled((blocks.rows, size)), staged, staged, tiled((blocks.rows, blocks.keys)), *barriers),
        results=results,
        interpret=interpret,
    )(queries, keys, values, *rest)
