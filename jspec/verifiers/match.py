"""Draw the target's own token, and descend while it is a child."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jspec.protocols import TargetProbs, Verifier
from jspec.sampling import draw
from jspec.tree import Tree


class Match(Verifier):
    """Exact for any tree, and the best exact rule for one whose children were not sampled."""

    same_text = True

    def token_after(self, node: Array, key: Array, position: Array, target_probs: TargetProbs) -> Array:
        return draw(key, position, target_probs(node))

    def verify(self, key: Array, position: Array, tree: Tree, target_probs: TargetProbs) -> tuple[Array, Array]:
        depths = tree.depths()

        def visit(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            node = carry[0]
            token = self.token_after(node, key, position + depths[node] + 1, target_probs)
            matches = tree.children(node) & (tree.tokens == token)
            return jnp.where(matches.any(), matches.argmax(), node), token, matches.any()

        node, token, _ = lax.while_loop(lambda carry: carry[2], visit, (jnp.int32(0), jnp.int32(0), jnp.bool_(True)))
        return node, token
