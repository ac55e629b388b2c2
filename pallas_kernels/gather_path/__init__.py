"""Move the accepted path of a tree to the front of the tree's cache slots, in place."""

from functools import partial

import jax
from jaxtyping import Array, Float, Int

from pallas_kernels.back_ends import Kernel, implementation

Caches = tuple[Float[Array, "B Hkv 2 S D"], ...]


@partial(jax.jit, static_argnames=("kernel", "ring"))
def gather_paths(
    caches: Caches, prefix: Int[Array, "B"], path: Int[Array, "B P"], kernel: Kernel = "xla", ring: bool = False
) -> Caches:
    """In arrays of one shape, copy slot `prefix[b] + path[b, p]` to slot `prefix[b] + p`, as if all reads came first.

    A path rises from 0, and is padded with 0. Every slot named must exist, unless the arrays are a `ring`, with slot
    s at s mod S. A GPU back end takes one launch for all the arrays. Donate them to the enclosing `jit`, or XLA
    copies them.
    """
    shape = caches[0].shape
    flat = [cache.reshape(shape[0], -1, *shape[-2:]) for cache in caches]  # Keys and values move alike.
    moved = implementation("gather_path", kernel).gather(flat, prefix, path, ring)
    return tuple(cache.reshape(shape) for cache in moved)
