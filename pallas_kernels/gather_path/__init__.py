"""Move the accepted path of a tree to the front of the tree's cache slots, in place."""

from functools import partial

import jax
from jaxtyping import Array, Float, Int

from pallas_kernels.dispatch import Kernel, run_pallas
from pallas_kernels.gather_path import reference, triton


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
    if kernel == "pallas":
        return run_pallas(triton.gather, keys, values, prefix, path)
    return reference.gather(keys, values, prefix, path)
