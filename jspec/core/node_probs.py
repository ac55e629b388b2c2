"""The target's distribution after each node of a tree, as a verifier is given it."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.common.pytrees import Record, static
from jspec.core.sampling import any_row, argmax, distribution, draw, penalise
from jspec.core.sequences import NO_TOKEN, Sequences
from jspec.core.tree import Tree


class NodeProbs(Record):
    """The `target_probs` that a verifier is given. Called with a node, it computes the target's distribution [V] after
    that node, under the request's settings. At temperature 0 that is a point mass, so read `logits` for more.
    """

    row: Sequences
    """The row's `tokens` [S] so far, their `length`, and its `sampling` settings."""
    tree: Tree
    """The row's tree."""
    logits: Float[Array, "N V"]
    """[N, V], the target's own logits after each node, before any penalty or temperature."""
    most_children: int | None = static(None)
    """The tree's width."""
    hidden: Float[Array, "N H"] | None = None
    """[N, H], the target's last hidden state at each node, after its final norm."""

    def __call__(self, node: Array) -> Float[Array, "V"]:
        """[V], the distribution after `node`."""
        row, tree = self.row, self.tree
        context = jnp.concatenate([row.tokens, jnp.where(tree.ancestors()[node], tree.tokens, NO_TOKEN)])
        return distribution(penalise(self.logits[node], context, row.sampling), row.sampling)

    @jax.named_scope("if_sampled")
    def draw(self, key: Array, position: Array, node: Array) -> Int[Array, ""]:
        """`jspec.draw` with this `key` and `position` after `node`. It is cheaper while every row is greedy."""
        sampling = self.row.sampling
        return lax.cond(
            any_row((sampling.temperature > 0) | (sampling.repetition_penalty != 1)),
            lambda: draw(key, position, self(node)),
            lambda: argmax(self.logits[node]),
        )
