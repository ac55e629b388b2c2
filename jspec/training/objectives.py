"""What a step minimises, for each way in which a head is trained."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from jspec.common.pytrees import Record, pick
from jspec.training import blocks
from jspec.training.losses import Loss
from jspec.training.packing import Rows, anchor_mask
from jspec.training.unroll import SpanAttention, label_mask, predict, step_losses
from pallas_kernels.back_ends import Kernel


@dataclass(frozen=True)
class Objective:
    optimizer: optax.GradientTransformation
    loss: Loss
    unroll: int
    unroll_decay: float = 0.8
    input_noise: float = 0.0
    accumulate: int = 1
    remat: bool = False
    queries: int | None = None  # The most tokens in a row that `anchor_mask` marks. The default is the whole row.
    kernel: Kernel = "xla"
    anchors: int = 512  # The most blocks in a row.


class Pass(Record):
    """Some of a step's rows, with what the target makes of them."""

    rows: Rows
    taps: Float[Array, "B T F"]
    hidden: Float[Array, "B T H"]
    columns: Int[Array, "B T"]  # Each token's column in the head's logits, or -1.
    target_rows: Float[Array, "C H"]
    key: Array


# A head and a pass give that pass's share of the step's loss, and of its accuracy at each depth.
Measure = Callable[[Any, Pass], tuple[Array, Array]]


def on_anchors(objective: Objective, all_rows: Rows, spans: SpanAttention) -> Measure:
    steps = objective.unroll
    labels = jnp.maximum(label_mask(all_rows, steps).sum(axis=(1, 2)), 1)
    weights = objective.unroll_decay ** jnp.arange(steps)

    def measure(head: Any, one: Pass) -> tuple[Array, Array]:
        rows = one.rows
        places = jnp.argsort(~anchor_mask(rows.supervised, steps), axis=1, stable=True)[:, : objective.queries]
        outputs = predict(head, rows, one.taps, steps, places, spans, objective.remat)
        mask = pick(label_mask(rows, steps).transpose(1, 2, 0), places).transpose(2, 0, 1)
        following = pick(jnp.roll(one.columns, -1, axis=1), places)
        losses, right = step_losses(
            head, objective.loss, outputs, mask, pick(one.hidden, places), one.target_rows, labels=following
        )
        return (losses / labels) @ weights / weights.sum(), right / labels

    return measure


def on_blocks(objective: Objective, all_rows: Rows, spans: SpanAttention) -> Measure:
    anchors = min(objective.anchors, objective.queries or all_rows.tokens.shape[1])
    labels = blocks.label_counts(all_rows, objective.unroll, anchors)

    def measure(head: Any, one: Pass) -> tuple[Array, Array]:
        roots = blocks.draw_roots(one.rows, anchors, jax.random.fold_in(one.key, 1))

        def states(head: Any) -> Array:
            return blocks.block_states(head, one.rows, one.taps, roots, spans)

        found = (jax.checkpoint(states) if objective.remat else states)(head)
        losses, right = blocks.block_losses(
            head, objective.loss, one.rows, roots, found, one.columns, one.hidden, one.target_rows
        )
        return losses.sum() / jnp.maximum(labels @ head.slot_weights(), 1), right / jnp.maximum(labels, 1)

    return measure


MEASURES = {"anchors": on_anchors, "blocks": on_blocks}
