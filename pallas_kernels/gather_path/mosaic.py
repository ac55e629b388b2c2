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


def gather(caches: Sequence[Array], prefix: Array, path: Array, ring: bool = False) -> list[Array]:
    batch, heads, slots, size = caches[0].shape
    in_place = [jax.new_ref(cache) for cache in caches]

    def kernel(refs: Sequence[Any], prefix_ref: Any, path_ref: Any, held: Any, arrived: Any) -> None:
        row, head = lax.axis_index("row"), lax.axis_index("head")
        start = prefix_ref[row]

        def slot_of(node: Array) -> Array:
            return lax.rem(start + node, jnp.int32(slots)) if ring else start + node

        # A step at a time, in all layers at once. A path rises, so no later step reads a slot that this one writes.
        @pl.loop(1, path.shape[1])
        def _(step: Array) -> None:
            node = path_ref[row, step]

            @pl.when(node != step)
            def _() -> None:
                for layer, cache in enumerate(refs):
                    plgpu.copy_gmem_to_smem(cache.at[row, head, slot_of(node)], held.at[layer, :size], arrived)
                plgpu.barrier_wait(arrived)
                plgpu.commit_smem()
                for layer, cache in enumerate(refs):
                    plgpu.copy_smem_to_gmem(held.at[layer, :size], cache.at[row, head, slot_of(step)])
                plgpu.wait_smem_to_gmem(0)

    # The copy engine needs each row to start on a multiple of 128 bytes.
    scratch = plgpu.SMEM((len(caches), round_up(size, 64)), jnp.bfloat16), plgpu.Barrier(num_arrivals=len(caches))
    hopper.launcher("gather_path", kernel, {"row": batch, "head": heads}, scratch, ())(in_place, prefix, path)
    return [jax.freeze(ref) for ref in in_place]
