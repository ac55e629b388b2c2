"""The accept-path gather as a Mosaic GPU kernel. The copy engine takes one head's path through shared memory."""

from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from pallas_kernels.dispatch import mosaic_kernel, plgpu


def gather(keys: Array, values: Array, prefix: Array, path: Array, *, interpret: bool) -> tuple[Array, Array]:
    gpu, (batch, kv_heads, _, size), steps = plgpu(), keys.shape, path.shape[1]
    caches = jax.new_ref(keys), jax.new_ref(values)  # References, which the kernel changes in place.

    def kernel(keys_ref: Any, values_ref: Any, prefix_ref: Any, path_ref: Any, held: Any, arrived: Any) -> None:
        row, head = lax.axis_index("row"), lax.axis_index("head")
        start = prefix_ref[row]

        @pl.loop(0, steps)
        def _(step: Array) -> None:
            for which, cache in enumerate((keys_ref, values_ref)):
                gpu.copy_gmem_to_smem(cache.at[row, head, start + path_ref[row, step]], held.at[which, step], arrived)

        gpu.barrier_wait(arrived)  # A slot can be both read and written, so every read must come first.
        gpu.commit_smem()
        for which, cache in enumerate((keys_ref, values_ref)):
            gpu.copy_smem_to_gmem(held.at[which], cache.at[row, head, pl.ds(start, steps)])
        gpu.wait_smem_to_gmem(0)

    scratch = gpu.SMEM((2, steps, size), keys.dtype), gpu.Barrier(num_arrivals=2 * steps)
    mosaic_kernel(kernel, {"row": batch, "head": kv_heads}, scratch, (), interpret)(*caches, prefix, path)
    return jax.freeze(caches[0]), jax.freeze(caches[1])
