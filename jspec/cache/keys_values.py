"""The key-value cache, addressed by position so that a rejected node needs no undoing."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jspec.cache.spec import StateSpec
from jspec.common.pytrees import Record, static
from jspec.common.sharding import DATA, MODEL, per_shard
from pallas_kernels.back_ends import Kernel
from pallas_kernels.common import round_up
from pallas_kernels.gather_path import gather_paths
from pallas_kernels.tree_attention import tree_attention
from pallas_kernels.tree_attention.blocks import MOSAIC_BLOCK, Problem, Tuning


class KVCache(Record):
    """The keys and values of some attention layers, for a drafter with a network of its own.

    Each row has `length` final tokens. The slots after them are scratch: a pass writes its tokens there, and they
    may hold anything. So a rejected guess needs no undoing. Make one with `empty`, and run layers over it with
    `CachedAttention`.
    """

    layers: tuple[Float[Array, "B Hkv 2 S D"], ...]
    """One array for each layer, with each head's keys and then its values, so that one launch writes both."""
    length: Int[Array, "B"]
    """The final tokens in each row."""
    kernel: Kernel = static()
    """The back end of attention."""
    mesh: Mesh | None = static(None)
    """The devices that it is split over."""
    tuning: Tuning = static(())
    """Block sizes from `jspec tune`."""
    windows: tuple[int, ...] = static(())
    """For each layer, how many of the latest tokens it sees. 0 is all of them."""
    mesh_axes: ClassVar = (DATA, MODEL)

    @classmethod
    def empty(cls, spec: StateSpec, layers: int, kv_heads: int, head_size: int, dtype: DTypeLike) -> "KVCache":
        """A cache whose rows are all empty.

        Args:
            spec: What the drafter's `init` was given.
            layers: How many attention layers it serves.
            kv_heads: Their key-value heads, Hkv.
            head_size: The size of a head, D.
            dtype: That of the layers' weights.
        """
        slots = round_up(spec.slots, MOSAIC_BLOCK)  # That kernel copies a cache that ends in mid-block.
        arrays = tuple(jnp.zeros((spec.batch, kv_heads, 2, slots, head_size), dtype) for _ in range(layers))
        return cls(arrays, jnp.zeros(spec.batch, jnp.int32), spec.kernel, spec.mesh, spec.tuning)

    @property
    def keys(self) -> tuple[Float[Array, "B Hkv S D"], ...]:
        """[B, Hkv, S, D] for each layer. These are copies, for inspection."""
        return tuple(layer[:, :, 0] for layer in self.layers)

    @property
    def values(self) -> tuple[Float[Array, "B Hkv S D"], ...]:
        """[B, Hkv, S, D] for each layer. These are copies, for inspection."""
        return tuple(layer[:, :, 1] for layer in self.layers)

    def advance(self, count: Int[Array, "B"]) -> "KVCache":
        """The cache with the first `count` [B] scratch slots of each row made final."""
        return self.replace(length=self.length + count)

    def written(self, by_layer: Sequence[tuple[Array, Array]]) -> "KVCache":
        """The cache with keys and values [B, T, Hkv, D] in its first T scratch slots, from `by_layer`, which has a
        pair for each layer. This is for tokens that attend to nothing.
        """
        write = per_shard(lambda *operands: (_write(*operands),), self.mesh, (1, 2, 2, None), (1,))
        pairs = zip(self.layers, by_layer, strict=True)
        return self.replace(layers=tuple(write(layer, *new, self.length)[0] for layer, new in pairs))

    def reset(self) -> "KVCache":
        """The same memory, with every row empty."""
        return self.replace(length=jnp.zeros_like(self.length))

    def gather(self, path: Int[Array, "B P"]) -> "KVCache":
        """The cache with the scratch slots on `path` [B, P] moved to the front of the scratch."""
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
    """Attention over a `KVCache`, for one pass of T new tokens. Give it to each layer as `attend`, then read its
    `cache`.

    In `observe`, use `CachedAttention(cache, causal_mask(B, T))` and then `advance` the cache. In the `expand`
    function of `grow`, use `CachedAttention(cache, frontier.mask, frontier.offset)` and do not advance it.
    """

    cache: KVCache
    """The cache. Each layer's call replaces it with one that holds the new keys and values."""
    mask: Bool[Array, "B T N"]
    """Which of the first N scratch slots each new token sees. It always sees the final tokens."""
    offset: Array | int = 0
    """The scratch slot of the first new token."""

    def __call__(self, layer: int, queries: Array, keys: Array, values: Array) -> Array:
        """Write `keys` and `values` [B, T, Hkv, D] for the layer numbered `layer`, and attend with `queries` [B, T,
        Hq, D]. The result has their shape.
        """
        cache = self.cache
        head_axes = (1, 2, 2, 2, None, None, None), (1, 2)
        window = cache.windows[layer] if cache.windows else 0
        attend = per_shard(partial(_write_and_attend, cache.kernel, cache.tuning, window), cache.mesh, *head_axes)
        written, mixed = attend(cache.layers[layer], queries, keys, values, cache.length, self.offset_by_row, self.mask)
        self.cache = cache.replace(layers=(*cache.layers[:layer], written, *cache.layers[layer + 1 :]))
        return mixed

    @cached_property
    def offset_by_row(self) -> Int[Array, "B"]:
        """[B], `offset` for each row."""
        return jnp.broadcast_to(self.offset, self.cache.length.shape)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _write_and_attend(
    kernel: Kernel, tuning: Tuning, window: int, layer: Array, queries: Array, keys: Array, values: Array,
    prefix: Array, offset: Array, mask: Array,
) -> tuple[Array, Array]:  # fmt: skip
    layer = _write(layer, keys, values, prefix + offset)
    blocks = dict(tuning).get(Problem.of(kernel, queries, layer))
    return layer, tree_attention(queries, layer, layer, prefix, mask, kernel, blocks, window)


def _write(layer: Array, keys: Array, values: Array, start: Int[Array, "B"]) -> Array:
    slots = start[:, None] + jnp.arange(keys.shape[1])
    # A select, unlike a stack, fuses into the write, together with RoPE before it.
    both = jnp.where(jnp.arange(2)[:, None] == 0, keys[..., None, :], values[..., None, :])
    rows, heads, halves = (
        jnp.arange(len(layer))[:, None, None, None],
        jnp.arange(layer.shape[1])[:, None],
        jnp.arange(2),
    )
    # Only the padding of a prompt chunk can fall off the end.
    return layer.at[rows, heads, halves, slots[..., None, None]].set(both, mode="drop", unique_indices=True)


def causal_mask(batch: int, length: int) -> Bool[Array, "B T T"]:
    """[B, T, T] for `batch` rows of `length` tokens: each token sees itself and those before it."""
    return jnp.broadcast_to(jnp.tri(length, dtype=bool), (batch, length, length))
