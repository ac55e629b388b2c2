"""The accept-path gather as a Pallas Triton kernel. One program moves some columns of one head's whole path."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Array

from pallas_kernels.common import on_cpu, power_of_2_from, round_up

# What is held in registers at once. A path rises, so no later step reads a slot that an earlier one wrote.
STEPS, LAYERS, COLUMNS = 8, 8, 256


def _kernel(table_ref: Any, prefix_ref: Any, path_ref: Any, *refs: Any, width: int, interpret: bool) -> None:
    pools, prefix = refs[len(refs) // 2 :], prefix_ref[0]  # The results, which are the operands in place.
    page, count = pools[0].shape[1:]
    columns = jnp.arange(count)[None, :]
    is_real = pl.program_id(2) * count + columns < width

    def place_of(nodes: Array) -> tuple[Array, ...]:
        slots = prefix + nodes
        return table_ref[jnp.minimum(slots // page, table_ref.shape[0] - 1)][:, None], (slots % page)[:, None], columns

    @pl.loop(0, path_ref.shape[0], step=STEPS)
    def _(start: Array) -> None:
        path, steps = path_ref[pl.ds(start, STEPS)], start + jnp.arange(STEPS)
        moves = ((path != steps) & (prefix + steps < table_ref.shape[0] * page))[:, None] & is_real
        source, destination = place_of(path), place_of(steps)
        for first in range(0, len(pools), LAYERS):
            group = pools[first : first + LAYERS]
            held = [pltriton.load(pool.at[source], mask=moves, other=0.0) for pool in group]
            # A slot can be both read and written, so every thread must load before any stores.
            if not interpret:
                pltriton.debug_barrier()
            for pool, rows in zip(group, held, strict=True):
                pltriton.store(pool.at[destination], rows, mask=moves)


def gather(pools: Sequence[Array], table: Array, prefix: Array, path: Array) -> list[Array]:
    groups, pages, heads, page, width = pools[0].shape
    batch, steps = len(table), round_up(path.shape[1], STEPS)
    # Padding steps point at themselves, which masks them off.
    padded = jnp.tile(jnp.arange(steps), (batch, 1)).at[:, : path.shape[1]].set(path)
    by_row = table, prefix[:, None], padded
    columns = min(power_of_2_from(width), COLUMNS)
    spec = pl.BlockSpec((None, pages, None, page, columns), lambda b, h, c: (b // (batch // groups), 0, h, 0, c))
    specs = [spec] * len(pools)
    return pl.pallas_call(
        partial(_kernel, width=width, interpret=on_cpu()),
        grid=(batch, heads, pl.cdiv(width, columns)),
        in_specs=[*(pl.BlockSpec((None, array.shape[1]), lambda b, h, c: (b, 0)) for array in by_row), *specs],
        out_specs=specs,
        out_shape=[jax.ShapeDtypeStruct(pool.shape, pool.dtype) for pool in pools],
        input_output_aliases={len(by_row) + index: index for index in range(len(pools))},
        compiler_params=pltriton.CompilerParams(num_warps=8, num_stages=1),
        interpret=on_cpu(),
        name="gather_path",
    )(*by_row, *pools)
