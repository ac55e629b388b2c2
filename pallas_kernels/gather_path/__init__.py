"""Move the accepted path of a tree to the front of the tree's cache slots, in place."""

from functools import partial

import jax
from jaxtyping import Array, Float, Int

from pallas_kernels.dispatch import Kernel, on_cpu
from pallas_kernels.gather_path import mosaic, reference, triton


@partial(jax.jit, static_argnames="kernel")
def gather_path(
    keys: Float[Array, "B Hkv S D"],
    values: Float[Array, "B Hkv S D"],
    prefix: Int[Array, "B"],
    path: Int[Array, "B P"],
    kernel: Kernel = "xla",
) -> tuple[Array, Array]:
    """Copy slot `prefix[b] + path[b, p]` to slot `prefix[b] + p`, as if all reads came first.

    Every slot named must exist. Donate the cache to the enclosing `jit`, or XLA copies it.
    """
    if kernel == "xla":
        return reference.gather(keys, values, prefix, path)
    return {"pallas": triton, "mosaic": mosaic}[kernel].gather(keys, values, prefix, path, interpret=on_cpu())
