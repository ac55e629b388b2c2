"""Plain decoding that keeps the target's features, for recordings and for training."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jspec.build import plain
from jspec.cache.spec import StateSpec
from jspec.common.pytrees import Record, static
from jspec.core.protocols import Commit, Taps
from jspec.core.sampling import Sampling
from jspec.core.tree import Tree, TreeShape
from jspec.decode import Decoder, State
from jspec.engine.config import EngineConfig
from jspec.engine.engine import Engine
from jspec.engine.requests import Request


class _Recorder(Record):
    """A drafter that proposes nothing, and keeps every feature that it observes."""

    taps: Taps = static()
    features: int = static()
    dtype: Any = static()

    def init(self, spec: StateSpec) -> tuple[Array, Array]:
        return jnp.zeros((spec.batch, spec.slots, self.features), self.dtype), jnp.zeros(spec.batch, jnp.int32)

    def observe(self, state: tuple[Array, Array], commit: Commit) -> tuple[Array, Array]:
        write = jax.vmap(lambda rows, start, new: rows.at[start + jnp.arange(len(new))].set(new, mode="drop"))
        return write(*state, commit.features), state[1] + commit.count

    def propose(self, key: Array, state: tuple[Array, Array], shape: TreeShape, sampling: Sampling) -> tuple[Tree, Any]:
        return Tree.chain(jnp.zeros_like(state[1])[:, None]), state


def feature_engine(decoder: Decoder, config: EngineConfig, taps: Taps, shared_prefix: Sequence[int] = ()) -> Engine:
    """It gives a finished request its `features`: a row for every token but the last, which is never run."""

    def keep_features(request: Request, state: State, row: int) -> None:
        request.features = np.asarray(state.drafter[0][row])[: len(request.prompt_ids) + len(request.token_ids) - 1]

    recorder = _Recorder(taps, len(taps) * decoder.target.hidden_size, decoder.target.dtype)
    return Engine(
        plain(decoder).replace(drafter=recorder), config, on_finish=keep_features, shared_prefix=shared_prefix
    )
