"""The key-value cache, addressed by position so that a rejected node needs no undoing."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jspec.pytrees import Record, static
from pallas_kernels.dispatch import Kernel
from pallas_kernels.gather_path import gather_path
from pallas_kernels.tree_attention import tree_attention


@dataclass(frozen=True)
class StateSpec:
    """What a target or a drafter must allocate."""

    batch: int
    slots: int  # The longest sequence, plus scratch for the largest tree.
    kernel: Kernel = "xla"


class KVCache(Record):
    """One array per layer, since XLA copies a layer that is sliced out of a stack.

    Slots from `length` on are scratch: anything may write them, and they may hold anything.
    """

    keys: tuple[Float[Array, "B Hkv S D"], ...]
    values: tuple[Float[Array, "B Hkv S D"], ...]
    length: Int[Array, "B"]
    kernel: Kernel = static()

    @classmethod
    def empty(cls, spec: StateSpec, layers: int, kv_heads: int, head_size: int, dtype: DTypeLike) -> "KVCache":
        def arrays() -> tuple[Array, ...]:
            return tuple(jnp.zeros((spec.batch, kv_heads, spec.slots, head_size), dtype) for _ in range(layers))

        return cls(arrays(), arrays(), jnp.zeros(spec.batch, jnp.int32), spec.kernel)

    def advance(self, count: Int[Array, "B"]) -> "KVCache":
        """Commit the first `count` scratch slots of each row."""
        return self.replace(length=self.length + count)

    def gather(self, path: Int[Array, "B P"]) -> "KVCache":
        """Move the scratch slots on `path` to the front of the scratch."""
        if path.shape[1] == 1:  # Only the root, which is already in place.
            return self
        moved = [
            gather_path(*layer, self.length, path, self.kernel) for layer in zip(self.keys, self.values, strict=True)
        ]
        keys, values = zip(*moved, strict=True)
        return self.replace(keys=keys, values=values)


@dataclass
class CachedAttention:
    """The `Attend` function of one pass. Read `cache` afterwards for what the layers wrote."""

    cache: KVCache
    mask: Bool[Array, "B T N"]  # Over the first N scratch slots.
    offset: Array | int = 0  # The scratch slot of the first new token.

    def __call__(self, layer: int, queries: Array, keys: Array, values: Array) -> Array:
        batch, length, kv_heads, _ = keys.shape
        cache = self.cache
        slots = cache.length[:, None] + self.offset + jnp.arange(length)
        index = jnp.arange(batch)[:, None, None], jnp.arange(kv_heads), slots[..., None]

        def write(layers: tuple[Array, ...], new: Array) -> tuple[Array, ...]:
            # Only the padding of a prompt chunk can fall off the end.
            return *layers[:layer], layers[layer].at[index].set(new, mode="drop"), *layers[layer + 1 :]

        self.cache = cache = cache.replace(keys=write(cache.keys, keys), values=write(cache.values, values))
        return tree_attention(queries, cache.keys[layer], cache.values[layer], cache.length, self.mask, cache.kernel)


def causal_mask(batch: int, length: int) -> Bool[Array, "B T T"]:
    return jnp.broadcast_to(jnp.tri(length, dtype=bool), (batch, length, length))
