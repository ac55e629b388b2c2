"""Tree attention as a Mosaic GPU kernel for Hopper, in bfloat16.

The copy engine fetches blocks of keys and values a few steps ahead, and both products run on the tensor cores.
"""

import math
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels import hopper
from pallas_kernels.common import MASKED, PAGE
from pallas_kernels.hopper import across
from pallas_kernels.tree_attention.splits import WORD, Division, Softmax


def _kernel(
    queries_ref: Any, pool_ref: Any, table_ref: Any, prefix_ref: Any, bits_ref: Any, out_ref: Any, log_total_ref: Any,
    queries: Any, key_stages: Any, value_stages: Any, stored_weights: Any, queries_arrived: Any, keys_arrived: Any,
    values_arrived: Any, *, division: Division,
) -> None:  # fmt: skip
    blocks, width = division.blocks, value_stages.shape[2]
    row, head, split, part = (lax.axis_index(name) for name in ("row", "head", "split", "columns"))
    own_rows, own_columns = pl.ds(lax.axis_index("queries") * blocks.rows, blocks.rows), pl.ds(part * width, width)
    prefix, group = prefix_ref[row], hopper.group_of(row, table_ref, pool_ref)
    first, edge, end = division.blocks_of(prefix, split)

    def pipeline_of(stages: Any, arrived: Any, first_column: Array | int) -> hopper.Pipeline:
        def source(index: Array) -> list[Any]:
            start, page = division.start_of(prefix, index), jnp.int32(PAGE)
            slots, columns = pl.ds(lax.rem(start, page), blocks.keys), pl.ds(first_column, stages.shape[2])
            return [pool_ref.at[group, table_ref[row, lax.div(start, page)], head, slots, columns]]

        return hopper.Pipeline(source, [stages], arrived, first, end)

    # Apart, so that even with one stage the next keys are on their way while the values are in use.
    key_pipeline = pipeline_of(key_stages, keys_arrived, 0)
    value_pipeline = pipeline_of(value_stages, values_arrived, pool_ref.shape[4] - out_ref.shape[4] + part * width)

    def make_finite(values: Any) -> None:
        """Unseen slots may hold NaN or infinity, which a zero weight would not hide."""
        fetched = plgpu.layout_cast(values[...], hopper.MATRIX).astype(jnp.float32)
        values[...] = jnp.where(jnp.abs(fetched) < jnp.inf, fetched, 0).astype(values.dtype)

    def word(index: Array | int, scores: Array) -> Array:
        return across(hopper.load(bits_ref.at[row, index, own_rows], hopper.COLUMN), scores)

    def add_block(index: Array, carry: Softmax, at_edge: bool) -> Softmax:
        (peak, total, out), (keys,) = carry, key_pipeline.wait_for(index)
        scores = hopper.scores_of(queries, keys) * division.scale
        key_pipeline.release(index)
        (values,) = value_pipeline.wait_for(index)
        if at_edge:
            make_finite(values)
            (low, high), slot = (word(2 * (index - edge) + half, scores) for half in range(2)), hopper.iota(scores, 1)
            visible = lax.shift_right_logical(jnp.where(slot < WORD, low, high), slot & (WORD - 1)) & 1
            scores = jnp.where(visible != 0, scores, MASKED)
        elif division.window:
            start = division.start_of(prefix, index)
            pl.when(start < prefix + division.nodes - division.window)(partial(make_finite, values))
            visible = division.in_view(start + hopper.iota(scores, 1), word(bits_ref.shape[1] - 1, scores))
            scores = jnp.where(visible, scores, MASKED)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        weights, decay = jnp.exp2(scores - across(new_peak, scores)), jnp.exp2(peak - new_peak)
        out = out * across(decay, out) + hopper.product_through(stored_weights, weights, values)
        value_pipeline.release(index)
        return new_peak, total * decay + weights.sum(axis=1), out

    @pl.when(split < division.splits_in_use(prefix))
    def _() -> None:
        plgpu.copy_gmem_to_smem(queries_ref.at[row, head, own_rows], queries, queries_arrived)
        key_pipeline.start()
        value_pipeline.start()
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


def launch(results: Any, division: Division, queries: Array, pool: Array, *rest: Array) -> Any:
    (batch, kv_heads, rows, key_size), blocks, value_size = queries.shape, division.blocks, results[0].shape[-1]
    width, unit = hopper.output_columns(value_size), math.gcd(key_size, value_size, pool.shape[4])
    staged = [(blocks.stages, blocks.keys, columns) for columns in (key_size, width)]
    buffers = [hopper.tiled(shape, unit) for shape in ((blocks.rows, key_size), *staged, (blocks.rows, blocks.keys))]
    grid = {"row": batch, "head": kv_heads, "split": blocks.splits, "queries": rows // blocks.rows}
    return hopper.launcher(
        "tree_attention",
        partial(_kernel, division=division),
        grid | {"columns": value_size // width},
        (*buffers, plgpu.Barrier(), *(plgpu.Barrier(num_barriers=blocks.stages) for _ in staged)),
        results,
    )(queries, pool, *rest)
