"""The top k and the softmax's total in one pass over the logits, as a Pallas Triton kernel with a program per row."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Array

from pallas_kernels.common import MASKED, on_cpu, power_of_2_from

CHUNK = 8192  # Logits held in registers at once.


def _kernel(logits_ref: Any, best_ref: Any, columns_ref: Any, *, count: int, size: int, chunk: int) -> None:
    ranks = jnp.arange(best_ref.shape[0])
    nothing = jnp.full(ranks.shape, -jnp.inf, jnp.float32), jnp.zeros(ranks.shape, jnp.int32)

    def add_chunk(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        peak, total, old, old_columns = carry
        columns = index * chunk + jnp.arange(chunk)
        new = pltriton.load(logits_ref.at[pl.ds(index * chunk, chunk)], mask=columns < size, other=-jnp.inf)
        new_peak = jnp.maximum(peak, jnp.max(new))
        total = total * jnp.exp(peak - new_peak) + jnp.sum(jnp.exp(new - new_peak))

        def take_best(rank: Array, left: tuple[Array, ...]) -> tuple[Array, ...]:
            """Move the best that is left, of the chunk or of the earlier chunks' best, to its rank."""
            new, old, best, best_columns = left
            value = jnp.maximum(jnp.max(new), jnp.max(old))
            column = jnp.minimum(
                jnp.min(jnp.where(new == value, columns, size - 1)),
                jnp.min(jnp.where(old == value, old_columns, size - 1)),
            )
            new, old = jnp.where(columns == column, -jnp.inf, new), jnp.where(old_columns == column, -jnp.inf, old)
            return new, old, jnp.where(ranks == rank, value, best), jnp.where(ranks == rank, column, best_columns)

        return new_peak, total, *lax.fori_loop(0, count, take_best, (new, old, *nothing))[2:]

    start = jnp.float32(MASKED), jnp.float32(0), *nothing
    peak, total, best, columns = lax.fori_loop(0, logits_ref.shape[0] // chunk, add_chunk, start)
    log_probs = best - peak - jnp.log(total)
    best_ref[...], columns_ref[...] = jnp.where(log_probs <= 0, log_probs, -jnp.inf), columns


def top_log_probs(logits: Array, count: int) -> list[Array]:
    (rows, size), ranks = logits.shape, power_of_2_from(count)
    chunk = min(CHUNK, power_of_2_from(size))
    found = pl.pallas_call(
        partial(_kernel, count=count, size=size, chunk=chunk),
        grid=(rows,),
        in_specs=[pl.BlockSpec((None, -(-size // chunk) * chunk), lambda row: (row, 0))],
        out_specs=[pl.BlockSpec((None, ranks), lambda row: (row, 0))] * 2,
        out_shape=[jax.ShapeDtypeStruct((rows, ranks), dtype) for dtype in (jnp.float32, jnp.int32)],
        compiler_params=pltriton.CompilerParams(num_warps=16, num_stages=2),
        interpret=on_cpu(),
        name="top_k",
    )(logits.astype(jnp.float32))
    return [array[:, :count] for array in found]
