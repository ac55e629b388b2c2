"""Drafting with Gemma 4's assistant."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jspec.cache.spec import StateSpec
from jspec.common.pytrees import Record, pick
from jspec.core.context import DraftContext
from jspec.core.growth import Growth
from jspec.core.protocols import FINAL_TAP, Commit, Drafter
from jspec.core.tree import Tree, TreeShape
from jspec.drafters.growth import Beam
from jspec.drafters.growth.choices import Choices, Frontier, choices_from
from jspec.drafters.growth.levels import checked_confidence, grow

if TYPE_CHECKING:
    from jspec.heads.assistant import Assistant


class AssistantState(Record):
    hidden: Float[Array, "B H"]  # The target's, at the token before the root.
    root: Int[Array, "B"]


class AssistantDrafter(Drafter):
    """It has no cache and no prefill. No guess attends to another, so a tree needs no mask."""

    growth: Growth | None = Beam()
    taps = (FINAL_TAP,)

    def __init__(self, head: "Assistant", min_confidence: float | None = None):
        self.head, self.min_confidence = head, checked_confidence(min_confidence)
        self.reads_layers = head.reads_layers

    def describe(self) -> dict[str, Any]:
        return {"head": self.head, "min_confidence": self.min_confidence}

    def init(self, spec: StateSpec) -> AssistantState:
        hidden = jnp.zeros((spec.batch, self.head.target_sizes[0]), self.head.dtype)
        return AssistantState(hidden, jnp.zeros(spec.batch, jnp.int32))

    def observe(self, state: AssistantState, commit: Commit) -> AssistantState:
        return AssistantState(commit.last(commit.features, state.hidden), commit.next_token)

    def propose(
        self, key: Array, state: AssistantState, shape: TreeShape, context: DraftContext
    ) -> tuple[Tree, AssistantState]:
        head, views = self.head, dict(zip(self.reads_layers, context.target_layers, strict=True))
        views = {layer: view.within(*head.reach) if head.reach else view for layer, view in views.items()}
        # vLLM and SGLang rotate every query to the last final token's position, and transformers to the root's.
        position = context.target_layers[0].length[:, None] - 1

        def attend(layer: int, queries: Array, *_: Any) -> Array:
            return views[layer].attend(queries)

        def step(tokens: Array, hidden: Array, depth: Array | int) -> tuple[Choices, Array]:
            hidden = head(tokens, hidden, jnp.broadcast_to(position, tokens.shape), attend)  # type: ignore[arg-type]
            return self._choices(hidden, shape, context, depth), hidden

        def expand(hidden: Array, frontier: Frontier) -> tuple[Choices, Array]:
            return step(frontier.tokens, pick(hidden, frontier.parents), frontier.depth + 1)

        first, hidden = step(state.root[:, None], head.fuse(state.hidden[:, None]), 1)
        tree, _ = grow(
            key, shape, context, state.root, first, expand, jnp.repeat(hidden, shape.width, axis=1),
            vocab_size=head.target_sizes[1], min_confidence=self.min_confidence, growth=self.growth,
        )  # fmt: skip
        return tree, state

    def _choices(self, hidden: Array, shape: TreeShape, context: DraftContext, depth: Array | int) -> Choices:
        head, everything = self.head, self.head.token_ids()
        logits, ids = head.clustered_logits(hidden) if head.config.clusters else (head.logits(hidden), everything)
        if head.config.banned:
            logits = jnp.where(jnp.isin(ids, jnp.array(head.config.banned)), -jnp.inf, logits)
        if head.config.clusters:
            if not shape.sampled and ids.shape[-1] >= shape.most_children:
                return Choices(jax.nn.log_softmax(logits), ids)
            # Children are drawn from one list of tokens, which all nodes share.
            none = jnp.full((*ids.shape[:-1], len(everything)), -jnp.inf)
            logits = jnp.put_along_axis(none, ids, logits, axis=-1, inplace=False)
        return choices_from(logits, everything, shape, context.target_layers[0].cache, context, depth)
