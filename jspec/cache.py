"""The key-value cache, addressed by position so that a rejected node needs no undoing."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jspec.pytrees import Record, static
from jspec.sharding import DATA, MODEL, constrain, per_shard
from pallas_kernels.back_ends import Kernel
from pallas_kernels.common import round_up
from pallas_kernels.gather_path import gather_paths
from pallas_kernels.tree_attention import tree_attention
from pallas_kernels.tree_attention.blocks import MOSAIC_BLOCK, Problem, Tuning


@dataclass(frozen=True)
class StateSpec:
    """What a target or a drafter must allocate."""

    batch: int
    slots: int  # The longest sequence, plus scratch for the largest tree.
    kernel: Kernel = "xla"
    mesh: Mesh | None = None
    tuning: Tuning = ()


class KVCache(Record):
    """One array per layer, since XLA copies a layer that is sliced out of a stack.

    It holds each head's keys and then its values, so that one launch rotates the keys and writes both.
    Slots from `length` on are scratch: anything may write them, and they may hold anything.
    """

    layers: tuple[Float[Array, "B Hkv 2 S D"], ...]
    length: Int[Array, "B"]
    kernel: Kernel = static()
    mesh: Mesh | None = static(None)
    tuning: Tuning = static(())
    windows: tuple[int, ...] = static(())  # For each layer, how many of the latest tokens it sees. 0 is all.

    @classmethod
    def empty(cls, spec: StateSpec, layers: int, kv_heads: int, head_size: int, dtype: DTypeLike) -> "KVCache":
        slots = round_up(spec.slots, MOSAIC_BLOCK)  # That kernel copies a cache that ends in mid-block.
        arrays = tuple(jnp.zeros((spec.batch, kv_heads, 2, slots, head_size), dtype) for _ in range(layers))
        return cls(arrays, jnp.zeros(spec.batch, jnp.int32), spec.kernel, spec.mesh, spec.tuning)

    @property
    def keys(self) -> tuple[Float[Array, "B Hkv S D"], ...]:
        return tuple(layer[:, :, 0] for layer in self.layers)

    @property
    def values(self) -> tuple[Float[Array, "B Hkv S D"], ...]:
        return tuple(layer[:, :, 1] for layer in self.layers)

    def advance(self, count: Int[Array, "B"]) -> "KVCache":
        """Commit the first `count` scratch slots of each row."""
        return self.replace(length=self.length + count)

    def gather(self, path: Int[Array, "B P"]) -> "KVCache":
        """Move the scratch slots on `path` to the front of the scratch."""
        if path.shape[1] == 1:  # Only the root, which is already in place.
            return self
        move = per_shard(partial(_gather, self.kernel), self.mesh, (1, None, None), (1,))
        return self.replace(layers=move(self.layers, self.length, path)[0])


def _gather(kernel: Kernel, layers: tuple[Array, ...], prefix: Array, path: Array) -> tuple[tuple[Array, ...]]:
    shape = layers[0].shape
    moved = gather_paths(tuple(layer.reshape(shape[0], -1, *shape[3:]) for layer in layers), prefix, path, kernel)
    return (tuple(layer.reshape(shape) for layer in moved),)


@dataclass
class CachedAttention:
    """The `Attend` function of one pass. Read `cache` afterwards for what the layers wrote."""

    cache: KVCache
    mask: Bool[Array, "B T N"]  # Over the first N scratch slots.
    offset: Array | int = 0  # The scratch slot of the first new token.

    def __call__(self, layer: int, queries: Array, keys: Array, values: Array) -> Array:
        cache = self.cache
        head_axes = (1, 2, 2, 2, None, None, None), (1, 2)
        window = cache.windows[layer] if cache.windows else 0
        attend = per_shard(partial(_write_and_attend, cache.kernel, cache.tuning, window), cache.mesh, *head_axes)
        written, mixed = attend(cache.layers[layer], queries, keys, values, cache.length, self.offset_by_row, self.mask)
        self.cache = cache.replace(layers=(*cache.layers[:layer], written, *cache.layers[layer + 1 :]))
        return mixed

    @cached_property
    def offset_by_row(self) -> Int[Array, "B"]:
        return jnp.broadcast_to(self.offset, self.cache.length.shape)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _write_and_attend(
    kernel: Kernel, tuning: Tuning, window: int, layer: Array, queries: Array, keys: Array, values: Array,
    prefix: Array, offset: Array, mask: Array,
) -> tuple[Array, Array]:  # fmt: skip
    slots = (prefix + offset)[:, None] + jnp.arange(keys.shape[1])
    # A select, unlike a stack, fuses into the write, together with RoPE before it.
    both = jnp.where(jnp.arange(2)[:, None] == 0, keys[..., None, :], values[..., None, :])
    rows, heads, halves = (
        jnp.arange(len(layer))[:, None, None, None],
        jnp.arange(layer.shape[1])[:, None],
        jnp.arange(2),
    )
    # Only the padding of a prompt chunk can fall off the end.
    layer = layer.at[rows, heads, halves, slots[..., None, None]].set(both, mode="drop", unique_indices=True)
    blocks = dict(tuning).get(Problem.of(kernel, queries, layer))
    return layer, tree_attention(queries, layer, layer, prefix, mask, kernel, blocks, window)


def lay_out(state: Any, mesh: Mesh | None) -> Any:
    """Split batch-first arrays by row and caches by head too, so that every program agrees on where they are."""

    def one(part: Any) -> Any:
        return constrain(part, mesh, DATA, MODEL if isinstance(part, KVCache) else None)

    return jax.tree.map(one, state, is_leaf=lambda part: isinstance(part, KVCache))


def causal_mask(batch: int, length: int) -> Bool[Array, "B T T"]:
    return jnp.broadcast_to(jnp.tri(length, dtype=bool), (batch, length, length))
