"""What a step minimises, for each way in which a head is trained."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from jspec.common.pytrees import Record, pick
from jspec.training import blocks
from jspec.training.losses import Loss, Prediction, expected_length, survival, with_offsets
from jspec.training.own_trees import OwnTree, rivals_by_level
from jspec.training.packing import Rows, anchor_mask
from jspec.training.unroll import by_anchor, label_mask, predict, step_measures
from pallas_kernels.back_ends import Kernel

# At each depth: the tokens' summed loss, the drafts accepted so far down by a loss that counts those, the labels that
# the head has right, and all labels.
Sums = Float[Array, "4 steps"]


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
    target_temperature: float | None = None
    own_tree: OwnTree | None = None

    def taught(self, target: Prediction) -> Prediction:
        """What a loss is shown of the target."""
        cap = self.logit_cap
        logits = target.logits if cap is None else cap * jnp.tanh(target.logits / cap)
        return target.replace(logits=logits / self.target_temperature if self.target_temperature else logits)


class Pass(Record):
    """Some of a step's rows, with what the target makes of them."""

    rows: Rows
    taps: Float[Array, "B T F"]
    hidden: Float[Array, "B T H"]
    columns: Int[Array, "B T"]  # Each token's column in the head's logits, or -1.
    luck: Float[Array, "B T"]  # Uniform draws. They come with the rows, so that the mesh does not change them.


def loss_weights(objective: Objective, head: Any, all_rows: Rows) -> Float[Array, "2 steps"]:
    """What the first two rows of the `Sums` are multiplied by, in the loss of a step that has `all_rows`."""
    if head.trains_on == "blocks":
        labels = blocks.label_counts(all_rows, objective.unroll, _blocks_per_row(objective, all_rows))
        of_tokens = jnp.ones(objective.unroll) / jnp.maximum((labels * head.slot_weights()).sum(), 1)
    else:
        labels, decay = (
            label_mask(all_rows, objective.unroll).sum(axis=(1, 2)),
            objective.unroll_decay ** jnp.arange(objective.unroll),
        )
        of_tokens = decay / decay.sum() / jnp.maximum(labels, 1)
    return jnp.stack([of_tokens, jnp.full(objective.unroll, -1 / jnp.maximum(labels[0], 1))])


def sums_on_anchors(objective: Objective, head: Any, one: Pass, target_rows: Array, offsets: Array | None) -> Sums:
    """For a head that is trained through its `predict`, from every place where it would draft a supervised token."""
    steps, rows, tree = objective.unroll, one.rows, objective.own_tree
    places = jnp.argsort(~anchor_mask(rows.supervised, steps), axis=1, stable=True)[:, : objective.queries]
    outputs = predict(head, rows, one.taps, steps, places, objective.kernel, objective.remat)
    mask = pick(label_mask(rows, steps).transpose(1, 2, 0), places).transpose(2, 0, 1)
    following = pick(jnp.roll(one.columns, -1, axis=1), places)

    def measure(draft: Prediction, target: Prediction) -> Array:
        is_best = target.logits == target.logits.max(axis=-1, keepdims=True)
        is_right = jnp.where(is_best, draft.logits, -jnp.inf).max(axis=-1) == draft.logits.max(axis=-1)
        of_tree = tree.against_siblings(draft, target) if tree else ()
        loss = objective.loss(with_offsets(draft, offsets), objective.taught(target))
        return jnp.stack([loss, is_right, *of_tree], dtype=jnp.float32)

    losses, right, *of_tree = step_measures(head, measure, outputs, pick(one.hidden, places), target_rows, following)
    accepted = jnp.zeros(steps)
    if objective.loss is expected_length:
        losses, accepted = jnp.zeros_like(losses), survival(by_anchor(losses), by_anchor(mask))
    if tree:
        log_probs, leads = map(by_anchor, of_tree)
        if tree.nodes:
            first, labels = by_anchor(outputs[:1])[0], by_anchor(jnp.broadcast_to(following, mask.shape))
            rivals = rivals_by_level(head, rows, one.taps, places, first, labels, tree.width, objective.kernel)
            leads = jnp.minimum(leads, tree.against_rivals(log_probs, rivals))
        accepted += survival(jax.nn.sigmoid(leads), by_anchor(mask))
    losses, right, labels = jnp.where(mask, jnp.stack([losses, right, mask]), 0).sum(axis=(2, 3))
    return jnp.stack([losses, accepted, right, labels])


def sums_on_blocks(objective: Objective, head: Any, one: Pass, target_rows: Array, offsets: Array | None) -> Sums:
    """For a block head, on blocks whose roots are drawn at random."""
    roots = blocks.draw_roots(one.rows, _blocks_per_row(objective, one.rows), one.luck)

    def states(head: Any) -> Array:
        return blocks.block_states(head, one.rows, one.taps, roots, objective.kernel)

    found = (jax.checkpoint(states) if objective.remat else states)(head)
    return blocks.block_losses(
        head, objective.loss, one.rows, roots, found, one.columns, one.hidden, target_rows, objective.taught, offsets
    )


def _blocks_per_row(objective: Objective, rows: Rows) -> int:
    return min(objective.anchors, objective.queries or rows.tokens.shape[1])
