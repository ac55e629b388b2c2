"""Grow a tree level by level: expand the nodes that a rule ranks highest, then keep the best of all levels."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.common.errors import require
from jspec.common.pytrees import Record, pick, take_rows
from jspec.core.context import DraftContext
from jspec.core.control_flow import ControlFlow, repeat
from jspec.core.coupling import Noise
from jspec.core.growth import Candidates, Growth
from jspec.core.sampling import Sampling, distribution, only_if
from jspec.core.tree import Tree, TreeShape
from jspec.drafters.growth.beam import Beam
from jspec.drafters.growth.choices import Choices, Expand, Frontier
from jspec.drafters.growth.following import follow
from pallas_kernels.top_k import top


class _Level(Record):
    """The K children of each of the W nodes of one frontier, parent by parent."""

    tokens: Int[Array, "B WK"]
    columns: Int[Array, "B WK"]
    scores: Float[Array, "B WK"]
    priorities: Float[Array, "B WK"]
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
    growth: Growth | None = None,
    keep_drawn_path: bool = False,
) -> tuple[Tree, Any]:
    """Grow a tree for each row, inside a drafter's `propose`. The default rule is EAGLE-2's (arXiv:2406.16858).

    Args:
        key: [B, 2], as `propose` was given it.
        shape: As `propose` was given it.
        sampling: The `context` that `propose` was given.
        root: [B], each row's newest token.
        first: The root's choices, with `log_probs` [B, 1, C].
        expand: `expand(carry, frontier)` returns the `Choices` of a `Frontier`, with `log_probs` [B, width, C], and
            the next carry. It is called for each further level, under `jit`.
        carry: Any pytree that `expand` passes on to itself, such as a cache, or None. Its shapes must not change.
        vocab_size: The target's. A verifier that samples children needs it.
        min_confidence: A row stops growing once its likeliest new path is less likely than this.
        growth: The rule. Pass the drafter's own `growth`, so that users can choose another.
        keep_drawn_path: In a coupled tree that grows by score, always keep the path that the drafter itself would
            sample. A drafter that is the target is then accepted to the full depth. A weak one is better off without.

    Returns:
        The tree, and the last carry.
    """
    context = DraftContext.of(sampling)
    sampling, form, noise = context.sampling, context.control_flow, context.noise if shape.coupled else None
    if context.truth is not None:
        return follow(context.truth, noise, root, first, expand, carry)
    batch, width, fan, depth = len(root), shape.width, shape.most_children, shape.levels
    rule = growth or Beam()
    # Unless the rule is blind to what was drawn, it may not drop sampled children, so each level gets a budget.
    has_budgets = shape.sampled and not rule.ignores_tokens
    budgets = jnp.array(level_budgets(shape) if has_budgets else [width * fan] * depth)
    by_budget = sampling.temperature > 0 if has_budgets else False  # A greedy row draws nothing, and needs none.
    keeps_path = keep_drawn_path and noise is not None and rule.is_by_score

    def children(
        index: Array, choices: Choices, parent_scores: Array, parent_priorities: Array, expanded: Array
    ) -> _Level:
        log_probs = jnp.nan_to_num(choices.log_probs, nan=-jnp.inf, neginf=-jnp.inf)
        needs_noise = noise is not None and not choices.coupled
        is_ranked = choices.ranked and not needs_noise
        if shape.sampled:
            keys = jax.vmap(lambda row: jax.random.fold_in(row, index))(key)
            draw = jax.vmap(partial(_draw_children, budget=budgets[index], width=fan, form=form))
            scores, columns, draft_probs = draw(keys, log_probs, parent_scores, sampling)
        else:
            if noise and needs_noise:
                ids = jnp.broadcast_to(choices.tokens, log_probs.shape)
                log_probs = jax.vmap(partial(Noise.add_to_log_probs, depth=index + 1))(noise, log_probs, ids)
            in_order = log_probs[..., :fan], jnp.broadcast_to(jnp.arange(fan), (*log_probs.shape[:2], fan))
            best, columns = in_order if is_ranked else top(log_probs, fan)
            scores, draft_probs = parent_scores[..., None] + jnp.minimum(best, 0), None
        tokens = jnp.broadcast_to(choices.tokens, log_probs.shape)
        tokens = tokens[..., :fan] if is_ranked else jnp.take_along_axis(tokens, columns, axis=-1)
        tokens, columns, scores = (array.reshape(batch, -1) for array in (tokens, columns, scores))
        of_parents = [jnp.repeat(array, fan, axis=1) for array in (parent_scores, parent_priorities)]
        priorities = _priorities(rule, shape, index + 1, tokens, scores, *of_parents)
        if keeps_path:  # The root has the priority 0, which no score passes, and each first child inherits it.
            is_drawn = (of_parents[1] == 0) & (jnp.arange(scores.shape[1]) % fan == 0) & (scores > -jnp.inf)
            priorities = jnp.where(is_drawn & (sampling.temperature[:, None] > 0), 0, priorities)
        return _Level(tokens, columns, scores, priorities, expanded, draft_probs)

    def best_of(level: _Level) -> tuple[Array, Array, Array]:
        """The scores, priorities and places of the nodes to expand."""
        priorities, places = top(level.priorities, width)
        are_scores = rule.is_by_score and not keeps_path
        scores = priorities if are_scores else jnp.where(priorities > -jnp.inf, pick(level.scores, places), -jnp.inf)
        if min_confidence is not None:
            confident = scores.max(axis=1, keepdims=True) >= jnp.log(min_confidence)
            scores = jnp.where(confident, scores, -jnp.inf)
        return scores, priorities, places

    def descend(above: tuple[_Level, Array, Any], index: Array) -> tuple[tuple[_Level, Array, Any], _Level]:
        level, mask, carry = above
        scores, priorities, places = best_of(level)
        parents, offset = places // fan, (index - 1) * width
        mask = pick(mask, parents) | (jnp.arange(mask.shape[-1]) == offset + jnp.arange(width)[:, None])
        frontier = Frontier(pick(level.tokens, places), parents, pick(level.columns, places), index, offset, mask)
        choices, carry = expand(carry, frontier)
        level = children(index, choices, scores, priorities, 1 + (index - 1) * width * fan + places)
        return (level, mask, carry), level

    def worth_descending(loop: tuple[Array, Any, _Level]) -> Array:
        index, (level, *_), levels = loop
        scores, priorities, _ = best_of(level)
        # A child ranks after its parent, so it is of no use once the tree is full of nodes that are at least as good.
        has_room = by_budget | ((levels.priorities >= priorities[:, :1]).sum(axis=(0, 2)) < shape.nodes - 1)
        return (index < depth) & ((scores > -jnp.inf).any(axis=1) & has_room).any()

    def descend_and_store(loop: tuple[Array, Any, _Level]) -> tuple[Array, Any, _Level]:
        index, above, levels = loop
        above, level = descend(above, index)
        return index + 1, above, jax.tree.map(lambda stack, new: stack.at[index].set(new), levels, level)

    # The root's children are padded to a full level, so that every level has one shape.
    zeros = jnp.zeros((batch, 1))
    of_root = children(jnp.int32(0), first, zeros, zeros, zeros.astype(jnp.int32))
    levels = jax.tree.map(lambda array: _in_first_place(array, depth, width), of_root)
    above = take_rows(levels, 0), jnp.zeros((batch, width, (depth - 1) * width), bool), carry
    if depth > 1 and form == "unrolled":
        above, lower = repeat(descend, above, 1, depth, form)
        levels = jax.tree.map(lambda stack, rest: jnp.concatenate([stack[:1], rest]), levels, lower)
    elif depth > 1:
        _, above, levels = lax.while_loop(worth_descending, descend_and_store, (jnp.int32(1), above, levels))
    return _keep_best(root, levels, shape, by_budget, first.tokens, vocab_size), above[2]


def _priorities(
    rule: Growth, shape: TreeShape, depth: Array, tokens: Array, scores: Array, parent_scores: Array, of_parents: Array
) -> Array:
    """The rule's priorities, made safe: an empty place has none, and no child's is above its parent's."""
    if rule.is_by_score:  # Scores have both properties already.
        return scores
    is_real = scores > -jnp.inf
    ranks = jnp.broadcast_to(jnp.arange(scores.shape[1]) % shape.most_children, scores.shape)
    log_probs = jnp.where(is_real, scores - parent_scores, -jnp.inf)
    asked = jnp.asarray(rule.priority(Candidates(tokens, scores, log_probs, ranks, of_parents, depth), shape))
    require(asked.shape == scores.shape, f"The growth rule gave priorities of shape {asked.shape}, not {scores.shape}.")
    capped = jnp.where(depth == 1, asked, jnp.minimum(asked, of_parents))
    return jnp.where(is_real & ~jnp.isnan(asked), capped, -jnp.inf).astype(jnp.float32)


def checked_confidence(floor: float | None, name: str = "min_confidence") -> float | None:
    require(floor is None or 0 <= floor < 1, f"{name} must be at least 0 and below 1, not {floor}.")
    return floor


def _in_first_place(array: Array, depth: int, width: int) -> Array:
    """Room for `depth` levels of `width` parents, empty but for the root's entry."""
    empty = -jnp.inf if array.ndim == 2 and array.dtype == jnp.float32 else 0
    room = jnp.full((depth, len(array), array.shape[1] * width, *array.shape[2:]), empty, array.dtype)
    return room.at[0, :, : array.shape[1]].set(array)


def level_budgets(shape: TreeShape) -> list[int]:
    """The nodes that each level of a sampled tree may hold: as even as fits, upper levels first."""
    budgets = [0] * shape.levels
    for _ in range(shape.nodes - 1):
        for level in range(shape.levels):
            parents = min(budgets[level - 1], shape.width) if level else 1
            if sum(budgets) < shape.nodes - 1 and budgets[level] < parents * shape.most_children:
                budgets[level] += 1
    return budgets


def _draw_children(
    key: Array, log_probs: Float[Array, "W C"], scores: Float[Array, "W"], sampling: Sampling, budget: Array,
    width: int, form: ControlFlow,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """One row's children for one level, drawn without replacement.

    Slots go to the parents whose ranked probabilities promise most, and only then are tokens drawn.
    Dropping a child because of what was drawn would bias the output.
    """
    # A greedy row takes all its best tokens instead, as under `match`. Any rule judges those exactly against a point
    # mass.
    sampled = sampling.temperature > 0
    under_settings = jax.vmap(lambda row: distribution(row, sampling, form))
    probs = only_if("sampled", sampled, lambda _: under_settings(log_probs), jnp.exp(log_probs))
    log_probs = jnp.where(sampled, jnp.log(jnp.nan_to_num(probs)), log_probs)
    promise = (scores[:, None] + top(log_probs, width)[0]).ravel()
    allotted = (~sampled | (jnp.argsort(jnp.argsort(-promise)) < budget)) & (promise > -jnp.inf)
    noisy = only_if("sampled", sampled, lambda values: values + jax.random.gumbel(key, values.shape), log_probs)
    columns = top(noisy, width)[1]
    drawn = scores[:, None] + jnp.minimum(jnp.take_along_axis(log_probs, columns, axis=-1), 0)
    return jnp.where(allotted.reshape(drawn.shape), drawn, -jnp.inf), columns, probs


def _keep_best(
    root: Array, levels: _Level, shape: TreeShape, by_budget: Array | bool, token_ids: Array, vocab_size: int
) -> Tree:
    """The best `shape.nodes` candidates, in their order. A row that grew `by_budget` has no more than that."""
    batch = len(root)
    pool = jax.tree.map(lambda array: array.swapaxes(0, 1).reshape(batch, -1, *array.shape[3:]), levels)

    def with_root(value: Array | float, rest: Array) -> Array:
        return jnp.concatenate([jnp.full(batch, value, rest.dtype)[:, None], rest], axis=1)

    priorities = with_root(jnp.inf, jnp.where(jnp.reshape(by_budget, (-1, 1)), pool.scores, pool.priorities))
    # A child never outranks its parent, and a tie goes to the earlier candidate, so no orphan is kept.
    kept = jnp.sort(jnp.argsort(-priorities, axis=1, stable=True)[:, : shape.nodes], axis=1)
    valid = pick(priorities, kept) > -jnp.inf
    scores = jnp.where(valid, pick(with_root(0.0, pool.scores), kept), -jnp.inf)
    parents = pick(with_root(0, jnp.repeat(pool.expanded, shape.most_children, axis=1)), kept)
    parents = jnp.where(valid, jnp.argmax(parents[..., None] == kept[:, None], axis=-1), 0).at[:, 0].set(-1)
    draft_probs = None
    if pool.draft_probs is not None:
        probs = pick(pool.draft_probs, jnp.argmax(kept[..., None] == pool.expanded[:, None], axis=-1))
        draft_probs = jnp.zeros((batch, shape.nodes, vocab_size)).at[..., token_ids].set(probs, unique_indices=True)
    return Tree(pick(with_root(root, pool.tokens), kept), parents, valid, scores, draft_probs)
