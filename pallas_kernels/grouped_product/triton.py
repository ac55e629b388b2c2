"""The grouped product as a Pallas Triton kernel. A program computes some columns of one tile."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Array

from pallas_kernels.common import dot, on_cpu, power_of_2_from, round_up

LEAST = 16  # Triton multiplies no smaller blocks.


def _kernel(tile_ref: Any, weights_ref: Any, groups_ref: Any, used_ref: Any, out_ref: Any, *, step: int) -> None:
    index, (rows, columns) = pl.program_id(1), out_ref.shape
    group, own = groups_ref[index], pl.ds(pl.program_id(0) * columns, columns)

    def add(turn: Array, total: Array) -> Array:
        part = pl.ds(turn * step, step)
        tile, weights = tile_ref[:, part], weights_ref[group, own, part]
        return total + dot(tile, weights.T)

    turns = (index < used_ref[0]).astype(jnp.int32) * (tile_ref.shape[1] // step)
    out_ref[...] = lax.fori_loop(0, turns, add, jnp.zeros((rows, columns), jnp.float32)).astype(out_ref.dtype)


def _block(size: int, most: int) -> int:
    """The largest power of two, up to `most`, that divides `size`."""
    return min(most, size & -size)


def product(tiles: Array, weights: Array, groups: Array, used: Array) -> Array:
    (count, rows, inputs), outputs = tiles.shape, weights.shape[1]
    # Padding the weights copies them, but no published model has such sizes.
    spare_in, spare_out = (round_up(size, LEAST) - size for size in (inputs, outputs))
    tiles = jnp.pad(tiles, ((0, 0), (0, max(LEAST, power_of_2_from(rows)) - rows), (0, spare_in)))
    weights = jnp.pad(weights, ((0, 0), (0, spare_out), (0, spare_in)))
    is_wide = tiles.dtype == jnp.float32  # Full precision runs outside the tensor cores, and needs more registers.
    columns, step = _block(weights.shape[1], 32 if is_wide else 64), _block(weights.shape[2], 32 if is_wide else 128)
    whole = pl.no_block_spec
    return pl.pallas_call(
        partial(_kernel, step=step),
        grid=(weights.shape[1] // columns, count),
        in_specs=[pl.BlockSpec((None, *tiles.shape[1:]), lambda j, i: (i, 0, 0)), whole, whole, whole],
        out_specs=pl.BlockSpec((None, tiles.shape[1], columns), lambda j, i: (i, 0, j)),
        out_shape=jax.ShapeDtypeStruct((*tiles.shape[:2], weights.shape[1]), tiles.dtype),
        compiler_params=pltriton.CompilerParams(num_warps=4, num_stages=3),
        interpret=on_cpu(),
        name="grouped_product",
    )(tiles, weights, groups, used[None])[:, :rows, :outputs]
