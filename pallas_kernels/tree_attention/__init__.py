"""Attention over a cached prefix, which every query sees, and a masked tree that follows it."""

from functools import partial

import jax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.dispatch import Kernel, on_cpu
from pallas_kernels.tree_attention import cpu, mosaic, reference, triton
from pallas_kernels.tree_attention.blocks import Blocks, Problem, blocks_for
from pallas_kernels.tree_attention.shares import attend_in_shares


@partial(jax.jit, static_argnames=("kernel", "blocks"))
def tree_attention(
    queries: Float[Array, "B T Hq D"],
    keys: Float[Array, "B Hkv S D"],
    values: Float[Array, "B Hkv S D"],
    prefix: Int[Array, "B"],
    mask: Bool[Array, "B T N"],
    kernel: Kernel = "xla",
    blocks: Blocks | None = None,
) -> Float[Array, "B T Hq D"]:
    """Query t of row b sees slots below `prefix[b]`, and slot `prefix[b] + n` if `mask[b, t, n]`.

    T may differ from N. Slots that no query sees may hold anything, NaN included.
    """
    operands = queries, keys, values, prefix, mask
    if kernel == "xla":
        return (cpu if on_cpu() else reference).attend(*operands)
    blocks = blocks or blocks_for(Problem.of(kernel, queries, keys))
    back_end = {"pallas": triton, "mosaic": mosaic}[kernel]
    return attend_in_shares(partial(back_end.launch, blocks=blocks, interpret=on_cpu()), blocks, *operands)
