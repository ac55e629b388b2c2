"""Drafting with a small standalone model that has the target's tokenizer."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jspec.cache import CachedAttention, KVCache, StateSpec, causal_mask
from jspec.drafters.eagle import NeuralState
from jspec.drafters.grow import Choices, Frontier, checked_confidence, choices_from, grow
from jspec.errors import require
from jspec.models.loading import load_target
from jspec.models.model import Model
from jspec.protocols import Commit, Drafter
from jspec.pytrees import pick
from jspec.sampling import Sampling
from jspec.tree import Tree, TreeShape


class ModelDrafter(Drafter):
    """Its cache holds the root as well, so the pass that observes also drafts the first level."""

    def __init__(self, model: Model, target: Model, min_confidence: float | None = None):
        ours, theirs = model.origin.tokenizer, target.origin.tokenizer
        require(
            ours.agrees_with(theirs) if ours and theirs else model.vocab_size == target.vocab_size,
            f"The draft model {model.origin.name} and the target {target.origin.name} have different tokenizers. "
            "Choose a draft model from the target's family.",
        )
        self.model, self.vocab_size, self.min_confidence = model, target.vocab_size, checked_confidence(min_confidence)

    def describe(self) -> dict[str, Any]:
        return {"model": self.model.architecture(), "min_confidence": self.min_confidence}

    def init(self, spec: StateSpec) -> NeuralState:
        return NeuralState.empty(self.model.init_cache(spec), self.model.hidden_size)

    def observe(self, state: NeuralState, commit: Commit) -> NeuralState:
        # The commit begins with the old root. Running it again is cheaper than a pass of its own
        # for the first token of a prompt, which has not been seen yet.
        tokens = jnp.concatenate([commit.tokens[:, :1], commit.following()], axis=1)
        cache = state.cache.advance(-jnp.minimum(state.cache.length, 1) * (commit.count > 0))
        positions = cache.length[:, None] + jnp.arange(tokens.shape[1])
        hidden, _, cache = self.model(tokens, positions, causal_mask(*tokens.shape), cache)
        return state.after(commit, cache.advance(commit.count + (commit.count > 0)), pick(hidden, commit.count))

    def propose(self, key: Array, state: NeuralState, shape: TreeShape, sampling: Sampling) -> tuple[Tree, NeuralState]:
        shared = min(self.vocab_size, self.model.vocab_size)  # Past this there is only padding.

        def choices(hidden: Array) -> Choices:
            return choices_from(self.model.logits(hidden)[..., :shared], jnp.arange(shared), shape, state.cache)

        def expand(cache: KVCache, frontier: Frontier) -> tuple[Choices, KVCache]:
            attend = CachedAttention(cache, frontier.mask, frontier.offset)
            positions = jnp.broadcast_to(cache.length[:, None] + frontier.depth - 1, frontier.tokens.shape)
            return choices(self.model.forward(frontier.tokens, positions, attend)[0]), attend.cache

        tree, cache = grow(
            key, shape, sampling, state.root, choices(state.hidden[:, None]), expand, state.cache,
            vocab_size=self.vocab_size, min_confidence=self.min_confidence,
        )  # fmt: skip
        return tree, state.replace(cache=cache)


@dataclass(frozen=True)
class ModelConfig:
    draft: str | None = None
    """The small model: a folder or a Hugging Face name."""
    min_confidence: float | None = None
    """Draft no further level once every new path is less likely than this."""


def load_model_drafter(config: ModelConfig, target: Model) -> ModelDrafter:
    require(config.draft, "The drafter 'model' needs a small model. Name one with --draft.")
    return ModelDrafter(load_target(str(config.draft), dtype=target.dtype.name), target, config.min_confidence)
