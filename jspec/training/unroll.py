"""Training-time test: unroll the head on its own outputs, as it will run when it drafts.

At unroll step s, row i reads its previous output and token i + 1 + s, at position i + s. Its label is
the target's distribution at position i + 1 + s, which is over token i + 2 + s.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jspec.models.head import Head
from jspec.models.layers import project
from jspec.training.losses import Loss, Prediction
from jspec.training.packing import Rows
from pallas_kernels.dispatch import precision_for

LOGITS_PER_CHUNK = 1 << 25

History = dict[int, list[tuple[Array, Array]]]  # Each layer's keys and values from each unroll step.


@dataclass
class UnrolledAttention:
    """Causal attention to the keys of step 0 and, under the same softmax, to a row's own later keys.

    With no history it is plain causal attention within each packed sample.
    """

    rows: Rows
    history: History

    def __call__(self, layer: int, queries: Array, keys: Array, values: Array) -> Array:
        self.history = {**self.history, layer: [*self.history.get(layer, []), (keys, values)]}
        (first_keys, first_values), *later = self.history[layer]
        batch, length, kv_heads, size = keys.shape
        grouped = queries.reshape(batch, length, kv_heads, -1, size).transpose(0, 2, 3, 1, 4) * size**-0.5
        precision, samples = precision_for(keys.dtype), self.rows.samples
        visible = jnp.tri(length, dtype=bool) & (samples[:, :, None] == samples[:, None, :])

        scores = jnp.einsum(
            "bhgtd,bshd->bhgts", grouped, first_keys, precision=precision, preferred_element_type=jnp.float32
        )
        scores = jnp.where(visible[:, None, None], scores, -jnp.inf)
        own = [(grouped * _heads_first(keys)).sum(axis=-1, keepdims=True, dtype=jnp.float32) for keys, _ in later]
        peak = lax.stop_gradient(jnp.max(jnp.stack([scores.max(axis=-1, keepdims=True), *own]), axis=0))
        weights, own_weights = jnp.exp(scores - peak), [jnp.exp(score - peak) for score in own]
        mixed = jnp.einsum("bhgts,bshd->bhgtd", weights.astype(values.dtype), first_values, precision=precision)
        mixed += sum(weight * _heads_first(values) for weight, (_, values) in zip(own_weights, later, strict=True))
        mixed /= weights.sum(axis=-1, keepdims=True) + sum(own_weights)
        return mixed.transpose(0, 3, 1, 2, 4).reshape(queries.shape).astype(queries.dtype)


def _heads_first(array: Float[Array, "B T Hkv D"]) -> Float[Array, "B Hkv 1 T D"]:
    return array.swapaxes(1, 2)[:, :, None]


def unroll(head: Head, rows: Rows, features: Array, steps: int, remat: bool = False) -> Float[Array, "steps B T H"]:
    """The head's outputs, each moved to the position of its label."""

    def one_step(head: Head, hidden: Array, history: History, step: int) -> tuple[Array, History]:
        attend = UnrolledAttention(rows, history)
        return head(jnp.roll(rows.tokens, -1 - step, axis=1), hidden, rows.positions + step, attend), attend.history

    run = jax.checkpoint(one_step, static_argnums=3) if remat else one_step
    hidden, history, outputs = head.fuse(features), History(), []
    for step in range(steps):
        hidden, history = run(head, hidden, history, step)
        outputs.append(jnp.roll(hidden, 1 + step, axis=1))
    return jnp.stack(outputs)


def label_mask(rows: Rows, steps: int) -> Bool[Array, "steps B T"]:
    """Labels that count: the token predicted is supervised, and the row that predicts it is in its sample."""
    predicts_supervised = jnp.roll(rows.supervised & (rows.positions > 0), -1, axis=1)
    return predicts_supervised & (rows.positions > jnp.arange(steps)[:, None, None])


def step_losses(
    head: Head,
    loss: Loss,
    outputs: Array,
    mask: Array,
    target_hidden: Array,
    target_rows: Array,
    chunk: int | None = None,
) -> tuple[Float[Array, "steps"], Float[Array, "steps"]]:
    """Each unroll step's summed loss, and its count of labels whose likeliest token the head has right.

    Logits are built for `chunk` tokens at a time, and again in the backward pass, so that none are kept.
    """
    steps, tokens = len(outputs), mask[0].size
    chunk = min(tokens, chunk or max(1, LOGITS_PER_CHUNK // (steps * len(target_rows))))

    def sums(head: Head, outputs: Array, mask: Array, hidden: Array) -> tuple[Array, Array]:
        target = Prediction(project(hidden, target_rows).astype(jnp.float32), hidden)
        drafts = [Prediction(head.logits(output), output) for output in outputs]
        is_best = target.logits == target.logits.max(axis=-1, keepdims=True)
        losses = jnp.stack([loss(draft, target) for draft in drafts])
        right = jnp.stack(
            [jnp.where(is_best, d.logits, -jnp.inf).max(axis=-1) == d.logits.max(axis=-1) for d in drafts]
        )
        return jnp.where(mask, losses, 0).sum(axis=1), (right & mask).sum(axis=1).astype(jnp.float32)

    def chunked(array: Array) -> Array:
        flat = array.reshape(len(array), tokens, *array.shape[3:])
        padded = jnp.pad(flat, [(0, 0), (0, -tokens % chunk)] + [(0, 0)] * (flat.ndim - 2))
        return padded.reshape(len(array), -1, chunk, *array.shape[3:]).swapaxes(0, 1)

    chunks = chunked(outputs), chunked(mask), chunked(target_hidden[None])[:, 0]
    if chunk == tokens:
        return sums(head, *(array[0] for array in chunks))
    losses, right = lax.map(lambda parts: jax.checkpoint(sums)(head, *parts), chunks)
    return losses.sum(axis=0), right.sum(axis=0)
