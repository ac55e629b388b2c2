"""Draw the target's own token, and descend while it is a child."""

from jaxtyping import Array

from jspec.core.control_flow import descend
from jspec.core.node_probs import NodeProbs
from jspec.core.protocols import Verifier
from jspec.core.tree import Tree


class Match(Verifier):
    """Exact for any tree, and the best exact rule for children that were not sampled (SpecInfer calls it naive
    sampling; arXiv:2305.09781).
    """

    lossless = True
    same_text = True

    def token_after(self, node: Array, key: Array, position: Array, target_probs: NodeProbs) -> Array:
        return target_probs.draw(key, position, node)

    def verify(self, key: Array, position: Array, tree: Tree, target_probs: NodeProbs) -> tuple[Array, Array]:
        depths = tree.depths()

        def visit(node: Array) -> tuple[Array, Array]:
            token = self.token_after(node, key, position + depths[node] + 1, target_probs)
            return (tree.children(node) & (tree.tokens == token)).argmax(), token

        return descend(tree, visit, target_probs.control_flow)
