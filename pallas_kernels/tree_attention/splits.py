"""What the GPU back ends have in common: the work before and after their kernel.

A program takes one block of packed query rows and one split of its row's whole blocks of keys, which need no mask.
The last split in use also takes the edge: the rest of the prefix, and the tree. With a window, the blocks between the
kept first tokens and the window are skipped, and the whole blocks are masked by each query's first slot. A block lies
within one page.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.common import PAGE, round_up
from pallas_kernels.tree_attention.blocks import Blocks, slots_per_split
from pallas_kernels.tree_attention.layout import (
    Options,
    oldest_slot,
    pack_groups,
    unpack_groups,
    visible_slots,
    within_window,
)

WORD = 32  # Keys for each word of the mask.

Softmax = tuple[Array, Array, Array]  # The running peak, total weight and weighted sum.


@dataclass(frozen=True)
class Division:
    """How a row's keys are divided over programs. The kernels and the merge work it out from the prefix alike.

    A block's index counts only the blocks that are visited.
    """

    blocks: Blocks
    rows: int
    nodes: int
    slots: int  # That the page table has room for.
    options: Options

    @property
    def scale(self) -> float:
        """The kernels keep scores in base 2, since a GPU has an instruction for exp2."""
        return self.options.scale * math.log2(math.e)

    @property
    def window(self) -> int:
        return self.options.window

    def splits_in_use(self, prefix: Array) -> Array:
        """The grid fits a full cache. With a shorter context, the other programs end at once and write nothing."""
        seen = jnp.minimum(prefix, self.window + self.options.keep_first) if self.window else prefix
        return jnp.clip(lax.div(seen, jnp.int32(slots_per_split(self.rows))), 1, self.blocks.splits)

    def blocks_of(self, prefix: Array, split: Array) -> tuple[Array, Array, Array]:
        """A split's first block, the first that is at the edge, and the one after its last."""
        size, used, skipped = jnp.int32(self.blocks.keys), self.splits_in_use(prefix), self._skipped(prefix)
        whole = lax.div(jnp.minimum(prefix, self.slots), size) - skipped
        first, whole_end = (lax.div(part * whole, used) for part in (split, split + 1))
        edge_end = lax.div(jnp.minimum(prefix + self.nodes, self.slots) + size - 1, size) - skipped
        return first, whole_end, jnp.where(split == used - 1, edge_end, whole_end)

    def start_of(self, prefix: Array, index: Array) -> Array:
        """The first slot of a block."""
        skipped = self._skipped(prefix)
        return (index + (jnp.where(index < self._kept, 0, skipped) if self._kept else skipped)) * self.blocks.keys

    def in_view(self, slots: Array, first_seen: Array) -> Array:
        """Which `slots` of the prefix a query with a window sees."""
        return (slots >= first_seen) | (slots < self.options.keep_first) if self._kept else slots >= first_seen

    @property
    def _kept(self) -> int:
        return -(-self.options.keep_first // self.blocks.keys)

    def _skipped(self, prefix: Array) -> Array | int:
        if not self.window:
            return 0
        oldest = jnp.minimum(oldest_slot(prefix, self.window), self.slots)
        return jnp.maximum(lax.div(oldest, jnp.int32(self.blocks.keys)) - self._kept, 0)


def attend_in_splits(
    launch: Callable[..., Any], blocks: Blocks, queries: Array, pool: Array, table: Array, prefix: Array, mask: Array,
    options: Options, sinks: Array | None,
) -> Array:  # fmt: skip
    """`launch` runs the kernel, which gives each split's output and the base-2 log of its total weight."""
    (_, length, heads, _), kv_heads = queries.shape, pool.shape[2]
    packed = pack_groups(queries, kv_heads)
    rows, slots = packed.shape[2], table.shape[1] * PAGE
    most_seen = min(slots, options.window + options.keep_first) if options.window else slots
    splits = max(1, min(blocks.splits, most_seen // slots_per_split(rows)))
    blocks = replace(blocks, keys=min(blocks.keys, PAGE), splits=splits)
    division = Division(blocks, rows, mask.shape[-1], slots, options)
    padded_rows = round_up(rows, blocks.rows)
    packed = jnp.pad(packed, ((0, 0), (0, 0), (0, padded_rows - rows), (0, 0)))
    bits = _edge_bits(mask, prefix, division, padded_rows)
    shape = (splits, *packed.shape[:-1])
    results = ShapeDtypeStruct((*shape, options.value_size), queries.dtype), ShapeDtypeStruct(shape, jnp.float32)
    out, log_total = launch(results, division, packed, pool, table, prefix, bits)
    if splits == 1 and sinks is None:
        return unpack_groups(out[0, :, :, :rows], length)
    return _merge(out, log_total, division.splits_in_use(prefix), length, heads, sinks)


def _edge_bits(mask: Bool[Array, "B T N"], prefix: Array, division: Division, padded_rows: int) -> Int[Array, "B W M"]:
    """Which of the edge's slots each packed row sees. This is the same for every layer, so XLA computes it once.

    With a window, one more word at the end is the first slot that the row sees.
    """
    size = division.blocks.keys
    rest, width = prefix % size, round_up(mask.shape[-1] - 1, size) + size
    slots = (prefix - rest)[:, None, None] + jnp.arange(width)
    in_reach = slots < division.slots
    if division.window:
        first, mask = within_window(prefix, mask, division.options)
        in_reach &= division.in_view(slots, jnp.minimum(first, prefix[:, None])[..., None])

    def packed(by_query: Array) -> Array:
        """The rows that fill the last block repeat the first queries, so they add no slot to those that are seen."""
        return jnp.tile(by_query, (1, -(-padded_rows // by_query.shape[1]), 1))[:, :padded_rows]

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
