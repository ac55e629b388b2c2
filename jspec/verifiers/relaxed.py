"""Relaxed greedy acceptance. It is lossy: it keeps guesses that the target would not have chosen."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jspec.common.errors import require
from jspec.core.node_probs import NodeProbs
from jspec.core.protocols import Verifier
from jspec.core.tree import Tree
from jspec.verifiers.longest_path import longest_path


@dataclass(frozen=True)
class RelaxedConfig:
    ratio: float = 0.3
    """Accept a token that has at least this share of the likeliest token's probability. 1 is greedy decoding."""
    rank: int | None = None
    """It must also be among this many likeliest tokens."""

    def __post_init__(self) -> None:
        require(0 < self.ratio <= 1, f"ratio must be above 0 and at most 1, not {self.ratio}.")
        require(self.rank is None or self.rank >= 1, f"rank must be at least 1, not {self.rank}.")


class Relaxed(Verifier):
    """Judges guesses by the target's raw logits, at any temperature. The token after them follows the settings."""

    lossless = False

    def __init__(self, config: RelaxedConfig | None = None):
        self.config = config or RelaxedConfig()

    def verify(self, key: Array, position: Array, tree: Tree, target_probs: NodeProbs) -> tuple[Array, Array]:
        def close_children(node: Array) -> Array:
            log_probs = target_probs.log_probs(node)
            guessed = log_probs[tree.tokens]
            passes = tree.children(node) & (guessed >= log_probs.max() + math.log(self.config.ratio))
            if self.config.rank is not None:
                passes &= guessed >= jax.lax.top_k(log_probs, min(self.config.rank, len(log_probs)))[0][-1]
            return jnp.where(passes, guessed, -jnp.inf)

        node = longest_path(tree, close_children, target_probs.control_flow)
        return node, target_probs.draw(key, position + tree.depths()[node] + 1, node)
