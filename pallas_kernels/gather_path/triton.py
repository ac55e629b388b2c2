"""The accept-path gather as a Pallas Triton kernel. One program moves one head's whole path, in every layer."""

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
STEPS, LAYERS = 8, 8


def _kernel(prefix_ref: Any, path_ref: Any, *refs: Any, size: int, ring: bool, interpret: bool) -> None:
    caches, prefix = refs[len(refs) // 2 :], prefix_ref[0]  # The results, which are the operands in place.
    columns = jnp.arange(caches[0].shape[1])[None, :]

    def slot_of(nodes: Array) -> Array:
        return (prefix + nodes) % caches[0].shape[0] if ring else prefix + nodes

    @pl.loop(0, path_ref.shape[0], step=STEPS)
    def _(start: Array) -> None:
        path, steps = path_ref[pl.ds(start, STEPS)], start + jnp.arange(STEPS)
        moves = (path != steps)[:, None] & (columns < size)
        source, destination = ((slot_of(nodes)[:, None], columns) for nodes in (path, steps))
        for first in range(0, len(caches), LAYERS):
            group = caches[first : first + LAYERS]
            held = [pltriton.load(cache.at[source], mask=moves, other=0.0) for cache in group]
            # A slot can be both read and written, so every thread must load before any stores.
            if not interpret:
                pltriton.debug_barrier()
            for cache, rows in zip(group, held, strict=True):
                pltriton.store(cache.at[destination], rows, mask=moves)


def gather(caches: Sequence[Array], prefix: Array, path: Array, ring: bool = False) -> list[Array]:
    (batch, heads, slots, size), steps = caches[0].shape, round_up(path.shape[1], STEPS)
    # Padding steps point at themselves, which masks them off.
    padded = jnp.tile(jnp.arange(steps), (batch, 1)).at[:, : path.shape[1]].set(path)
    specs = [pl.BlockSpec((None, None, slots, power_of_2_from(size)), lambda b, h: (b, h, 0, 0))] * len(caches)
    return pl.pallas_call(
        partial(_kernel, size=size, ring=ring, interpret=on_cpu()),
        grid=(batch, heads),
        in_specs=[pl.BlockSpec((1,), lambda b, h: (b,)), pl.BlockSpec((None, steps), lambda b, h: (b, 0)), *specs],
        out_specs=specs,
        out_shape=[jax.ShapeDtypeStruct(cache.shape, cache.dtype) for cache in caches],
        input_output_aliases={2 + index: index for index in range(len(caches))},
        compiler_params=pltriton.CompilerParams(num_warps=8, num_stages=1),
        interpret=on_cpu(),
        name="gather_path",
    )(prefix, padded, *caches)
