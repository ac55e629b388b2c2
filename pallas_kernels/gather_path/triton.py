"""The accept-path gather as a Pallas Triton kernel. One program moves one head's whole path."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Array


def _kernel(
    keys_ref: Any, values_ref: Any, prefix_ref: Any, path_ref: Any, keys_out: Any, values_out: Any, *, interpret: bool
) -> None:
    prefix, path = prefix_ref[0], path_ref[...]
    steps = jnp.arange(path.shape[0])
    moves = (path != steps)[:, None]
    columns = jnp.arange(keys_ref.shape[1])[None, :]
    source, destination = ((prefix + path)[:, None], columns), ((prefix + steps)[:, None], columns)
    keys, values = (pltriton.load(ref.at[source], mask=moves, other=0.0) for ref in (keys_ref, values_ref))
    # A slot can be both read and written, so every thread must load before any stores.
    if not interpret:
        pltriton.debug_barrier()
    pltriton.store(keys_out.at[destination], keys, mask=moves)
    pltriton.store(values_out.at[destination], values, mask=moves)


def gather(keys: Array, values: Array, prefix: Array, path: Array, *, interpret: bool) -> tuple[Array, Array]:
    batch, kv_heads, slots, size = keys.shape
    steps = pl.next_power_of_2(path.shape[1])
    # Padding steps point at themselves, which masks them off.
    padded = jnp.tile(jnp.arange(steps), (batch, 1)).at[:, : path.shape[1]].set(path)
    cache_spec = pl.BlockSpec((None, None, slots, size), lambda b, h: (b, h, 0, 0))
    return pl.pallas_call(
        partial(_kernel, interpret=interpret),
        grid=(batch, kv_heads),
        in_specs=[
            cache_spec,
            cache_spec,
            pl.BlockSpec((1,), lambda b, h: (b,)),
            pl.BlockSpec((None, steps), lambda b, h: (b, 0)),
        ],
        out_specs=(cache_spec, cache_spec),
        out_shape=(jax.ShapeDtypeStruct(keys.shape, keys.dtype),) * 2,
        input_output_aliases={0: 0, 1: 1},
        compiler_params=pltriton.CompilerParams(num_warps=4, num_stages=1),
        interpret=interpret,
        name="gather_path",
    )(keys, values, prefix, padded)
