"""One pass of a model over its cache."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int

from jspec.cache.delta_rule import DeltaInputs
from jspec.common.sharding import still_to_split
from pallas_kernels.back_ends import Kernel


@dataclass
class CachedAttention:
    """Attention over a `KVCache`, for one pass of T new tokens. Give it to each layer as `attend`, then read its
    `cache`.

    In `observe`, use `CachedAttention(cache, causal_mask(B, T))` and then `advance` the cache. In the `expand`
    function of `grow`, use `CachedAttention(cache, frontier.mask, frontier.offset)` and do not advance it.
    """

    cache: Any
    """A `KVCache`, or a model's `init_cache`. Each layer's call replaces it with one that holds the new tokens."""
    mask: Bool[Array, "B T N"]
    """Which of the first N scratch slots each new token sees. It always sees the final tokens."""
    offset: Array | int = 0
    """The scratch slot of the first new token."""

    def __call__(self, layer: int, queries: Array, keys: Array, values: Array, sinks: Array | None = None) -> Array:
        """Write `keys` and `values` [B, T, Hkv, D] for the layer numbered `layer`, and attend with `queries` [B, T,
        Hq, D]. The result has their shape. `sinks` [B, Hq] are logits that join each softmax, and have no value.
        """
        mixed, self.cache = self.cache.attend(layer, queries, keys, values, self.mask, self.offset_by_row, sinks)
        return mixed

    def latest(self, layer: int, inputs: Array, taps: int) -> Array:
        """For the convolution of a recurrent `layer`: [B, T, taps, C], each token's last `taps` `inputs` [B, T, C]."""
        found, self.cache = self.cache.latest(layer, inputs, self.mask, self.offset_by_row)
        return found

    def delta_rule(self, layer: int, inputs: DeltaInputs) -> Array:
        """For a recurrent `layer`: [B, T, heads, V], what each token reads from its state, given its `inputs`."""
        found, self.cache = self.cache.delta_rule(layer, inputs, self.mask, self.offset_by_row)
        return found

    def note_experts(self, layer: int, is_used: Bool[Array, "B E"]) -> None:
        """If the cache counts the experts of this `layer`, count those that `is_used` [B, E] marks in each row."""
        if layer in getattr(self.cache, "experts", ()):
            self.cache = self.cache.replace(experts=self.cache.experts | {layer: is_used.sum(axis=-1)})

    @property
    def devices(self) -> tuple[Kernel, Mesh | None]:
        """The back end and the mesh that the pass runs on."""
        return self.cache.kernel, still_to_split(self.cache.mesh)

    @cached_property
    def offset_by_row(self) -> Int[Array, "B"]:
        """[B], `offset` for each row."""
        return jnp.broadcast_to(self.offset, self.cache.length.shape)


def causal_mask(batch: int, length: int) -> Bool[Array, "B T T"]:
    """[B, T, T] for `batch` rows of `length` tokens: each token sees itself and those before it."""
    return jnp.broadcast_to(jnp.tri(length, dtype=bool), (batch, length, length))
