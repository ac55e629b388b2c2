"""Any two drafters as one: their trees are joined, and the likeliest nodes fill one budget."""

from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jspec.cache.spec import StateSpec
from jspec.common.pytrees import as_pytree, pick
from jspec.core.context import DraftContext
from jspec.core.growth import Growth
from jspec.core.protocols import Commit, Drafter, Taps, check_method, default_depth_of, select_taps
from jspec.core.sequences import NO_TOKEN
from jspec.core.tree import Tree, TreeShape
from jspec.drafters.growth import Beam
from jspec.drafters.growth.choices import Choices, Frontier
from jspec.drafters.growth.levels import grow
from jspec.models.target import Target


class MergedDrafter(Drafter):
    """Joins two drafters' trees, and keeps the likeliest nodes of both. Their scores must be log chances of
    acceptance.

    Args:
        first: A drafter.
        second: Another.
    """

    growth: Growth | None = Beam()
    draws_children = False  # The merge drops nodes by their scores, which sampled children would not allow.

    def __init__(self, first: Drafter, second: Drafter):
        for part in (first, second):
            check_method(part, Drafter)
        self.first, self.second = as_pytree(first), as_pytree(second)
        self.taps: Taps = tuple(dict.fromkeys([*first.taps, *second.taps]))
        # A block head brings its own default rule and its limit.
        if rules := [part.growth for part in self.parts if part.growth and type(part.growth) is not Beam]:
            self.growth = rules[0]
        if limits := [part.max_depth for part in self.parts if part.max_depth]:
            self.max_depth = min(limits)

    @property
    def default_depth(self) -> int:  # type: ignore[override]
        """The lower of the two drafters', since both draft every level. A block head drafts its whole block."""
        return self.max_depth or min(map(default_depth_of, self.parts))

    @property
    def reads_layers(self) -> tuple[int, ...]:  # type: ignore[override]
        """The first drafter's, and then the second's."""
        return (*self.first.reads_layers, *self.second.reads_layers)

    @property
    def shared_tokens(self) -> int | None:  # type: ignore[override]
        """The larger of the two drafters', since there is one store."""
        return max((part.shared_tokens for part in self.parts if part.shared_tokens), default=None)

    @property
    def parts(self) -> tuple[Drafter, Drafter]:
        """The two drafters."""
        return self.first, self.second

    def describe(self) -> dict[str, Any]:
        return {"first": self.first, "second": self.second}

    def check(self, target: Target) -> None:
        for part in self.parts:
            part.check(target)

    def training_prompts(self) -> set[str]:
        return set().union(*(part.training_prompts() for part in self.parts))

    def with_growth(self, growth: Growth) -> Self:
        changed = super().with_growth(growth)
        changed.first, changed.second = (part.with_growth(growth) if part.growth else part for part in self.parts)
        return changed

    def can_couple(self) -> bool:
        return any(part.can_couple() for part in self.parts)

    def is_chunk_invariant(self) -> bool:
        return super().is_chunk_invariant() and all(part.is_chunk_invariant() for part in self.parts)

    def trees_nest(self, shape: TreeShape) -> bool:
        return False  # A path's score depends on whether both parts had room for it.

    def init(self, spec: StateSpec) -> tuple[Any, ...]:
        return tuple(part.init(spec) for part in self.parts)

    def observe(self, state: tuple[Any, ...], commit: Commit) -> tuple[Any, ...]:
        return tuple(
            part.observe(own, commit.replace(features=select_taps(commit.features, self.taps, tuple(part.taps))))
            for part, own in zip(self.parts, state, strict=True)
        )

    def propose(self, key: Array, state: tuple[Any, ...], shape: TreeShape, context: DraftContext) -> tuple[Tree, Any]:
        shape = replace(shape, sampled=False)
        keys = jax.vmap(jax.random.split, out_axes=1)(key)
        context, split = DraftContext.of(context), len(self.first.reads_layers)
        own = [
            context.replace(target_layers=context.target_layers[part]) for part in (slice(split), slice(split, None))
        ]
        first, first_state = self.first.propose(keys[0], state[0], shape, own[0])
        second, second_state = self.second.propose(keys[1], state[1], shape, own[1])
        joined = jax.vmap(lambda a, b: join(a, b, shape.levels))(first, second)

        def choices(nodes: Array) -> Choices:
            is_child = joined.valid[:, None] & (joined.parents[:, None] == nodes[..., None])
            log_probs = jnp.where(is_child, joined.scores[:, None] - pick(joined.scores, nodes)[..., None], -jnp.inf)
            return Choices(log_probs, jnp.broadcast_to(joined.tokens[:, None], log_probs.shape))

        def expand(carry: None, frontier: Frontier) -> tuple[Choices, None]:
            return choices(frontier.columns), None

        root, of_root = joined.tokens[:, 0], choices(jnp.zeros_like(joined.tokens[:, :1]))
        once = replace(shape, coupled=False)  # The parts' scores have the noise in them already.
        tree, _ = grow(key, once, context, root, of_root, expand, None, growth=self.growth)
        return tree, (first_state, second_state)


def join(first: Tree, second: Tree, depth: int) -> Tree:
    """One row's two trees as one. A path that both propose appears once, with both chances combined."""

    def paths(tree: Tree) -> Array:
        nodes = jax.vmap(lambda node: tree.path_to(node, depth + 1))(jnp.arange(tree.size))
        return jnp.where(jnp.arange(depth + 1) <= tree.depths()[:, None], tree.tokens[nodes], NO_TOKEN)[:, 1:]

    twins = (paths(second)[:, None] == paths(first)).all(axis=-1) & second.valid[:, None] & first.valid
    has_twin = twins.any(axis=1)
    new_index = jnp.where(has_twin, twins.argmax(axis=1), first.size + jnp.arange(second.size))
    # The chance that either is right, as if they erred independently.
    chance, other = jnp.exp(first.scores), jnp.where(twins, jnp.exp(second.scores)[:, None], 0).max(axis=0)
    combined = jnp.where(other > 0, jnp.log(chance + other - chance * other), first.scores)
    return Tree(
        tokens=jnp.concatenate([first.tokens, second.tokens]),
        parents=jnp.concatenate([first.parents, new_index[jnp.maximum(second.parents, 0)]]),
        valid=jnp.concatenate([first.valid, second.valid & ~has_twin]),
        scores=jnp.concatenate([combined, second.scores]),
    )
