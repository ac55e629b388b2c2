"""Recursive rejection over children sampled without replacement (Sequoia, arXiv 2402.12374)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jspec.core.control_flow import descend, while_loop
from jspec.core.node_probs import NodeProbs
from jspec.core.protocols import Verifier
from jspec.core.sampling import draw, uniform
from jspec.core.tree import Tree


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
    lossless = True
    samples_children = True

    def verify(self, key: Array, position: Array, tree: Tree, target_probs: NodeProbs) -> tuple[Array, Array]:
        Carry = tuple[Array, Array, Array]  # The accepted child or 0, the untried children, and the residual.
        most_children, form = target_probs.most_children or tree.size - 1, target_probs.control_flow

        def try_child(carry: Carry) -> Carry:
            _, untried, probs = carry
            child = untried.argmax()
            token, draft_probs = tree.tokens[child], drawn_from(tree, child, len(probs))
            accepted = uniform(key, position, child) * draft_probs[token] < probs[token]
            untried = untried & ~accepted & (jnp.arange(tree.size) != child)
            return jnp.where(accepted, child, 0), untried, residual(probs, draft_probs)

        def visit(node: Array) -> tuple[Array, Array]:
            start = jnp.int32(0), tree.children(node), target_probs(node)
            child, _, left = while_loop(lambda carry: carry[1].any(), try_child, start, most_children, form)
            return child, left

        node, left = descend(tree, visit, form)
        return node, draw(key, position + tree.depths()[node] + 1, left)
