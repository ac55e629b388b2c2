"""Medusa's typical acceptance (arXiv 2401.10774). It is lossy: it changes the output distribution."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jspec.common.errors import require
from jspec.core.control_flow import by_node
from jspec.core.node_probs import NodeProbs
from jspec.core.protocols import Verifier
from jspec.core.sampling import draw
from jspec.core.tree import Tree
from jspec.verifiers.longest_path import longest_path


@dataclass(frozen=True)
class TypicalConfig:
    epsilon: float = 0.09
    """A token likelier than this is always accepted."""
    delta: float = 0.3
    """So is one likelier than delta x exp(-entropy)."""

    def __post_init__(self) -> None:
        require(0 < self.epsilon < 1 and self.delta > 0, "epsilon must lie between 0 and 1, and delta above 0.")


class Typical(Verifier):
    """Accepts the longest path of plausible tokens, the likeliest among equals, then samples the target."""

    lossless = False

    def __init__(self, config: TypicalConfig | None = None):
        self.config = config or TypicalConfig()

    def verify(self, key: Array, position: Array, tree: Tree, target_probs: NodeProbs) -> tuple[Array, Array]:
        probs_after = by_node(target_probs, tree, target_probs.control_flow)

        def plausible_children(node: Array) -> Array:
            """Their log-probabilities, with minus infinity at every other node."""
            probs = probs_after(node)
            bar = jnp.minimum(self.config.epsilon, self.config.delta * jnp.exp(-jax.scipy.special.entr(probs).sum()))
            return jnp.where(tree.children(node) & (probs[tree.tokens] > bar), jnp.log(probs[tree.tokens]), -jnp.inf)

        node = longest_path(tree, plausible_children, target_probs.control_flow)
        return node, draw(key, position + tree.depths()[node] + 1, probs_after(node))
