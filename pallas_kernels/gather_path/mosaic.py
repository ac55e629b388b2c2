"""The accept-path gather as a Mosaic GPU kernel. The copy engine takes one head's path through shared memory."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels import hopper
from pallas_kernels.common import round_up


def gather(pools: Sequence[Array], table: Array, prefix: Array, path: Array) -> list[Array]:
    _, _, heads, page, width = pools[0].shape
    count = hopper.largest_part(width, 256, unit=8)  # The most that the copy engine takes.
    in_place = [jax.new_ref(pool) for pool in pools]

    def kernel(refs: Sequence[Any], table_ref: Any, prefix_ref: Any, path_ref: Any, held: Any, arrived: Any) -> None:
        row, head, columns = lax.axis_index("row"), lax.axis_index("head"), pl.ds(lax.axis_index("part") * count, count)
        start, group, slots = prefix_ref[row], hopper.group_of(row, table, pools[0]), table.shape[1] * page

        def place_of(node: Array) -> tuple[Any, ...]:
            slot = jnp.minimum(start + node, slots - 1)
            return group, table_ref[row, lax.div(slot, jnp.int32(page))], head, lax.rem(slot, jnp.int32(page)), columns

        # A step at a time, in all layers at once. A path rises, so no later step reads a slot that this one writes.
        @pl.loop(1, path.shape[1])
        def _(step: Array) -> None:
            node = path_ref[row, step]

            @pl.when((node != step) & (start + step < slots))
            def _() -> None:
                source, destination = place_of(node), place_of(step)
                for layer, pool in enumerate(refs):
                    plgpu.copy_gmem_to_smem(pool.at[source], held.at[layer, :count], arrived)
                plgpu.barrier_wait(arrived)
                plgpu.commit_smem()
                for layer, pool in enumerate(refs):
                    plgpu.copy_smem_to_gmem(held.at[layer, :count], pool.at[destination])
                plgpu.wait_smem_to_gmem(0)

    # The copy engine needs each row to start on a multiple of 128 bytes.
    scratch = plgpu.SMEM((len(pools), round_up(count, 64)), jnp.bfloat16), plgpu.Barrier(num_arrivals=len(pools))
    grid = {"row": len(table), "head": heads, "part": width // count}
    hopper.launcher("gather_path", kernel, grid, scratch, ())(in_place, table, prefix, path)
    return [jax.freeze(ref) for ref in in_place]
