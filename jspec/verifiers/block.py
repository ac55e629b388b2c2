"""Block verification (arXiv 2403.10444): judge a chain as a whole, not token by token."""

import jax.numpy as jnp
from jaxtyping import Array

from jspec.core.control_flow import by_node, while_loop
from jspec.core.node_probs import NodeProbs
from jspec.core.protocols import Verifier
from jspec.core.sampling import draw, uniform
from jspec.core.tree import Tree
from jspec.verifiers.rejection import drawn_from


class Block(Verifier):
    """Every prefix gets a test of its own, and the longest that passes is kept."""

    lossless = True
    samples_children = True
    chains_only = True

    def verify(self, key: Array, position: Array, tree: Tree, target_probs: NodeProbs) -> tuple[Array, Array]:
        # The node to test, the weight of its prefix, the last node that passed, and that node's residual.
        Carry = tuple[Array, Array, Array, Array, Array]
        form = target_probs.control_flow
        probs_after = by_node(target_probs, tree, form)

        def test_prefix(carry: Carry) -> Carry:
            node, weight, probs, kept, kept_residual = carry
            children = tree.children(node)
            child, has_child = children.argmax(), children.any()
            draft_probs = jnp.where(has_child, drawn_from(tree, child, len(probs)), 0)
            left = jnp.maximum(weight * probs - draft_probs, 0)
            passes = uniform(key, position, node) * (left.sum() + (1 - weight)) < left.sum()
            token = tree.tokens[child]
            weight = jnp.where(has_child, jnp.minimum(1, weight * probs[token] / draft_probs[token]), 0)
            kept, kept_residual = jnp.where(passes, node, kept), jnp.where(passes, left, kept_residual)
            return child, weight, probs_after(child), kept, kept_residual

        root = jnp.int32(0)
        probs = probs_after(root)
        start = root, jnp.float32(1), probs, root, probs
        *_, node, left = while_loop(lambda carry: carry[1] > 0, test_prefix, start, tree.size, form)
        return node, draw(key, position + tree.depths()[node] + 1, left)
