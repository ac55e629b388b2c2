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
    """One row's distribution after a node, computed only when a verifier asks for it."""

    row: Sequences
    tree: Tree
    logits: Float[Array, "N V"]
    most_children: int | None = static(None)

    def __call__(self, node: Array) -> Float[Array, "V"]:
        row, tree = self.row, self.tree
        context = jnp.concatenate([row.tokens, jnp.where(tree.ancestors()[node], tree.tokens, NO_TOKEN)])
        return distribution(penalise(self.logits[node], context, row.sampling), row.sampling)

    @jax.named_scope("if_sampled")
    def draw(self, key: Array, position: Array, node: Array) -> Int[Array, ""]:
        """`draw(key, position, self(node))`, with no distribution built while every row is plainly greedy."""
        sampling = self.row.sampling
        return lax.cond(
            any_row((sampling.temperature > 0) | (sampling.repetition_penalty != 1)),
            lambda: draw(key, position, self(node)),
            lambda: argmax(self.logits[node]),
        )
