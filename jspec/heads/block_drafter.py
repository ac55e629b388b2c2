"""Drafting with a block head: one pass gives every level of the tree."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jspec.cache.attention import CachedAttention, causal_mask
from jspec.cache.keys_values import KVCache
from jspec.cache.spec import StateSpec
from jspec.common.errors import require
from jspec.common.pytrees import Record
from jspec.core.context import DraftContext
from jspec.core.growth import Growth
from jspec.core.protocols import Commit, Drafter
from jspec.core.tree import Tree, TreeShape
from jspec.drafters.growth.best_first import BestFirst
from jspec.drafters.growth.choices import Choices, Frontier, choices_from
from jspec.drafters.growth.levels import checked_confidence, grow

if TYPE_CHECKING:
    from jspec.heads.block import BlockHead

Chooser = Callable[[Array | int, Array], Choices]


class BlockState(Record):
    cache: KVCache  # Slot i is made from the target's features at position i alone.
    root: Int[Array, "B"]


class _BlockAttention(CachedAttention):
    """Within the block, each layer is causal or not, as the head says."""

    def __init__(self, cache: KVCache, head: "BlockHead"):
        self.cache, self.head = cache, head

    def __call__(self, layer: int, queries: Array, keys: Array, values: Array, sinks: Array | None = None) -> Array:
        self.mask = causal_mask(*keys.shape[:2]) | (not self.head.is_causal(layer))
        return super().__call__(layer, queries, keys, values, sinks)


class BlockDrafter(Drafter):
    """Drafts with a DFlash head (arXiv:2602.06036) or a DSpark head (arXiv:2607.05147).

    In a DSpark tree, each node's children get that node's own Markov correction.

    Args:
        head: From `train` or `load_head`.
        min_confidence: Draft no further level once every new path is less likely than this.
        confidence_threshold: Give a node no children if the confidence head rates them below this.
    """

    growth: Growth | None = BestFirst()

    def __init__(
        self, head: "BlockHead", min_confidence: float | None = None, confidence_threshold: float | None = None
    ):
        require(confidence_threshold is None or head.confidence_head, "confidence_threshold needs a confidence head.")
        self.head, self.taps, self.max_depth = head, tuple(head.taps), head.predicted_tokens
        self.min_confidence = checked_confidence(min_confidence)
        self.confidence_threshold = checked_confidence(confidence_threshold, "confidence_threshold")

    def describe(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("head", "min_confidence", "confidence_threshold")}

    def init(self, spec: StateSpec) -> BlockState:
        return BlockState(self.head.empty_cache(spec), jnp.zeros(spec.batch, jnp.int32))

    def observe(self, state: BlockState, commit: Commit) -> BlockState:
        positions = state.cache.length[:, None] + jnp.arange(commit.tokens.shape[1])
        cache = state.cache.written(self.head.context(commit.features, positions))
        return BlockState(cache.advance(commit.count), commit.next_token)

    def states(self, state: BlockState) -> tuple[Float[Array, "B P H"], KVCache]:
        """From the drafter's `state`: the hidden state [B, P, H] that predicts each token after the root, and the
        cache with the block in its scratch.
        """
        attend = _BlockAttention(state.cache, self.head)
        return self.head.block(state.root, state.cache.length, attend), attend.cache

    def chooser(
        self, hidden: Float[Array, "B P H"], shape: TreeShape, cache: KVCache, context: DraftContext
    ) -> Chooser:
        """A function from a level and its parents' tokens [B, W] to their `Choices`. It is made once a round, from
        the `hidden` states and the `cache` that `states` gives. `shape` and `context` are `propose`'s.
        """
        head, logits = self.head, self.head.logits(hidden)

        def choices_at(logits: Array, depth: Array | int) -> Choices:
            return choices_from(logits, head.token_ids(), shape, cache, context, depth)

        # Without a Markov head, all nodes of a level have the same choices, so all levels' are found at once.
        shared = None if head.markov_head else choices_at(logits, 1 + jnp.arange(shape.levels))

        def choices(level: Array | int, parents: Int[Array, "B W"]) -> Choices:
            def for_each_parent(by_level: Array) -> Array:
                return jnp.broadcast_to(by_level[:, level, None], (*parents.shape, by_level.shape[-1]))

            if shared is None:
                found = choices_at(for_each_parent(logits) + head.correction(parents), level + 1)
            else:
                found = jax.tree.map(lambda array: for_each_parent(array) if array.ndim == 3 else array, shared)
            if self.confidence_threshold:
                is_sure = jax.nn.sigmoid(head.confidence(for_each_parent(hidden), parents)) >= self.confidence_threshold
                found = found.replace(log_probs=jnp.where(is_sure[..., None], found.log_probs, -jnp.inf))
            return found

        return choices

    def propose(
        self, key: Array, state: BlockState, shape: TreeShape, context: DraftContext
    ) -> tuple[Tree, BlockState]:
        hidden, cache = self.states(state)
        choices = self.chooser(hidden[:, : shape.levels], shape, cache, context)

        def expand(carry: None, frontier: Frontier) -> tuple[Choices, None]:
            return choices(frontier.depth, frontier.tokens), None

        tree, _ = grow(
            key, shape, context, state.root, choices(0, state.root[:, None]), expand, None,
            vocab_size=self.head.target_sizes[1], min_confidence=self.min_confidence, growth=self.growth,
        )  # fmt: skip
        return tree, state.replace(cache=cache)
