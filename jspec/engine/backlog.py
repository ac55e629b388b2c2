"""Keep a drafter up to date through plain rounds, without running it in each one."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from jspec.cache.spec import StateSpec
from jspec.common.pytrees import Record, static
from jspec.core.context import DraftContext
from jspec.core.protocols import Commit
from jspec.core.tree import PLAIN, Tree, TreeShape
from jspec.decode import Decoder
from jspec.engine.wrapping import Wrapping

BACKLOG = 16  # Tokens per row. The engine catches the drafter up before more are owed.


class BacklogState(Record):
    inner: Any
    owed: Commit


class Backlogged(Wrapping):
    """A drafter that, while `deferring`, proposes nothing and only notes what it should observe."""

    features: int = static()
    dtype: DTypeLike = static()
    deferring: bool = static(False)

    def init(self, spec: StateSpec) -> BacklogState:
        tokens = jnp.zeros((spec.batch, BACKLOG), jnp.int32)
        owed = Commit(tokens, jnp.zeros((*tokens.shape, self.features), self.dtype), tokens[:, 0], tokens[:, 0])
        return BacklogState(self.inner.init(spec), owed)

    def observe(self, state: BacklogState, commit: Commit) -> BacklogState:
        owed = state.owed.replace(next_token=commit.next_token)
        if not self.deferring:
            return BacklogState(self.inner.observe(state.inner, commit), owed)
        note = jax.vmap(lambda rows, at, new: rows.at[at].set(new[0], mode="drop"))
        tokens = note(owed.tokens, owed.count, commit.tokens)
        features = note(owed.features, owed.count, commit.features)
        return state.replace(owed=owed.replace(tokens=tokens, features=features, count=owed.count + commit.count))

    def propose(self, key: Array, state: BacklogState, shape: TreeShape, context: DraftContext) -> tuple[Tree, Any]:
        if self.deferring:
            return Tree.chain(state.owed.next_token[:, None]), state
        tree, inner = self.inner.propose(key, state.inner, shape, context)
        return tree, state.replace(inner=inner)

    def catch_up(self, state: BacklogState) -> BacklogState:
        owed = state.owed
        return BacklogState(self.inner.observe(state.inner, owed), owed.replace(count=jnp.zeros_like(owed.count)))


def for_shapes(decoder: Decoder, shapes: tuple[TreeShape, ...]) -> Decoder:
    """The decoder whose state has room for each of these trees, and a backlog if plain decoding is among several."""
    decoder = decoder.replace(shape=max(decoder.shape, *shapes, key=lambda shape: shape.scratch))
    if PLAIN not in shapes or len(shapes) == 1:
        return decoder
    features = len(decoder.taps) * decoder.target.hidden_size
    return decoder.replace(drafter=Backlogged(decoder.drafter, features, decoder.target.dtype))
