"""Tree growth, shared by all drafters: expand the best frontier level by level, then keep the best nodes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jspec.cache import KVCache
from jspec.control_flow import repeat, unrolled
from jspec.errors import require
from jspec.pytrees import Record, pick, static, take_rows
from jspec.sampling import Sampling, distribution, only_if
from jspec.sharding import per_shard
from jspec.tree import Tree, TreeShape
from pallas_kernels.top_k import top_log_probs
from pallas_kernels.top_k.reference import top


class Choices(Record):
    """The possible children of each frontier node."""

    log_probs: Float[Array, "B W C"]  # Minus infinity rules a choice out.
    tokens: Int[Array, "C"] | Int[Array, "B W C"]  # Sampled growth needs the first, shared form.
    ranked: bool = static(False)  # They are the `width` best already, in order.


def choices_from(logits: Float[Array, "B W C"], tokens: Int[Array, "C"], shape: TreeShape, cache: KVCache) -> Choices:
    """A network's choices. Unless they are to be sampled, the back end of its `cache` takes the best in one pass."""
    if shape.sampled:
        return Choices(jax.nn.log_softmax(logits), tokens)
    best = partial(top_log_probs, count=shape.width, kernel=cache.kernel)
    log_probs, columns = per_shard(best, cache.mesh, (None,), (None, None))(logits)
    return Choices(log_probs, tokens[columns], ranked=True)


class Frontier(Record):
    """The nodes to expand next."""

    tokens: Int[Array, "B W"]
    parents: Int[Array, "B W"]  # Their places in the frontier before; the root's is 0.
    columns: Int[Array, "B W"]  # Which of their parents' choices they were.
    depth: Int[Array, ""]
    offset: Int[Array, ""]  # For a cache: this level takes W scratch slots from here,
    mask: Bool[Array, "B W scratch"]  # and each node sees these.


Expand = Callable[[Any, Frontier], tuple[Choices, Any]]


class _Level(Record):
    """The W x W children of one frontier, parent by parent."""

    tokens: Int[Array, "B WW"]
    columns: Int[Array, "B WW"]
    scores: Float[Array, "B WW"]
    expanded: Int[Array, "B W"]  # The candidate that each frontier node is; 0 is the root.
    draft_probs: Float[Array, "B W C"] | None


def grow(
    key: Array,
    shape: TreeShape,
    sampling: Sampling,
    root: Int[Array, "B"],
    first: Choices,
    expand: Expand,
    carry: Any,
    *,
    vocab_size: int = 0,
    min_confidence: float | None = None,
) -> tuple[Tree, Any]:
    """Grow a tree from the root's choices, `first`, and a function from a frontier to its choices.

    `carry` is threaded through `expand`. Sampled growth needs the target's `vocab_size`. A row stops
    growing when its likeliest new node falls below `min_confidence`. With loops, the work ends when all have.
    """
    batch, width, depth = len(root), shape.width, shape.levels
    budgets = jnp.array(level_budgets(shape))

    def children(index: Array, choices: Choices, scores: Array, expanded: Array) -> _Level:
        log_probs = jnp.nan_to_num(choices.log_probs, nan=-jnp.inf, neginf=-jnp.inf)
        if shape.sampled:
            keys = jax.vmap(lambda row: jax.random.fold_in(row, index))(key)
            draw = jax.vmap(partial(_draw_children, budget=budgets[index], width=width))
            scores, columns, draft_probs = draw(keys, log_probs, scores, sampling)
        else:
            in_order = log_probs, jnp.broadcast_to(jnp.arange(width), (*log_probs.shape[:2], width))
            best, columns = in_order if choices.ranked else top(log_probs, width)
            scores, draft_probs = scores[..., None] + jnp.minimum(best, 0), None
        tokens = jnp.broadcast_to(choices.tokens, log_probs.shape)
        tokens = tokens if choices.ranked else jnp.take_along_axis(tokens, columns, axis=-1)
        flat = [array.reshape(batch, -1) for array in (tokens, columns, scores)]
        return _Level(flat[0], flat[1], flat[2], expanded, draft_probs)

    def best_of(level: _Level) -> tuple[Array, Array]:
        scores, places = top(level.scores, width)
        floor = 0.0 if min_confidence is None else min_confidence
        return jnp.where(scores[:, :1] >= jnp.log(floor), scores, -jnp.inf), places

    def descend(above: tuple[_Level, Array, Any], index: Array) -> tuple[tuple[_Level, Array, Any], _Level]:
        level, mask, carry = above
        scores, places = best_of(level)
        parents, offset = places // width, (index - 1) * width
        mask = pick(mask, parents) | (jnp.arange(mask.shape[-1]) == offset + jnp.arange(width)[:, None])
        frontier = Frontier(pick(level.tokens, places), parents, pick(level.columns, places), index, offset, mask)
        choices, carry = expand(carry, frontier)
        level = children(index, choices, scores, 1 + (index - 1) * width**2 + places)
        return (level, mask, carry), level

    def worth_descending(loop: tuple[Array, Any, _Level]) -> Array:
        index, (level, *_), _ = loop
        return (index < depth) & (best_of(level)[0] > -jnp.inf).any()

    def descend_and_store(loop: tuple[Array, Any, _Level]) -> tuple[Array, Any, _Level]:
        index, above, levels = loop
        above, level = descend(above, index)
        return index + 1, above, jax.tree.map(lambda stack, new: stack.at[index].set(new), levels, level)

    # The root stands first in a frontier of its own, so that every level has one shape.
    of_root = children(jnp.int32(0), first, jnp.zeros((batch, 1)), jnp.zeros((batch, 1), jnp.int32))
    levels = jax.tree.map(lambda array: _in_first_place(array, depth, width), of_root)
    above = take_rows(levels, 0), jnp.zeros((batch, width, (depth - 1) * width), bool), carry
    if depth > 1 and unrolled():
        above, lower = repeat(descend, above, 1, depth)
        levels = jax.tree.map(lambda stack, rest: jnp.concatenate([stack[:1], rest]), levels, lower)
    elif depth > 1:
        _, above, levels = lax.while_loop(worth_descending, descend_and_store, (jnp.int32(1), above, levels))
    return _keep_best(root, levels, shape, first.tokens, vocab_size), above[2]


def checked_confidence(floor: float | None) -> float | None:
    require(floor is None or 0 <= floor < 1, f"min_confidence must be at least 0 and below 1, not {floor}.")
    return floor


def _in_first_place(array: Array, depth: int, width: int) -> Array:
    """Room for `depth` levels of `width` parents, empty but for the root's entry."""
    empty = -jnp.inf if array.ndim == 2 and array.dtype == jnp.float32 else 0
    room = jnp.full((depth, len(array), array.shape[1] * width, *array.shape[2:]), empty, array.dtype)
    return room.at[0, :, : array.shape[1]].set(array)


def level_budgets(shape: TreeShape) -> list[int]:
    """The nodes that each level of a sampled tree may hold: as even as fits, upper levels first."""
    budgets = [0] * shape.levels
    while sum(budgets) < shape.nodes - 1:
        for level in range(shape.levels):
            parents = min(budgets[level - 1], shape.width) if level else 1
            if sum(budgets) < shape.nodes - 1 and budgets[level] < parents * shape.width:
                budgets[level] += 1
    return budgets


def _draw_children(
    key: Array, log_probs: Float[Array, "W C"], scores: Float[Array, "W"], sampling: Sampling, budget: Array, width: int
) -> tuple[Array, Array, Array]:
    """One row's children for one level, drawn without replacement.

    Slots go to the parents whose ranked probabilities promise most, and only then are tokens drawn.
    Dropping a child because of what was drawn would bias the output.
    """
    # A greedy row takes its best tokens instead, which any rule judges exactly against a point mass.
    sampled = sampling.temperature > 0
    probs = only_if(
        "sampled", sampled, lambda _: jax.vmap(lambda row: distribution(row, sampling))(log_probs), jnp.exp(log_probs)
    )
    log_probs = jnp.log(jnp.nan_to_num(probs))
    promise = (scores[:, None] + top(log_probs, width)[0]).ravel()
    allotted = (jnp.argsort(jnp.argsort(-promise)) < budget) & (promise > -jnp.inf)
    noisy = only_if("sampled", sampled, lambda values: values + jax.random.gumbel(key, values.shape), log_probs)
    columns = top(noisy, width)[1]
    drawn = scores[:, None] + jnp.take_along_axis(log_probs, columns, axis=-1)
    return jnp.where(allotted.reshape(drawn.shape), drawn, -jnp.inf), columns, probs


def _keep_best(root: Array, levels: _Level, shape: TreeShape, token_ids: Array, vocab_size: int) -> Tree:
    """The best `shape.nodes` candidates, in their order. A sampled tree has no more than that."""
    batch = len(root)
    pool = jax.tree.map(lambda array: array.swapaxes(0, 1).reshape(batch, -1, *array.shape[3:]), levels)

    def with_root(value: Array | float, rest: Array) -> Array:
        return jnp.concatenate([jnp.full(batch, value, rest.dtype)[:, None], rest], axis=1)

    scores = with_root(0.0, pool.scores)
    # A child never outscores its parent, and a tie goes to the earlier candidate, so no orphan is kept.
    kept = jnp.sort(jnp.argsort(-scores, axis=1, stable=True)[:, : shape.nodes], axis=1)
    scores = pick(scores, kept)
    valid = scores > -jnp.inf
    parents = pick(with_root(0, jnp.repeat(pool.expanded, shape.width, axis=1)), kept)
    parents = jnp.where(valid, jnp.argmax(parents[..., None] == kept[:, None], axis=-1), 0).at[:, 0].set(-1)
    draft_probs = None
    if pool.draft_probs is not None:
        probs = pick(pool.draft_probs, jnp.argmax(kept[..., None] == pool.expanded[:, None], axis=-1))
        draft_probs = jnp.zeros((batch, shape.nodes, vocab_size)).at[..., token_ids].set(probs, unique_indices=True)
    return Tree(pick(with_root(root, pool.tokens), kept), parents, valid, scores, draft_probs)
