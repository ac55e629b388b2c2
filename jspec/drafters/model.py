"""Drafting with a small standalone model that has the target's tokenizer."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jspec.cache.attention import CachedAttention, causal_mask
from jspec.cache.spec import StateSpec
from jspec.common.errors import require
from jspec.common.pytrees import Record, pick
from jspec.core.context import DraftContext
from jspec.core.growth import Growth
from jspec.core.packing import Packing
from jspec.core.protocols import Commit, Drafter
from jspec.core.tree import Tree, TreeShape
from jspec.drafters.growth import Beam
from jspec.drafters.growth.choices import Choices, Frontier, choices_from
from jspec.drafters.growth.levels import checked_confidence, grow
from jspec.models.loading import load_target
from jspec.models.model import Model
from jspec.models.target import Target


class NeuralState(Record):
    """The state of a drafter that runs a network one token at a time."""

    cache: Any
    hidden: Float[Array, "B H"]  # The state that predicts the root's children.
    root: Int[Array, "B"]

    @classmethod
    def empty(cls, cache: Any, hidden_size: int, dtype: Any) -> "NeuralState":
        return cls(cache, jnp.zeros((len(cache.length), hidden_size), dtype), jnp.zeros_like(cache.length))

    def after(self, commit: Commit, cache: Any, hidden: Float[Array, "B H"]) -> "NeuralState":
        return NeuralState(cache, jnp.where(commit.count[:, None] > 0, hidden, self.hidden), commit.next_token)


class ModelDrafter(Drafter):
    """Drafts with a small language model (Leviathan et al., 2023, arXiv:2211.17192; Chen et al., 2023,
    arXiv:2302.01318).

    Its cache holds the root as well, so the pass that observes also drafts the first level.

    Args:
        model: The small model, from `load_target`. Its token ids must mean what the target's do.
        target: The model that it drafts for.
        min_confidence: Draft no further level once every new path is less likely than this.
    """

    growth: Growth | None = Beam()

    def __init__(self, model: Model, target: Target, min_confidence: float | None = None):
        ours, theirs = model.origin.tokenizer, target.origin.tokenizer
        require(
            ours.agrees_with(theirs) if ours and theirs else model.vocab_size == target.vocab_size,
            f"The draft model {model.origin.name} and the target {target.origin.name} have different tokenizers. "
            "Choose a draft model from the target's family.",
        )
        self.model, self.vocab_size, self.min_confidence = model, target.vocab_size, checked_confidence(min_confidence)

    def describe(self) -> dict[str, Any]:
        return {"model": self.model.architecture(), "min_confidence": self.min_confidence}

    def trees_nest(self, shape: TreeShape) -> bool:
        # A coupled tree keeps its drawn path, whatever that scores.
        return super().trees_nest(shape) and not shape.coupled

    def init(self, spec: StateSpec) -> NeuralState:
        return NeuralState.empty(self.model.init_cache(spec), self.model.hidden_size, self.model.dtype)

    def observe(self, state: NeuralState, commit: Commit) -> NeuralState:
        # The cache has the old root already, so only what follows it is run. A prompt's first token has had no turn
        # as a root, so it is put in front.
        is_new, following = (state.cache.length == 0) & (commit.count > 0), commit.following()
        with_first = jnp.concatenate([commit.tokens[:, :1], following], axis=1)
        tokens, count = jnp.where(is_new[:, None], with_first, jnp.roll(with_first, -1, axis=1)), commit.count + is_new
        positions = state.cache.length[:, None] + jnp.arange(tokens.shape[1])
        packed = commit.packed and commit.packed + len(count)
        packing = Packing.of_counts(count, tokens.shape[1], packed, state.cache.mesh)
        hidden, _, cache = self.model.run_packed(packing, tokens, positions, causal_mask(*tokens.shape), state.cache)
        return state.after(commit, cache.advance(count), pick(hidden, jnp.maximum(count - 1, 0)))

    def propose(
        self, key: Array, state: NeuralState, shape: TreeShape, context: DraftContext
    ) -> tuple[Tree, NeuralState]:
        shared = min(self.vocab_size, self.model.vocab_size)  # Past this there is only padding.

        def choices(hidden: Array, depth: Array | int) -> Choices:
            logits = self.model.logits(hidden)[..., :shared]
            return choices_from(logits, jnp.arange(shared), shape, state.cache, context, depth)

        def expand(cache: Any, frontier: Frontier) -> tuple[Choices, Any]:
            attend = CachedAttention(cache, frontier.mask, frontier.offset)
            positions = jnp.broadcast_to(cache.length[:, None] + frontier.depth - 1, frontier.tokens.shape)
            return choices(self.model.forward(frontier.tokens, positions, attend)[0], frontier.depth + 1), attend.cache

        roomy = state.cache.with_scratch((shape.levels - 1) * shape.width)
        tree, cache = grow(
            key, shape, context, state.root, choices(state.hidden[:, None], 1), expand, roomy,
            vocab_size=self.vocab_size, min_confidence=self.min_confidence, growth=self.growth, keep_drawn_path=True,
        )  # fmt: skip
        return tree, state.replace(cache=cache.with_scratch(0))


@dataclass(frozen=True)
class ModelConfig:
    draft: str | None = None
    """The small model: a folder or a Hugging Face name."""
    min_confidence: float | None = None
    """Draft no further level once every new path is less likely than this."""


def load_model_drafter(config: ModelConfig, target: Target) -> ModelDrafter:
    require(config.draft, "The drafter 'model' needs a small model. Name one with --draft.")
    return ModelDrafter(load_target(str(config.draft), dtype=target.dtype.name), target, config.min_confidence)
