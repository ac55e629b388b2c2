"""Lead a drafter along known text, to learn how it ranks each true token."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jspec.common.pytrees import pick
from jspec.core.coupling import Noise
from jspec.core.tree import Tree, TreeShape
from jspec.drafters.growth.choices import Choices, Expand, Frontier

UNSAYABLE = -1  # The rank of a token that is not among the drafter's choices.


class Followed(Tree):
    """The true text as a chain."""

    ranks: Int[Array, "B P"] | None = None  # Of each token below the root, from 0.


def chain_to_follow(like: TreeShape) -> TreeShape:
    """A chain as deep as `like`. It is marked as sampled, so that a drafter gives all its choices."""
    return TreeShape(like.levels, 1, like.levels + 1, sampled=True, coupled=like.coupled)


def follow(
    truth: Int[Array, "B P"], noise: Noise | None, root: Array, first: Choices, expand: Expand, carry: Any
) -> tuple[Tree, Any]:
    """What `grow` does in a diagnosis: expand the true tokens, whatever the drafter prefers."""
    truth, levels = jnp.maximum(truth, 0), truth.shape[1]
    chain = Tree.chain(jnp.concatenate([root[:, None], truth], axis=1))
    if first.log_probs.shape[-1] == 1:  # This drafter has cut its choices to the width itself.
        return chain, carry

    def find(choices: Choices, level: Array) -> tuple[Array, Array]:
        """The true token's column among the choices, and its rank."""
        log_probs = jnp.nan_to_num(choices.log_probs, nan=-jnp.inf, neginf=-jnp.inf)
        tokens = jnp.broadcast_to(choices.tokens, log_probs.shape)
        if noise:
            log_probs = jax.vmap(partial(Noise.add_to_log_probs, depth=level + 1))(noise, log_probs, tokens)
        log_probs, is_true = log_probs[:, 0], tokens[:, 0] == truth[:, level, None]
        of_truth = jnp.where(is_true, log_probs, -jnp.inf)
        column = of_truth.argmax(axis=1, keepdims=True)
        own = pick(of_truth, column)
        ahead = (log_probs > own) | ((log_probs == own) & (jnp.arange(log_probs.shape[1]) < column))
        return column, jnp.where(own[:, 0] > -jnp.inf, ahead.sum(axis=1), UNSAYABLE)

    def descend(above: tuple[Array, Any], level: Array) -> tuple[tuple[Array, Any], Array]:
        column, carry = above
        mask = jnp.broadcast_to(jnp.arange(levels - 1) < level, (len(root), 1, levels - 1))
        frontier = Frontier(truth[:, level - 1, None], jnp.zeros_like(column), column, level, level - 1, mask)
        choices, carry = expand(carry, frontier)
        column, rank = find(choices, level)
        return (column, carry), rank

    column, rank = find(first, jnp.int32(0))
    ranks = rank[:, None]
    if levels > 1:
        (_, carry), lower = lax.scan(descend, (column, carry), jnp.arange(1, levels))
        ranks = jnp.concatenate([ranks, lower.T], axis=1)
    return Followed(chain.tokens, chain.parents, chain.valid, chain.scores, ranks=ranks), carry
