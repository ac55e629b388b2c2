"""Training a block head: many blocks of a row share one pass, and each sees what it would see when drafting."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jspec.cache.attention import Attend
from jspec.common.pytrees import pick
from jspec.heads.block import BlockHead
from jspec.models.layers import project
from jspec.training.chunks import chunk_count, summed_in_chunks
from jspec.training.losses import Loss, Prediction, expected_length, label_log_probs, survival, with_offsets
from jspec.training.packing import Rows
from pallas_kernels.back_ends import Kernel
from pallas_kernels.span_attention import span_attention


def label_mask(rows: Rows, steps: int) -> Bool[Array, "B T P"]:
    """For a root at each place, the tokens after it that count: they and all before them, from the root on, are
    supervised and in its sample.
    """
    is_label = jnp.pad(rows.supervised & (rows.positions > 0), ((0, 0), (0, steps)))
    following = jnp.stack([is_label[:, step : step + rows.tokens.shape[1]] for step in range(steps + 1)], axis=-1)
    return (jnp.cumsum(~following, axis=-1) == 0)[..., 1:]


def label_counts(rows: Rows, steps: int, anchors: int) -> Float[Array, "P"]:
    """How many labels each slot has, on average over the draw of `anchors` roots from each row."""
    counts = label_mask(rows, steps).sum(axis=1)
    return (counts * jnp.minimum(1, anchors / jnp.maximum(counts[:, :1], 1))).sum(axis=0)


def draw_roots(rows: Rows, anchors: int, luck: Float[Array, "B T"]) -> Int[Array, "B A"]:
    """The places with a label whose `luck` is lowest, in order. If a row has too few, the rest have none."""
    luck = jnp.where(label_mask(rows, 1)[..., 0], luck, jnp.inf)
    return jnp.sort(jnp.argsort(luck, axis=1)[:, :anchors], axis=1)


@dataclass
class BlockAttention(Attend):
    """Each block sees the context strictly before its root and, under the same softmax, itself."""

    head: BlockHead
    context: list[tuple[Array, Array]]
    roots: Int[Array, "B A"]
    root_positions: Int[Array, "B A"]
    kernel: Kernel

    def __call__(self, layer: int, queries: Array, keys: Array, values: Array, sinks: Array | None = None) -> Array:
        assert sinks is None
        (batch, anchors), (_, slots, kv_heads, size) = self.roots.shape, keys.shape
        grouped = queries.reshape(batch, anchors, slots, kv_heads, -1, size).transpose(0, 3, 1, 2, 4, 5) * size**-0.5
        keys, values = (array.reshape(batch, anchors, slots, kv_heads, size) for array in (keys, values))
        first, last = (self.roots - self.root_positions)[..., None], jnp.maximum(self.roots - 1, 0)[..., None]
        if window := self.head.windows and self.head.windows[layer]:
            first = jnp.maximum(first, self.roots[..., None] + jnp.arange(slots) - window + 1)
        per_query = batch, anchors, slots, grouped.shape[4]
        bounds = (jnp.broadcast_to(bound[..., None], per_query) for bound in (jnp.minimum(first, last), last))
        mixed, lse = span_attention(
            grouped.reshape(batch, kv_heads, -1, size), *(array.swapaxes(1, 2) for array in self.context[layer]),
            *(bound.reshape(batch, -1) for bound in bounds), self.kernel,
        )  # fmt: skip
        product = partial(jnp.einsum, precision=lax.Precision.HIGHEST)  # In bfloat16 too, their gradients are float32.
        own = product("bhaqgd,bakhd->bhaqgk", grouped, keys, preferred_element_type=jnp.float32)
        if self.head.is_causal(layer):
            own = jnp.where(jnp.tri(slots, dtype=bool)[:, None], own, -jnp.inf)
        weights = jax.nn.softmax(jnp.concatenate([lse.reshape(*own.shape[:-1], 1), own], axis=-1))
        inside = product("bhaqgk,bakhd->bhaqgd", weights[..., 1:].astype(values.dtype), values)
        mixed = weights[..., :1] * mixed.reshape(grouped.shape) + inside
        return mixed.transpose(0, 2, 3, 1, 4, 5).reshape(queries.shape).astype(queries.dtype)


def block_states(
    head: BlockHead, rows: Rows, features: Array, roots: Int[Array, "B A"], kernel: Kernel
) -> Float[Array, "B A P H"]:
    positions = pick(rows.positions, roots)
    attend = BlockAttention(head, head.context(features, rows.positions), roots, positions, kernel)
    states = head.block(pick(rows.tokens, roots).ravel(), positions.ravel(), attend)
    return states.reshape(*roots.shape, *states.shape[1:])


def block_losses(
    head: BlockHead, loss: Loss, rows: Rows, roots: Int[Array, "B A"], states: Float[Array, "B A P H"],
    columns: Int[Array, "B T"], target_hidden: Float[Array, "B T H"], target_rows: Float[Array, "C H"],
    taught: Callable[[Prediction], Prediction], offsets: Float[Array, "C"] | None,
) -> Float[Array, "4 P"]:  # fmt: skip
    """An objective's `Sums`, with each slot's loss weighted.

    `columns` has each token's column in the logits. These are built for a few blocks at a time, and never kept.
    """
    steps = states.shape[2]
    before = jnp.minimum(roots[..., None] + jnp.arange(steps), rows.tokens.shape[1] - 2)
    mask = pick(label_mask(rows, steps), roots)
    parts = states, mask, pick(rows.tokens, before), pick(columns, before + 1), pick(target_hidden, before)

    def sums(head: BlockHead, *parts: Array) -> Array:
        states, mask, tokens, labels, hidden = (part.reshape(-1, *part.shape[2:]) for part in parts)
        draft = Prediction(head.logits(states) + head.correction(tokens), states)
        target = taught(Prediction(project(hidden, target_rows).astype(jnp.float32), hidden, labels))
        own, right = head.judge(states, tokens, draft.logits, target.logits, labels)
        draft = with_offsets(draft, offsets)
        losses, own, right, mask, log_probs = (
            x.reshape(-1, steps) for x in (loss(draft, target), own, right, mask, label_log_probs(draft, target))
        )
        accepted = jnp.zeros(steps)
        if loss is expected_length:
            losses, accepted = jnp.zeros_like(losses), survival(losses.T, mask.T)
        # Past a reply's end there is nothing to accept, so those slots must add nothing to D-PACE's weights.
        weights = head.slot_weights(jnp.where(mask, jnp.exp(log_probs), -1))
        by_slot = jnp.stack([weights * (losses + own), right, mask], dtype=jnp.float32)
        losses, right, labels = jnp.where(mask, by_slot, 0).sum(axis=1)
        return jnp.stack([losses, accepted, right, labels])

    by_block = tuple(part.reshape(roots.size, *part.shape[2:]) for part in parts)
    return summed_in_chunks(sums, head, by_block, chunk_count(roots.size, steps * len(target_rows), steps))
