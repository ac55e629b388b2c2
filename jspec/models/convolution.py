"""The short causal convolution with which recurrent mixers begin. Each channel has its own `taps` weights."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jspec.cache.recurrent import RecurrentState
from jspec.cache.spec import StateSpec
from jspec.common.pytrees import pick
from jspec.models.mixer import Mixer


class LatestInputs(RecurrentState):
    """`final` is the inputs of the last final tokens, [B, taps - 1, C], and `scratch` is each node's."""

    def after(self, count: Array) -> Array:
        latest = count[:, None] + jnp.arange(self.final.shape[1])
        return pick(jnp.concatenate([self.final, self.scratch], axis=1), latest)

    def blank_scratch(self, slots: int) -> Array:
        return jnp.zeros((len(self.final), slots, self.final.shape[2]), self.final.dtype)


class Convolution(Mixer):
    """A part of another mixer, whose passes call this one's. Its output is float32."""

    def __init__(self, channels: int, taps: int, rngs: nnx.Rngs):
        self.weight = nnx.Param(jax.random.normal(rngs.params(), (channels, 1, taps)) * taps**-0.5)

    def new_entry(self, spec: StateSpec, dtype: DTypeLike) -> LatestInputs:
        channels, _, taps = self.weight.shape
        return LatestInputs(jnp.zeros((spec.batch, taps - 1, channels), dtype))

    def over_tree(
        self, x: Array, positions: Array, entry: LatestInputs, mask: Array, offset: Array
    ) -> tuple[Array, LatestInputs]:
        entry, past = entry.holding(x, mask, offset), entry.final.shape[1]
        on_path = jnp.pad(mask, ((0, 0), (0, 0), (past, 0)), constant_values=True)
        from_last = jnp.cumsum(on_path[..., ::-1], axis=-1)[..., ::-1]
        # The slots of each node's nearest ancestors, oldest first, and its own.
        slots = (from_last[..., None, :] >= jnp.arange(past + 1, 0, -1)[:, None]).sum(axis=-1) - 1
        return self._weighted(pick(jnp.concatenate([entry.final, entry.scratch], axis=1), slots)), entry

    def over_packed_rows(self, x: Array, positions: Array) -> Array:
        lags = range(self.weight.shape[2] - 1, -1, -1)
        shifted = jnp.stack([jnp.roll(x, lag, axis=1) for lag in lags], axis=2)
        return self._weighted(jnp.where((positions[..., None] >= jnp.array(lags))[..., None], shifted, 0))

    def _weighted(self, latest: Float[Array, "B T taps C"]) -> Float[Array, "B T C"]:
        return (latest.astype(jnp.float32) * self.weight[...][:, 0].T).sum(axis=2)
