"""Plain decoding that keeps the target's features, for recordings and for training."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jspec.cache import StateSpec
from jspec.decode import Decoder
from jspec.engine.config import EngineConfig
from jspec.engine.engine import Engine
from jspec.engine.methods import model_of, plain
from jspec.engine.requests import Request
from jspec.protocols import Commit, Taps
from jspec.pytrees import Record, static
from jspec.sampling import Sampling
from jspec.tree import Tree, TreeShape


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


class FeatureEngine(Engine):
    """Gives a finished request its `features`: a row for every token but the last, which is never run."""

    def __init__(self, decoder: Decoder, config: EngineConfig, taps: Taps):
        target = model_of(decoder)
        recorder = _Recorder(taps, len(taps) * target.hidden_size, target.dtype)
        super().__init__(plain(decoder).replace(drafter=recorder), config)

    def _retire(self, request: Request) -> None:
        if request in self._slots:
            features = np.asarray(self.regain_memory().state.drafter[0][self._slots.index(request)])
            request.features = features[: len(request.prompt_ids) + len(request.token_ids) - 1]
        super()._retire(request)
