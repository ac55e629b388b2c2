"""Drafting with an EAGLE head, or any other `Head`."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jspec.cache import CachedAttention, KVCache, StateSpec, causal_mask
from jspec.drafters.grow import Choices, Frontier, checked_confidence, choices_from, grow
from jspec.errors import JspecError
from jspec.models.head import Head
from jspec.models.head_files import load_head
from jspec.models.model import Model
from jspec.models.shipped import head_for
from jspec.protocols import Commit, Drafter
from jspec.pytrees import Record, pick
from jspec.sampling import Sampling
from jspec.tree import Tree, TreeShape

LONG_COMMIT = 16  # Tokens. Prompt chunks and backlogs are this long, and accepted paths seldom are.


class NeuralState(Record):
    cache: KVCache
    hidden: Float[Array, "B H"]  # The state that predicts the root's children.
    root: Int[Array, "B"]

    @classmethod
    def empty(cls, cache: KVCache, hidden_size: int) -> "NeuralState":
        return cls(
            cache, jnp.zeros((len(cache.length), hidden_size), cache.layers[0].dtype), jnp.zeros_like(cache.length)
        )

    def after(self, commit: Commit, cache: KVCache, hidden: Float[Array, "B H"]) -> "NeuralState":
        return NeuralState(cache, jnp.where(commit.count[:, None] > 0, hidden, self.hidden), commit.next_token)


class EagleDrafter(Drafter):
    """Row i of the head's cache holds the target's features at position i with token i + 1."""

    def __init__(self, head: Head, min_confidence: float | None = None):
        self.head, self.min_confidence = head, checked_confidence(min_confidence)
        self.taps = tuple(head.taps)

    def check(self, target: Model) -> None:
        self.head.check_fits(target)

    def describe(self) -> dict[str, Any]:
        return {"head": self.head, "min_confidence": self.min_confidence}

    def training_prompts(self) -> set[str]:
        return set(self.head.notes.get("training_prompts", "").split())

    def init(self, spec: StateSpec) -> NeuralState:
        head, config = self.head, self.head.layer_config
        cache = KVCache.empty(spec, head.cache_layers, config.kv_heads, config.head_size, head.dtype)
        cache = cache.replace(windows=head.windows)
        return NeuralState.empty(cache, config.hidden_size)

    def observe(self, state: NeuralState, commit: Commit) -> NeuralState:
        def run(cache: KVCache, tokens: Array, fused: Array, offset: Array | int) -> tuple[Array, KVCache]:
            attend = CachedAttention(cache.advance(jnp.asarray(offset)), causal_mask(*tokens.shape))
            positions = attend.cache.length[:, None] + jnp.arange(tokens.shape[1])
            return self.head(tokens, fused, positions, attend), attend.cache.replace(length=cache.length)

        tokens, fused, last = commit.following(), self.head.fuse(commit.features), jnp.maximum(commit.count - 1, 0)
        hidden, cache = run(state.cache, tokens, fused, 0)
        hidden = pick(hidden, last)
        if tokens.shape[1] >= LONG_COMMIT:
            # Run the last token again alone. Of the pass above, the compiler then keeps only the keys and values.
            hidden, cache = run(cache, pick(tokens, last[:, None]), pick(fused, last[:, None]), last)
            hidden = hidden[:, 0]
        return state.after(commit, cache.advance(commit.count), hidden)

    def propose(self, key: Array, state: NeuralState, shape: TreeShape, sampling: Sampling) -> tuple[Tree, NeuralState]:
        head = self.head

        def choices(hidden: Array) -> Choices:
            return choices_from(head.logits(hidden), head.token_ids(), shape, state.cache)

        def expand(carry: tuple[KVCache, Array], frontier: Frontier) -> tuple[Choices, tuple[KVCache, Array]]:
            cache, hidden = carry
            attend = CachedAttention(cache, frontier.mask, frontier.offset)
            positions = jnp.broadcast_to(cache.length[:, None] + frontier.depth - 1, frontier.tokens.shape)
            hidden = head(frontier.tokens, pick(hidden, frontier.parents), positions, attend)
            return choices(hidden), (attend.cache, hidden)

        hidden = state.hidden[:, None]
        carry = state.cache, jnp.repeat(hidden, shape.width, axis=1)
        tree, (cache, _) = grow(
            key, shape, sampling, state.root, choices(hidden), expand, carry,
            vocab_size=head.target_sizes[1], min_confidence=self.min_confidence,
        )  # fmt: skip
        return tree, state.replace(cache=cache)


@dataclass(frozen=True)
class EagleConfig:
    draft: str | None = None
    """The head: a folder or a Hugging Face name. The default is the one that ships for the target."""
    arch: str | None = None
    """The architecture of a user's own head, as module:attr."""
    min_confidence: float | None = None
    """Draft no further level once every new path is less likely than this."""


def load_eagle(config: EagleConfig, target: Model) -> EagleDrafter:
    draft = head_for(target) if config.draft is None else config.draft
    if draft is None:
        raise JspecError(f"No head ships for {target.origin.name}. Name one with --draft, or train one: jspec train.")
    return EagleDrafter(load_head(draft, target, arch=config.arch), config.min_confidence)
