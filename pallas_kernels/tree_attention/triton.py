"""Tree attention as a Pallas Triton kernel, for Ampere and newer GPUs."""

from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Array

from pallas_kernels.common import MASKED, PAGE, column_pieces, dot, on_cpu, triton_width
from pallas_kernels.tree_attention.splits import WORD, Division, Softmax

Piece = tuple[int, int]  # The start and count of some columns.


def _load(ref: Any, rows: tuple[Any, ...], piece: Piece, wanted: Array | None = None) -> Array:
    """Zeros stand for the rows that are not `wanted`, and fill the columns to a size that Triton takes."""
    start, count = piece
    width, mask = triton_width(count), None if wanted is None else wanted[:, None]
    if width > count:
        real = jnp.arange(width)[None, :] < count
        mask = real if mask is None else mask & real
    return pltriton.load(ref.at[*rows, pl.ds(start, width)], mask=mask, other=None if mask is None else 0.0)


def _kernel(
    queries_ref: Any, pool_ref: Any, table_ref: Any, prefix_ref: Any, bits_ref: Any, out_ref: Any, log_total_ref: Any,
    *, division: Division, key_pieces: list[Piece], value_piece: Piece,
) -> None:  # fmt: skip
    blocks, (rows, width) = division.blocks, out_ref.shape
    prefix, split = prefix_ref[0], pl.program_id(2) % blocks.splits

    @pl.when(split < division.splits_in_use(prefix))
    def _() -> None:
        queries = {piece: _load(queries_ref, (slice(None),), piece) for piece in key_pieces}
        first, edge, end = division.blocks_of(prefix, split)

        def add(carry: Softmax, start: Array, count: int, visible: Array | None, wanted: Array | None) -> Softmax:
            """Slots that are not `wanted` may hold NaN, which a zero weight would not hide, so they are not loaded."""
            (peak, total, out), page = carry, jnp.int32(PAGE)
            slots = table_ref[lax.div(start, page)], pl.ds(lax.rem(start, page), count)
            # In latent attention, the values are a piece of the keys.
            loaded = {piece: _load(pool_ref, slots, piece, wanted) for piece in sorted({*key_pieces, value_piece})}
            scores = reduce(jnp.add, (dot(queries[piece], loaded[piece].T) for piece in key_pieces)) * division.scale
            scores = scores if visible is None else jnp.where(visible, scores, MASKED)
            new_peak = jnp.maximum(peak, jnp.max(scores, axis=1))
            weights, decay = jnp.exp2(scores - new_peak[:, None]), jnp.exp2(peak - new_peak)
            out = out * decay[:, None] + dot(weights, loaded[value_piece])
            return new_peak, total * decay + jnp.sum(weights, axis=1), out

        def add_block(index: Array, carry: Softmax) -> Softmax:
            start = division.start_of(prefix, index)
            if not division.window:
                return add(carry, start, blocks.keys, None, None)
            slots, first_seen = start + jnp.arange(blocks.keys), bits_ref[bits_ref.shape[0] - 1, :]
            visible = division.in_view(slots[None, :], first_seen[:, None])
            return add(carry, start, blocks.keys, visible, division.in_view(slots, jnp.min(first_seen)))

        def add_edge_word(word: Array, carry: Softmax) -> Softmax:
            visible = (bits_ref[word, :][:, None] >> jnp.arange(WORD)[None, :]) & 1
            start = division.start_of(prefix, edge) + word * WORD
            return add(carry, start, WORD, visible != 0, jnp.max(visible, axis=0) != 0)

        zeros = jnp.zeros(rows, jnp.float32)
        carry = lax.fori_loop(first, edge, add_block, (zeros + MASKED, zeros, jnp.zeros((rows, width), jnp.float32)))
        peak, total, out = lax.fori_loop(0, (end - edge) * (blocks.keys // WORD), add_edge_word, carry)
        total = jnp.maximum(total, 1.0)  # Only an empty split weighs less than its own peak.
        real_columns = None if width == value_piece[1] else jnp.arange(width)[None, :] < value_piece[1]
        pltriton.store(out_ref, (out / total[:, None]).astype(out_ref.dtype), mask=real_columns)
        log_total_ref[...] = peak + jnp.log2(total)


def launch(
    results: Any, division: Division, queries: Array, pool: Array, table: Array, prefix: Array, bits: Array
) -> Any:
    (batch, kv_heads, rows, key_size), blocks, splits = queries.shape, division.blocks, division.blocks.splits
    (groups, pages, *_), value_size = pool.shape, division.options.value_size
    key_pieces, value_piece = column_pieces(key_size), (pool.shape[-1] - value_size, value_size)
    key_end, value_end = (start + triton_width(count) for start, count in (key_pieces[-1], value_piece))
    width, whole_group = triton_width(value_size), (None, pages, None, PAGE, max(key_end, value_end))
    sums = blocks.rows * width * (8 if queries.dtype == jnp.float32 else 1)
    return pl.pallas_call(
        partial(_kernel, division=division, key_pieces=key_pieces, value_piece=value_piece),
        grid=(batch, kv_heads, rows // blocks.rows * splits),
        in_specs=[
            pl.BlockSpec((None, None, blocks.rows, key_end), lambda b, h, i: (b, h, i // splits, 0)),
            pl.BlockSpec(whole_group, lambda b, h, i: (b // (batch // groups), 0, h, 0, 0)),
            pl.BlockSpec((None, table.shape[1]), lambda b, h, i: (b, 0)),
            pl.BlockSpec((1,), lambda b, h, i: (b,)),
            pl.BlockSpec((None, bits.shape[1], blocks.rows), lambda b, h, i: (b, 0, i // splits)),
        ],
        out_specs=(
            pl.BlockSpec((None, None, None, blocks.rows, width), lambda b, h, i: (i % splits, b, h, i // splits, 0)),
            pl.BlockSpec((None, None, None, blocks.rows), lambda b, h, i: (i % splits, b, h, i // splits)),
        ),
        out_shape=results,
        compiler_params=pltriton.CompilerParams(
            num_warps=8 if sums > 64 * 128 else 4,  # Large sums would spill from the registers of four warps.
            num_stages=2 * blocks.stages - 1,  # Triton shares its stages between the page table and the keys.
        ),
        interpret=on_cpu(),
        name="tree_attention",
    )(queries, pool, table, prefix, bits)
