"""Plain decoding: the tree with only a root."""

import jax.numpy as jnp
from jaxtyping import Array

from jspec.cache.spec import StateSpec
from jspec.core.context import DraftContext
from jspec.core.protocols import Commit, Drafter
from jspec.core.tree import Tree, TreeShape


class NoDrafter(Drafter):
    def init(self, spec: StateSpec) -> Array:
        return jnp.zeros(spec.batch, jnp.int32)

    def observe(self, state: Array, commit: Commit) -> Array:
        return commit.next_token

    def propose(self, key: Array, state: Array, shape: TreeShape, context: DraftContext) -> tuple[Tree, Array]:
        return Tree.chain(jnp.tile(state[:, None], shape.nodes), valid=False), state
