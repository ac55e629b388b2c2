"""Attention over a cached prefix, which every query sees, and a masked tree that follows it."""

from functools import partial

import jax
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.dispatch import Kernel, run_pallas
from pallas_kernels.tree_attention import cpu, reference, triton


@partial(jax.jit, static_argnames="kernel")
def tree_attention(
    queries: Float[Array, "B T Hq D"],
    keys: Float[Array, "B Hkv S D"],
    values: Float[Array, "B Hkv S D"],
    prefix: Int[Array, "B"],
    mask: Bool[Array, "B T N"],
    kernel: Kernel = "xla",
) -> Float[Array, "B T Hq D"]:
    """Query t of row b sees slots below `prefix[b]`, and slot `prefix[b] + n` if `mask[b, t, n]`.

    T may differ from N. Slots that no query sees may hold anything, NaN included.
    """
    operands = queries, keys, values, prefix, mask
    if kernel == "pallas":
        return run_pallas(triton.attend, *operands)
    return lax.platform_dependent(*operands, cpu=cpu.attend, default=reference.attend)
