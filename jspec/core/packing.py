"""Run the products that work token by token on only the tokens that are in use.

Rows of a pass may use different numbers of their T slots. Packed, the tokens of all rows lie along one axis of a fixed
size P, which is all that projections, MLPs, experts and logits see. Only mixers need the rows, so `attend` spreads
their inputs out again. On a mesh, each of the G data shards packs its own rows, and no token changes device.
"""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int

from jspec.cache.attention import CachedAttention
from jspec.common.pytrees import Record, pick
from jspec.common.sharding import DATA, split, still_to_split


class Packing(Record):
    """Where each token lies when packed. With no fields, `pack` and `unpack` change nothing."""

    slots: Int[Array, "G P"] | None = None  # Of each packed token, among all the slots of its shard.
    places: Int[Array, "B T"] | None = None  # Of each slot, on the packed axis.

    @classmethod
    def of(cls, used: Bool[Array, "B T"], size: int | None, mesh: Mesh | None) -> "Packing":
        """For the slots that are `used`, of which each shard has at most `size`. None packs nothing."""
        by_shard = group_by_shard(used, mesh)
        if size is None or size >= by_shard.shape[1]:
            return cls()
        so_far = jnp.cumsum(by_shard, axis=1)
        slots = jnp.minimum((so_far[:, None] <= jnp.arange(size)[:, None]).sum(axis=-1), by_shard.shape[1] - 1)
        # A slot that is not in use reads the last token before it, so a row's experts are those of its own tokens.
        return cls(slots, jnp.clip(so_far - 1, 0, size - 1).reshape(used.shape))

    @classmethod
    def of_counts(cls, count: Int[Array, "B"], slots: int, size: int | None, mesh: Mesh | None) -> "Packing":
        """For the first `count` of each row's `slots`."""
        return cls() if size is None else cls.of(jnp.arange(slots) < count[:, None], size, mesh)

    def pack(self, x: Array) -> Array:
        """[G, P, ...], from `x` [B, T, ...]."""
        if self.slots is None:
            return x
        return pick(x.reshape(len(self.slots), x.shape[0] * x.shape[1] // len(self.slots), *x.shape[2:]), self.slots)

    def unpack(self, tree: Any) -> Any:
        """[B, T, ...], from each array [G, P, ...] of a pytree."""
        if (places := self.places) is None:
            return tree
        return jax.tree.map(lambda x: pick(x, places.reshape(len(x), -1)).reshape(*places.shape, *x.shape[2:]), tree)

    def attend(self, cache: Any, mask: Bool[Array, "B T N"]) -> CachedAttention:
        """What to give layers that run on packed tokens."""
        return CachedAttention(cache, mask) if self.slots is None else PackedAttention(cache, mask, packing=self)


@dataclass
class PackedAttention(CachedAttention):
    packing: Packing = field(kw_only=True)

    def __call__(
        self, layer: int, queries: Array, keys: Array, values: Array, sinks: Array | None = None, **options: Any
    ) -> Array:
        sinks = None if sinks is None else jnp.broadcast_to(sinks[0], (len(self.mask), sinks.shape[1]))
        queries, keys, values = self.packing.unpack((queries, keys, values))
        return self.pack(super().__call__(layer, queries, keys, values, sinks, **options))

    def pack(self, x: Array) -> Array:
        return self.packing.pack(x)

    def unpack(self, x: Array) -> Array:
        return self.packing.unpack(x)


def group_by_shard(x: Array, mesh: Mesh | None) -> Array:
    """`x` [B, ...] as [G, all that a data shard holds]."""
    mesh = still_to_split(mesh)
    return x.reshape(mesh.shape[DATA] if mesh and split(mesh, x.shape, DATA)[0] else 1, -1)


def fitting(count: Int[Array, "B"], size: int | None, mesh: Mesh | None) -> Int[Array, "B"]:
    """`count`, less what is past the first `size` tokens of each shard."""
    if size is None:
        return count
    by_shard = group_by_shard(count, mesh)
    return jnp.clip(size - (jnp.cumsum(by_shard, axis=1) - by_shard), 0, by_shard).reshape(count.shape)
