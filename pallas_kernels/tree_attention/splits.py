"""What the GPU back ends have in common: the work before and after their kernel.

A program takes one block of packed query rows and one split of its row's whole blocks of keys, which need no mask.
The last split in use also takes the edge: the rest of the prefix, and the tree. With a window, the blocks before it
are skipped, and the whole blocks are masked by each query's first slot.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.common import round_up
from pallas_kernels.tree_attention.blocks import MOSAIC_BLOCK, Blocks, slots_per_split
from pallas_kernels.tree_attention.layout import oldest_slot, pack_groups, unpack_groups, visible_slots, within_window

WORD = 32  # Keys for each word of the mask.

Softmax = tuple[Array, Array, Array]  # The running peak, total weight and weighted sum.


def score_scale(head_size: int) -> float:
    """The kernels keep scores in base 2, since a GPU has an instruction for exp2."""
    return math.log2(math.e) / math.sqrt(head_size)


@dataclass(frozen=True)
class Division:
    """How a row's keys are divided over programs. The kernels and the merge work it out from the prefix alike."""

    blocks: Blocks
    rows: int
    nodes: int
    slots: int
    window: int = 0

    def in_ring(self, slot: Array) -> Array:
        """Where the block that begins at `slot` lies in the cache."""
        return lax.rem(slot, jnp.int32(self.slots)) if self.window else slot

    def splits_in_use(self, prefix: Array) -> Array:
        """The grid fits a full cache. With a shorter context, the other programs end at once and write nothing."""
        seen = jnp.minimum(prefix, self.window) if self.window else prefix
        return jnp.clip(lax.div(seen, jnp.int32(slots_per_split(self.rows))), 1, self.blocks.splits)

    def blocks_of(self, prefix: Array, split: Array) -> tuple[Array, Array, Array]:
        """A split's first block, the first that needs a mask, and the one after its last."""
        size, used = jnp.int32(self.blocks.keys), self.splits_in_use(prefix)
        skipped = lax.div(oldest_slot(prefix, self.window), size) if self.window else 0
        whole = lax.div(prefix, size) - skipped
        first, unmasked_end = (skipped + lax.div(part * whole, used) for part in (split, split + 1))
        last = prefix + self.nodes if self.window else jnp.minimum(prefix + self.nodes, self.slots)
        edge_end = lax.div(last + size - 1, size)
        return first, unmasked_end, jnp.where(split == used - 1, edge_end, unmasked_end)


def attend_in_splits(
    launch: Callable[..., Any], blocks: Blocks, queries: Array, cache: Array, prefix: Array, mask: Array,
    window: int = 0, sinks: Array | None = None,
) -> Array:  # fmt: skip
    """`launch` runs the kernel, which gives each split's output and the base-2 log of its total weight."""
    (_, length, heads, _), (_, kv_heads, _, slots, _) = queries.shape, cache.shape
    packed = pack_groups(queries, kv_heads)
    rows = packed.shape[2]
    blocks = replace(blocks, splits=max(1, min(blocks.splits, slots // slots_per_split(rows))))
    if window:  # No block may go round the end of the ring.
        if slots % MOSAIC_BLOCK:
            raise ValueError(f"With a window, a kernel needs a multiple of {MOSAIC_BLOCK} slots, not {slots}.")
        blocks = replace(blocks, keys=min(blocks.keys, MOSAIC_BLOCK))
    division, padded_rows = Division(blocks, rows, mask.shape[-1], slots, window), round_up(rows, blocks.rows)
    packed = jnp.pad(packed, ((0, 0), (0, 0), (0, padded_rows - rows), (0, 0)))
    bits = _edge_bits(mask, prefix, division, heads // kv_heads, padded_rows)
    shape = (blocks.splits, *packed.shape)
    results = jax.ShapeDtypeStruct(shape, queries.dtype), jax.ShapeDtypeStruct(shape[:-1], jnp.float32)
    out, log_total = launch(results, division, packed, cache, prefix, bits)
    if blocks.splits == 1 and sinks is None:
        return unpack_groups(out[0, :, :, :rows], length)
    return _merge(out, log_total, division.splits_in_use(prefix), length, heads, sinks)


def _edge_bits(
    mask: Bool[Array, "B T N"], prefix: Array, division: Division, group: int, padded_rows: int
) -> Int[Array, "B words M"]:
    """Which of the edge's slots each packed row sees. This is the same for every layer, so XLA computes it once.

    With a window, one more word at the end is the first slot that the row sees.
    """
    size = division.blocks.keys
    rest, width = prefix % size, round_up(mask.shape[-1] - 1, size) + size
    slots = (prefix - rest)[:, None, None] + jnp.arange(width)
    if division.window:
        first, mask = within_window(prefix, mask, division.window)
        in_reach = slots >= jnp.minimum(first, prefix[:, None])[..., None]
    else:
        in_reach = slots < division.slots

    def packed(by_query: Array) -> Array:
        return jnp.pad(jnp.tile(by_query, (1, group, 1)), ((0, 0), (0, padded_rows - division.rows), (0, 0)))

    edge = packed(jax.vmap(lambda start, rows: visible_slots(start, rows, width))(rest, mask) & in_reach)
    bits = edge.reshape(*edge.shape[:2], -1, WORD).astype(jnp.int32) << jnp.arange(WORD, dtype=jnp.int32)
    words = [bits.sum(axis=-1), packed(first[..., None])] if division.window else [bits.sum(axis=-1)]
    return jnp.concatenate(words, axis=-1).swapaxes(1, 2)


def _merge(
    out: Float[Array, "splits B Hkv M D"], log_total: Float[Array, "splits B Hkv M"], used: Int[Array, "B"],
    length: int, heads: int, sinks: Float[Array, "B Hq"] | None,
) -> Float[Array, "B T Hq D"]:  # fmt: skip
    """The splits' mean by weight, as one reduction that reads those in use and unpacks their rows."""
    split, row, token, head = jnp.ix_(*map(jnp.arange, (len(out) + (sinks is not None), len(used), length, heads)))
    group, used = heads // out.shape[2], used[:, None, None]
    # An unused split holds garbage. It reads the last one in use again, from the GPU's cache, with no weight.
    read = jnp.minimum(split, used - 1), row, head // group, head % group * length + token
    outs, bits = out[read], f"uint{8 * out.dtype.itemsize}"
    logs = jnp.where(split < used, log_total[read], -jnp.inf)
    if sinks is not None:  # A sink is one more split, whose output is 0, so it counts once.
        is_sink = split == len(out)
        logs = jnp.where(is_sink, sinks[:, None].astype(jnp.float32) * math.log2(math.e), logs)
        outs = jnp.where(is_sink[..., None], 0, outs)
    logs = jnp.broadcast_to(logs[..., None], outs.shape)

    def join(first: Any, second: Any) -> Any:
        (log_1, out_1, _), (log_2, out_2, _) = first, second
        peak = jnp.maximum(jnp.maximum(log_1, log_2), jnp.finfo(jnp.float32).min)
        weight_1, weight_2 = jnp.exp2(log_1 - peak), jnp.exp2(log_2 - peak)
        mean = (out_1 * weight_1 + out_2 * weight_2) / jnp.maximum(weight_1 + weight_2, 1.0)
        # A cast after the reduction would be a launch of its own. XLA takes no mixed floats here, so these are bits.
        return peak + jnp.log2(weight_1 + weight_2), mean, lax.bitcast_convert_type(mean.astype(out.dtype), bits)

    parts = logs, outs.astype(jnp.float32), jnp.zeros(outs.shape, bits)
    merged = lax.reduce(parts, (jnp.float32(-jnp.inf), jnp.float32(0), jnp.zeros((), bits)), join, (0,))[2]
    return lax.bitcast_convert_type(merged, out.dtype)
