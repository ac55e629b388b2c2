"""Training on the head's own trees: keep the corpus's next tokens in the tree that the head itself would draft.

The target has run only on the corpus's text, so it gives no distribution after any other token. But one thing is known
of every node off that text: it is not accepted. So such nodes are only rivals, which a true node must outscore.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.common.half_width import as_stored
from jspec.common.pytrees import pick
from jspec.heads.head import Head
from jspec.training.chunks import chunk_count, mapped_in_chunks
from jspec.training.losses import Prediction, label_log_probs
from jspec.training.packing import Rows
from jspec.training.unroll import UnrolledAttention, context_of
from pallas_kernels.back_ends import Kernel
from pallas_kernels.top_k.reference import top, top_log_probs

_NEVER = -1e4  # For minus infinity, which has no difference from itself.


@dataclass(frozen=True)
class OwnTree:
    width: int
    nodes: int | None  # With None, every node fits, so a true node's only rivals are its siblings.

    def against_siblings(self, draft: Prediction, target: Prediction) -> Float[Array, "2 T"]:
        """The true token's log-probability, and its lead over the sibling that it must pass to be within the width."""
        assert target.label is not None
        is_true = jnp.arange(draft.logits.shape[-1]) == target.label[:, None]
        best, columns = top(lax.stop_gradient(jnp.where(is_true, -jnp.inf, draft.logits)), self.width)
        rival = jnp.where(best[:, -1] > -jnp.inf, pick(draft.logits, columns[:, -1]), _NEVER)
        lead = jnp.where(target.label >= 0, pick(draft.logits, target.label) - rival, _NEVER)
        return jnp.stack([jnp.maximum(label_log_probs(draft, target), _NEVER), lead])

    def against_rivals(
        self, log_probs: Float[Array, "steps B Q"], rivals: list[Float[Array, "B Q R"]]
    ) -> Float[Array, "steps B Q"]:
        """Each true node's lead over the rival that would take its place in the tree, or its parent's in the beam."""
        assert self.nodes is not None
        scores, best = jnp.cumsum(log_probs, axis=0), top(jnp.concatenate(rivals, axis=-1), self.nodes)[0]
        leads = []
        for step, score in enumerate(scores):
            room = self.nodes - 2 - step  # For rivals, beside the root and the true nodes down to this one.
            lead = score - jnp.maximum(best[..., room], _NEVER) if room >= 0 else jnp.full_like(score, _NEVER)
            if step:
                last_expanded = top(rivals[step - 1], self.width)[0][..., -1]
                lead = jnp.minimum(lead, scores[step - 1] - jnp.maximum(last_expanded, _NEVER))
            leads.append(lead)
        return jnp.stack(leads)


def rivals_by_level(
    head: Head, rows: Rows, features: Array, places: Int[Array, "B Q"], hidden: Float[Array, "B Q H"],
    labels: Int[Array, "steps B Q"], width: int, kernel: Kernel,
) -> list[Float[Array, "B Q R"]]:  # fmt: skip
    """Grow a beam from each anchor as the drafter would, from the `hidden` state of its first step. For each level, the
    scores of its candidates, with minus infinity for the one on the path of the columns in `labels`.
    """
    head, features, hidden = lax.stop_gradient((as_stored(head), features, hidden))
    (batch, anchors), history = places.shape, context_of(head, rows, head.fuse(features), kernel)
    scores, is_true, rivals = jnp.zeros((batch, anchors, 1)), jnp.ones((batch, anchors, 1), bool), []

    def likeliest(head: Head, hidden: Array) -> tuple[Array, Array]:
        return top_log_probs(head.logits(hidden), width)

    for step, label in enumerate(labels):
        nodes, beam = hidden.reshape(-1, hidden.shape[-1]), scores.shape[-1]
        found = mapped_in_chunks(likeliest, head, (nodes,), chunk_count(len(nodes), len(head.token_ids())))
        log_probs, columns = (array.reshape(batch, anchors, beam * width) for array in found)
        scores = jnp.repeat(scores, width, axis=-1) + log_probs
        is_true = jnp.repeat(is_true, width, axis=-1) & (columns == label[..., None])
        rivals.append(jnp.where(is_true, -jnp.inf, scores))
        if step == len(labels) - 1:
            break
        scores, kept = top(scores, width)
        is_true, columns = (jnp.take_along_axis(array, kept, axis=-1) for array in (is_true, columns))
        parents = (beam * jnp.arange(anchors)[:, None] + kept // width).reshape(batch, -1)
        history = {
            layer: [context, *((pick(keys, parents), pick(values, parents)) for keys, values in later)]
            for layer, (context, *later) in history.items()
        }
        attend = UnrolledAttention(rows, kernel, jnp.repeat(places, width, axis=1), history)
        positions = jnp.repeat(pick(rows.positions, places), width, axis=1) + step + 1
        hidden = head(head.token_ids()[columns.reshape(batch, -1)], pick(hidden, parents), positions, attend)
        history = attend.history
    return rivals
