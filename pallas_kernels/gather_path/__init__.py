"""Move the accepted path of a tree to the front of the tree's cache slots, in place."""

from functools import partial

import jax
from jaxtyping import Array, Float, Int

from pallas_kernels.back_ends import Kernel, implementation

Pools = tuple[Float[Array, "G P Hkv PAGE W"], ...]


@partial(jax.jit, static_argnames="kernel")
def gather_paths(
    pools: Pools, table: Int[Array, "B pages"], prefix: Int[Array, "B"], path: Int[Array, "B L"], kernel: Kernel = "xla"
) -> Pools:
    """In pools of one shape, copy slot `prefix[b] + path[b, p]` to slot `prefix[b] + p`, as if all reads came first.

    `table` says where slots lie, as in `tree_attention`, and one past its end is not written. A path rises from 0,
    and is padded with 0. A GPU back end takes one launch for all the pools. Donate them to the enclosing `jit`, or
    XLA copies them.
    """
    return tuple(implementation("gather_path", kernel).gather(pools, table, prefix, path))
