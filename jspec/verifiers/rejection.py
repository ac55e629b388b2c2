"""Recursive rejection over children sampled without replacement (Sequoia, arXiv 2402.12374)."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jspec.protocols import TargetProbs, Verifier
from jspec.sampling import draw, uniform
from jspec.tree import Tree


def drawn_from(tree: Tree, child: Array, vocab_size: int) -> Float[Array, "V"]:
    """The distribution that `child` was drawn from, given its elder siblings.

    A child that was not sampled is a point mass.
    """
    point_mass = jax.nn.one_hot(tree.tokens[child], vocab_size)
    if tree.draft_probs is None:
        return point_mass
    parent = tree.parents[child]
    elders = tree.children(parent) & (jnp.arange(tree.size) < child)
    left = tree.draft_probs[parent].at[jnp.where(elders, tree.tokens, vocab_size)].set(0, mode="drop")
    draft_probs = left / left.sum()
    return jnp.where(draft_probs[tree.tokens[child]] > 0, draft_probs, point_mass)


def residual(target_probs: Float[Array, "V"], draft_probs: Float[Array, "V"]) -> Float[Array, "V"]:
    """What is left of the target after a rejection."""
    left = jnp.maximum(target_probs - draft_probs, 0)
    # Nothing is left only if the two are equal, when a rejection can come from rounding alone.
    return jnp.where(left.sum() > 0, left / left.sum(), target_probs)


class Rejection(Verifier):
    samples_children = True

    def verify(self, key: Array, position: Array, tree: Tree, target_probs: TargetProbs) -> tuple[Array, Array]:
        Carry = tuple[Array, Array, Array]  # The accepted node, its untried children, and its residual.

        def try_child(carry: Carry) -> Carry:
            node, untried, probs = carry
            child = untried.argmax()
            token, draft_probs = tree.tokens[child], drawn_from(tree, child, len(probs))
            return lax.cond(
                uniform(key, position, child) * draft_probs[token] < probs[token],
                lambda: (child, tree.children(child), target_probs(child)),
                lambda: (node, untried.at[child].set(False), residual(probs, draft_probs)),
            )

        root = jnp.int32(0)
        start = root, tree.children(root), target_probs(root)
        node, _, probs = lax.while_loop(lambda carry: carry[1].any(), try_child, start)
        return node, draw(key, position + tree.depths()[node] + 1, probs)
