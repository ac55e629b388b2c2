"""The key-value cache, addressed by position so that a rejected node needs no undoing."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jspec.pytrees import Record, static
from jspec.sharding import DATA, MODEL, constrain, per_shard
from pallas_kernels.dispatch import Kernel
from pallas_kernels.gather_path import gather_path
from pallas_kernels.tree_attention import tree_attention
from pallas_kernels.tree_attention.blocks import MOSAIC_BLOCK


@dataclass(frozen=True)
class StateSpec:
    """What a target or a drafter must allocate."""

    batch: int
    slots: int  # The longest sequence, plus scratch for the largest tree.
    kernel: Kernel = "xla"
    mesh: Mesh | None = None


class KVCache(Record):
    """One array per layer, since XLA copies a layer that is sliced out of a stack.

    Slots from `length` on are scratch: anything may write them, and they may hold anything.
    """

    keys: tuple[Float[Array, "B Hkv S D"], ...]
    values: tuple[Float[Array, "B Hkv S D"], ...]
    length: Int[Array, "B"]
    kernel: Kernel = static()
    mesh: Mesh | None = static(None)

    @classmethod
    def empty(cls, spec: StateSpec, layers: int, kv_heads: int, head_size: int, dtype: DTypeLike) -> "KVCache":
        slots = -(-spec.slots // MOSAIC_BLOCK) * MOSAIC_BLOCK  # That kernel copies a cache that ends in mid-block.

        def arrays() -> tuple[Array, ...]:
            return tuple(jnp.zeros((spec.batch, kv_heads, slots, head_size), dtype) for _ in range(layers))

        return cls(arrays(), arrays(), jnp.zeros(spec.batch, jnp.int32), spec.kernel, spec.mesh)

    def advance(self, count: Int[Array, "B"]) -> "KVCache":
        """Commit the first `count` scratch slots of each row."""
        return self.replace(length=self.length + count)

    def gather(self, path: Int[Array, "B P"]) -> "KVCache":
        """Move the scratch slots on `path` to the front of the scratch."""
        if path.shape[1] == 1:  # Only the root, which is already in place.
            return self
        move = per_shard(partial(gather_path, kernel=self.kernel), self.mesh, (1, 1, None, None), (1, 1))
        moved = [move(*layer, self.length, path) for layer in zip(self.keys, self.values, strict=True)]
        keys, values = zip(*moved, strict=True)
        return self.replace(keys=keys, values=values)


@dataclass
class CachedAttention:
    """The `Attend` function of one pass. Read `cache` afterwards for what the layers wrote."""

    cache: KVCache
    mask: Bool[Array, "B T N"]  # Over the first N scratch slots.
    offset: Array | int = 0  # The scratch slot of the first new token.

    def __call__(self, layer: int, queries: Array, keys: Array, values: Array) -> Array:
        cache = self.cache
        head_axes = (1, 1, 2, 2, 2, None, None, None), (1, 1, 2)
        attend = per_shard(partial(_write_and_attend, cache.kernel), cache.mesh, *head_axes)
        keys, values, mixed = attend(
            cache.keys[layer], cache.values[layer], queries, keys, values,
            cache.length, cache.length + self.offset, self.mask,
        )  # fmt: skip
        self.cache = cache.replace(
            keys=(*cache.keys[:layer], keys, *cache.keys[layer + 1 :]),
            values=(*cache.values[:layer], values, *cache.values[layer + 1 :]),
        )
        return mixed


@partial(jax.jit, static_argnums=0)
def _write_and_attend(
    kernel: Kernel, all_keys: Array, all_values: Array, queries: Array, keys: Array, values: Array,
    prefix: Array, first_slot: Array, mask: Array,
) -> tuple[Array, Array, Array]:  # fmt: skip
    batch, length, kv_heads, _ = keys.shape
    slots = first_slot[:, None] + jnp.arange(length)
    index = jnp.arange(batch)[:, None, None], jnp.arange(kv_heads), slots[..., None]
    # Only the padding of a prompt chunk can fall off the end.
    all_keys, all_values = all_keys.at[index].set(keys, mode="drop"), all_values.at[index].set(values, mode="drop")
    return all_keys, all_values, tree_attention(queries, all_keys, all_values, prefix, mask, kernel)


def lay_out(state: Any, mesh: Mesh | None) -> Any:
    """Split batch-first arrays by row and caches by head too, so that every program agrees on where they are."""

    def one(part: Any) -> Any:
        return constrain(part, mesh, DATA, MODEL if isinstance(part, KVCache) else None)

    return jax.tree.map(one, state, is_leaf=lambda part: isinstance(part, KVCache))


def causal_mask(batch: int, length: int) -> Bool[Array, "B T T"]:
    return jnp.broadcast_to(jnp.tri(length, dtype=bool), (batch, length, length))
