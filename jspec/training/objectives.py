"""What a step minimises, for each way in which a head is trained."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from jspec.common.pytrees import Record, pick
from jspec.training import blocks
from jspec.training.losses import Loss, Prediction
from jspec.training.packing import Rows, anchor_mask
from jspec.training.unroll import label_mask, predict, step_losses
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
    logit_cap: float | None = None  # The target's, if it soft-caps its logits.

    def capped(self, target: Prediction) -> Prediction:
        cap = self.logit_cap
        return target if cap is None else target.replace(logits=cap * jnp.tanh(target.logits / cap))


class Pass(Record):
    """Some of a step's rows, with what the target makes of them."""

    rows: Rows
    taps: Float[Array, "B T F"]
    hidden: Float[Array, "B T H"]
    columns: Int[Array, "B T"]  # Each token's column in the head's logits, or -1.
    luck: Float[Array, "B T"]  # Uniform draws. They come with the rows, so that the mesh does not change them.


def loss_weights(objective: Objective, head: Any, all_rows: Rows) -> Float[Array, "#steps"]:
    """What each depth's summed loss is multiplied by, in the loss of a step that has `all_rows`."""
    if head.trains_on == "blocks":
        labels = blocks.label_counts(all_rows, objective.unroll, _blocks_per_row(objective, all_rows))
        return 1 / jnp.maximum((labels * head.slot_weights()).sum(), 1)
    decay = objective.unroll_decay ** jnp.arange(objective.unroll)
    return decay / decay.sum() / jnp.maximum(label_mask(all_rows, objective.unroll).sum(axis=(1, 2)), 1)


def sums_on_anchors(objective: Objective, head: Any, one: Pass, target_rows: Array) -> Float[Array, "3 steps"]:
    """At each depth: the summed loss, the labels that the head has right, and all labels.

    The head is trained through its `predict`, from every place where it would draft a supervised token.
    """
    steps, rows = objective.unroll, one.rows
    places = jnp.argsort(~anchor_mask(rows.supervised, steps), axis=1, stable=True)[:, : objective.queries]
    outputs = predict(head, rows, one.taps, steps, places, objective.kernel, objective.remat)
    mask = pick(label_mask(rows, steps).transpose(1, 2, 0), places).transpose(2, 0, 1)
    following = pick(jnp.roll(one.columns, -1, axis=1), places)

    def loss(draft: Prediction, target: Prediction) -> Array:
        return objective.loss(draft, objective.capped(target))

    return step_losses(head, loss, outputs, mask, pick(one.hidden, places), target_rows, following)


def sums_on_blocks(objective: Objective, head: Any, one: Pass, target_rows: Array) -> Float[Array, "3 steps"]:
    """The same for a block head, on blocks whose roots are drawn at random."""
    roots = blocks.draw_roots(one.rows, _blocks_per_row(objective, one.rows), one.luck)

    def states(head: Any) -> Array:
        return blocks.block_states(head, one.rows, one.taps, roots, objective.kernel)

    found = (jax.checkpoint(states) if objective.remat else states)(head)
    return blocks.block_losses(
        head, objective.loss, one.rows, roots, found, one.columns, one.hidden, target_rows, objective.capped
    )


def _blocks_per_row(objective: Objective, rows: Rows) -> int:
    return min(objective.anchors, objective.queries or rows.tokens.shape[1])
