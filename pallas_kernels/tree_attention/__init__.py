"""Attention over a cached prefix, which every query sees, and a masked tree that follows it."""

from dataclasses import replace
from functools import partial

import jax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.back_ends import GPU_KERNELS, Kernel, implementation
from pallas_kernels.common import on_cpu
from pallas_kernels.native import can_run
from pallas_kernels.tree_attention import cpu, native, reference
from pallas_kernels.tree_attention.blocks import Blocks, Problem, default_blocks
from pallas_kernels.tree_attention.layout import Options
from pallas_kernels.tree_attention.splits import attend_in_splits

_USUAL = Options()


@partial(jax.jit, static_argnames=("kernel", "blocks", "options"))
def tree_attention(
    queries: Float[Array, "B T Hq Dk"],
    pool: Float[Array, "G P Hkv PAGE W"],
    table: Int[Array, "B pages"],
    prefix: Int[Array, "B"],
    mask: Bool[Array, "B T N"],
    kernel: Kernel = "xla",
    blocks: Blocks | None = None,
    options: Options = _USUAL,
    sinks: Float[Array, "B Hq"] | None = None,
) -> Float[Array, "B T Hq Dv"]:
    """Query t of row b sees slots below `prefix[b]`, and slot `prefix[b] + n` if `mask[b, t, n]`.

    The rows are divided evenly over the pool's G groups of pages. Slot s of row b lies in page `table[b, s // PAGE]`
    of its group. Its key is the first Dk of its W entries, and its value the last Dv, so the two may overlap.

    T may differ from N, and every query must see a node. Slots that no query sees may hold anything, NaN included.

    `sinks` are logits that take part in each head's softmax and have no value (Xiao et al., 2024, arXiv:2309.17453).
    """
    size = queries.shape[-1]
    options = replace(options, scale=options.scale or size**-0.5, value_size=options.value_size or size)
    operands = queries, pool, table, prefix, mask, options, sinks
    if kernel == "native" and can_run(queries, pool):
        return native.attend(*operands)
    if kernel not in GPU_KERNELS:
        return (cpu if on_cpu() else reference).attend(*operands)
    blocks = blocks or default_blocks(Problem.of(kernel, queries, pool, table))
    return attend_in_splits(implementation("tree_attention", kernel).launch, blocks, *operands)
