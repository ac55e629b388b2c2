"""Drafting with an EAGLE head, or any other `Head`."""

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jaxtyping import Array

from jspec.cache.attention import CachedAttention, causal_mask
from jspec.cache.keys_values import KVCache
from jspec.cache.spec import StateSpec
from jspec.common.pytrees import pick
from jspec.core.context import DraftContext
from jspec.core.growth import Growth
from jspec.core.packing import Packing
from jspec.core.protocols import Commit, Drafter
from jspec.core.tree import DEFAULT_DEPTH, Tree, TreeShape
from jspec.drafters.growth import Beam
from jspec.drafters.growth.choices import Choices, Frontier, choices_from
from jspec.drafters.growth.levels import checked_confidence, grow
from jspec.drafters.model import NeuralState

if TYPE_CHECKING:
    from jspec.heads.head import Head

HEAD_DEPTH = 6  # See experiments/tree_size.toml.
LONG_COMMIT = 16  # Tokens. Prompt chunks and backlogs are this long, and accepted paths seldom are.


class EagleDrafter(Drafter):
    """Drafts with a head that reads one token at a time (EAGLE; Li et al., 2024, arXiv:2401.15077).

    Slot i of the head's cache is made from the target's features at position i and from token i + 1.

    Args:
        head: From `train` or `load_head`.
        min_confidence: Draft no further level once every new path is less likely than this.
    """

    growth: Growth | None = Beam()

    def __init__(self, head: "Head", min_confidence: float | None = None):
        self.head, self.min_confidence = head, checked_confidence(min_confidence)
        self.taps = tuple(head.taps)

    @property
    def default_depth(self) -> int:  # type: ignore[override]
        """6, or 4 for an MTP layer, each of whose levels reads all of the target's output rows."""
        return DEFAULT_DEPTH if self.head.drafter_name == "mtp" else HEAD_DEPTH

    def describe(self) -> dict[str, Any]:
        return {"head": self.head, "min_confidence": self.min_confidence}

    def init(self, spec: StateSpec) -> NeuralState:
        return NeuralState.empty(self.head.empty_cache(spec), self.head.layer_config.hidden_size, self.head.dtype)

    def observe(self, state: NeuralState, commit: Commit) -> NeuralState:
        def run(cache: KVCache, tokens: Array, fused: Array, packing: Packing) -> tuple[Array, KVCache]:
            attend = packing.attend(cache, causal_mask(*tokens.shape))
            positions = cache.length[:, None] + jnp.arange(tokens.shape[1])
            return packing.unpack(self.head(packing.pack(tokens), fused, packing.pack(positions), attend)), attend.cache

        tokens, last = commit.following(), jnp.maximum(commit.count - 1, 0)
        packing = Packing.of_counts(commit.count, tokens.shape[1], commit.packed, state.cache.mesh)
        fused = self.head.fuse(packing.pack(commit.features))
        hidden, cache = run(state.cache, tokens, fused, packing)
        if tokens.shape[1] < LONG_COMMIT:
            return state.after(commit, cache.advance(commit.count), pick(hidden, last))
        # Only the last token's output is needed, so it is run again alone. The first pass is then needed only for
        # its keys and values, and XLA drops its attention and MLP.
        tokens, fused = pick(tokens, last[:, None]), pick(packing.unpack(fused), last[:, None])
        hidden, cache = run(cache.advance(last), tokens, fused, Packing())
        return state.after(commit, cache.advance(commit.count - last), hidden[:, 0])

    def propose(
        self, key: Array, state: NeuralState, shape: TreeShape, context: DraftContext
    ) -> tuple[Tree, NeuralState]:
        head = self.head

        def choices(hidden: Array, depth: Array | int) -> Choices:
            return choices_from(head.logits(hidden), head.token_ids(), shape, state.cache, context, depth)

        def expand(carry: tuple[KVCache, Array], frontier: Frontier) -> tuple[Choices, tuple[KVCache, Array]]:
            cache, hidden = carry
            attend = CachedAttention(cache, frontier.mask, frontier.offset)
            positions = jnp.broadcast_to(cache.length[:, None] + frontier.depth - 1, frontier.tokens.shape)
            hidden = head(frontier.tokens, pick(hidden, frontier.parents), positions, attend)
            return choices(hidden, frontier.depth + 1), (attend.cache, hidden)

        hidden = state.hidden[:, None]
        carry = state.cache, jnp.repeat(hidden, shape.width, axis=1)
        tree, (cache, _) = grow(
            key, shape, context, state.root, choices(hidden, 1), expand, carry,
            vocab_size=head.target_sizes[1], min_confidence=self.min_confidence, growth=self.growth,
        )  # fmt: skip
        return tree, state.replace(cache=cache)
