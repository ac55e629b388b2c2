"""Medusa's typical acceptance (arXiv 2401.10774). It is lossy: it changes the output distribution."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jspec.errors import require
from jspec.protocols import TargetProbs, Verifier
from jspec.sampling import draw
from jspec.tree import Tree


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

    def verify(self, key: Array, position: Array, tree: Tree, target_probs: TargetProbs) -> tuple[Array, Array]:
        def visit(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            waiting, likelihood = carry
            node = waiting.argmax()
            probs = target_probs(node)
            bar = jnp.minimum(self.config.epsilon, self.config.delta * jnp.exp(-jax.scipy.special.entr(probs).sum()))
            plausible = tree.children(node) & (probs[tree.tokens] > bar)
            likelihood = jnp.where(plausible, likelihood[node] + jnp.log(probs[tree.tokens]), likelihood)
            return waiting.at[node].set(False) | plausible, likelihood

        is_root = jnp.arange(tree.size) == 0
        start = is_root, jnp.where(is_root, jnp.float32(0), -jnp.inf)
        _, likelihood = lax.while_loop(lambda carry: carry[0].any(), visit, start)
        reached = jnp.where(likelihood > -jnp.inf, tree.depths(), -1)
        node = jnp.where(reached == reached.max(), likelihood, -jnp.inf).argmax()
        return node, draw(key, position + reached[node] + 1, target_probs(node))
