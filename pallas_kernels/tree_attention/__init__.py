"""Attention over a cached prefix, which every query sees, and a masked tree that follows it."""

from functools import partial

import jax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.back_ends import Kernel, implementation
from pallas_kernels.common import on_cpu
from pallas_kernels.tree_attention import cpu, reference
from pallas_kernels.tree_attention.blocks import Blocks, Problem, default_blocks
from pallas_kernels.tree_attention.splits import attend_in_splits


@partial(jax.jit, static_argnames=("kernel", "blocks", "window"))
def tree_attention(
    queries: Float[Array, "B T Hq D"],
    cache: Float[Array, "B Hkv 2 S D"],
    prefix: Int[Array, "B"],
    mask: Bool[Array, "B T N"],
    kernel: Kernel = "xla",
    blocks: Blocks | None = None,
    window: int = 0,
    sinks: Float[Array, "B Hq"] | None = None,
) -> Float[Array, "B T Hq D"]:
    """Query t of row b sees slots below `prefix[b]`, and slot `prefix[b] + n` if `mask[b, t, n]`.

    `cache` holds each head's keys and then its values. T may differ from N. Slots that no query sees may hold
    anything, NaN included.

    With a `window`, a query sees only the last so many of those, so it counts positions along its own path. The cache
    may then be a ring, with slot s at s mod S, if S is at least `window` + N - 1.

    `sinks` are logits that take part in each head's softmax and have no value (Xiao et al., 2024, arXiv:2309.17453).
    """
    operands = queries, cache, prefix, mask, window, sinks
    if kernel == "xla":
        return (cpu if on_cpu() else reference).attend(*operands)
    blocks = blocks or default_blocks(Problem.of(kernel, queries, cache))
    return attend_in_splits(implementation("tree_attention", kernel).launch, blocks, *operands)
