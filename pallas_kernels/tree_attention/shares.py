"""What the GPU back ends have in common: the work before and after their kernel.

A program takes one block of packed query rows and one share of its row's whole blocks of keys, which
need no mask. The last share also takes the edge: the rest of the prefix, and the tree.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from pallas_kernels.tree_attention.blocks import Blocks
from pallas_kernels.tree_attention.layout import pack_groups, unpack_groups, visible_slots

WORD = 32  # Keys for each word of the mask.

Softmax = tuple[Array, Array, Array]  # The running peak, total weight and weighted sum.


def score_scale(head_size: int) -> float:
    """The kernels keep scores in base 2, since a GPU has an instruction for exp2."""
    return math.log2(math.e) / math.sqrt(head_size)


def share_of(whole_blocks: Array, split: Array, splits: int) -> tuple[Array, Array]:
    """The first block of a share, and the one after its last. The last share is the smallest."""
    size = lax.div(whole_blocks + splits - 1, jnp.int32(splits))
    return jnp.minimum(split * size, whole_blocks), jnp.minimum((split + 1) * size, whole_blocks)


def _pack_bits(mask: Bool[Array, "B M N"]) -> Int[Array, "B words M"]:
    bits = mask.reshape(*mask.shape[:2], -1, WORD).astype(jnp.int32) << jnp.arange(WORD, dtype=jnp.int32)
    return bits.sum(axis=-1).swapaxes(1, 2)


def attend_in_shares(
    launch: Callable[..., Any], blocks: Blocks, queries: Array, keys: Array, values: Array, prefix: Array, mask: Array
) -> Array:
    """`launch` runs the kernel, which gives each share's output and the base-2 log of its total weight.

    After the operands it takes the edge's mask as bits, which of the edge's slots any query sees, and the
    number of blocks in each row's edge.
    """
    (_, length, heads, _), (_, kv_heads, slots, _) = queries.shape, keys.shape
    packed = pack_groups(queries, kv_heads)
    rows, rest = packed.shape[2], prefix % blocks.keys
    padding = ((0, 0), (0, -rows % blocks.rows), (0, 0))
    # These are the same for every layer, so XLA computes them once per pass.
    width = (-(-(mask.shape[-1] - 1) // blocks.keys) + 1) * blocks.keys
    edge = jax.vmap(lambda start, rows: visible_slots(start, rows, width))(rest, mask)
    edge &= ((prefix - rest)[:, None] + jnp.arange(width) < slots)[:, None]
    edge_blocks = -(-(jnp.minimum(prefix + mask.shape[-1], slots) - (prefix - rest)) // blocks.keys)
    bits = _pack_bits(jnp.pad(jnp.tile(edge, (1, heads // kv_heads, 1)), padding))

    packed = jnp.pad(packed, ((0, 0), *padding))
    shape = (blocks.splits, *packed.shape)
    results = jax.ShapeDtypeStruct(shape, jnp.float32), jax.ShapeDtypeStruct(shape[:-1], jnp.float32)
    out, log_total = launch(
        results, packed, keys, values, prefix, bits, edge.any(axis=1).astype(jnp.int32), edge_blocks
    )
    weights = jnp.exp2(log_total - log_total.max(axis=0))
    merged = (out * (weights / weights.sum(axis=0))[..., None]).sum(axis=0)
    return unpack_groups(merged[:, :, :rows], length).astype(queries.dtype)
