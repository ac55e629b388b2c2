"""What a drafter and `grow` hand each other."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jaxtyping import Array, Bool, Float, Int

from jspec.cache.keys_values import KVCache
from jspec.common.pytrees import Record, static
from jspec.common.sharding import per_shard
from jspec.core.context import DraftContext
from jspec.core.coupling import Depth, Noise
from jspec.core.tree import TreeShape
from pallas_kernels.top_k import top_log_probs


class Choices(Record):
    """The C possible children of each of W nodes. For the root, W is 1, and for a frontier it is `shape.width`."""

    log_probs: Float[Array, "B W C"]
    """The log of each choice's probability, given the node. Minus infinity rules a choice out."""
    tokens: Int[Array, "C"] | Int[Array, "B W C"]
    """The target's id for each choice. A verifier that samples children needs the first form, which all nodes share."""
    ranked: bool = static(False)
    """Whether they are the `width` likeliest already, in order."""
    coupled: bool = static(False)
    """Whether they have the target's noise in them already. Otherwise `grow` adds it to those of a coupled tree."""


class Frontier(Record):
    """The W nodes that are to be expanded next, where W is `shape.width`."""

    tokens: Int[Array, "B W"]
    """Their token ids."""
    parents: Int[Array, "B W"]
    """Their parents' places in the frontier before. The root's place is 0."""
    columns: Int[Array, "B W"]
    """Which of its parent's choices each one was."""
    depth: Int[Array, ""]
    """Their depth, as a traced value: 1 for the root's children."""
    offset: Int[Array, ""]
    """For `CachedAttention`: the first of the W scratch slots that this level writes."""
    mask: Bool[Array, "B W scratch"]
    """For `CachedAttention`: the scratch slots that hold each node and its ancestors."""


Expand = Callable[[Any, Frontier], tuple[Choices, Any]]


def choices_from(
    logits: Float[Array, "B W C"], tokens: Int[Array, "C"], shape: TreeShape, cache: KVCache,
    context: DraftContext, depth: Depth,
) -> Choices:  # fmt: skip
    """A network's choices of tokens at `depth`. Unless they are to be sampled, the best are taken in one pass, by
    `cache`'s back end.
    """
    if shape.sampled:
        return Choices(jax.nn.log_softmax(logits), tokens)
    noise = DraftContext.of(context).noise if shape.coupled else None

    def best(logits: Array, noise: Noise | None) -> tuple[Array, Array]:
        if noise:
            logits = jax.vmap(partial(Noise.add_to_logits, tokens=tokens, depth=depth))(noise, logits)
        return top_log_probs(logits, shape.most_children, cache.kernel)

    log_probs, columns = per_shard(best, cache.mesh, (None, None), (None, None))(logits, noise)
    return Choices(log_probs, tokens[columns], ranked=True, coupled=noise is not None)
