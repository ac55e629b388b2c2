"""Block verification (arXiv 2403.10444): judge a chain as a whole, not token by token."""

import jax.numpy as jnp
from jaxtyping import Array

from jspec.core.control_flow import by_node, while_loop
from jspec.core.protocols import TargetProbs, Verifier
from jspec.core.sampling import draw, uniform
from jspec.core.tree import Tree
from jspec.verifiers.rejection import drawn_from


class Block(Verifier):
    """Every prefix gets a test of its own, and the longest that passes is kept."""

    lossless = True
    samples_children = True
    chains_only = True

    def verify(self, key: Array, position: Array, tree: Tree, target_probs: TargetProbs) -> tuple[Array, Array]:
        # The node to test, the weight of its prefix, the last node that passed, and that node's residual.
        Carry = tuple[Array, Array, Array, Array, Array]
        target_probs = by_node(target_probs, tree)

        def test_prefix(carry: Carry) -> Carry:
            node, weight, probs, kept, kept_residual = carry
            children = tree.children(node)
            child, has_child = children.argmax(), children.any()
            draft_probs = jnp.where(has_child, drawn_from(tree, child, len(probs)), 0)
            left = jnp.maximum(weight * probs - draft_probs, 0)
            passes = uniform(key, position, node) * (left.sum() + (1 - weight)) < left.sum()
            token = tree.tokens[child]
            weight = jnp.where(has_child, jnp.minimum(1, weight * probs[token] / draft_probs[token]), 0)
            return (
                child,
                weight,
                target_probs(child),
                jnp.where(passes, node, kept),
                jnp.where(passes, left, kept_residual),
            )

        root = jnp.int32(0)
        probs = target_probs(root)
        start = root, jnp.float32(1), probs, root, probs
        *_, node, left = while_loop(lambda carry: carry[1] > 0, test_prefix, start, tree.size)
        return node, draw(key, position + tree.depths()[node] + 1, left)
