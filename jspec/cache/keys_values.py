"""The key-value cache, addressed by position so that a rejected node needs no undoing."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jspec.cache.spec import StateSpec
from jspec.common.errors import require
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
    ring: bool = static(False)
    """Whether slot s lies at s mod S, so that tokens which have left the window are overwritten."""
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
        write = per_shard(lambda *operands: (_write(self.ring, *operands),), self.mesh, (1, 2, 2, None), (1,))
        pairs = zip(self.layers, by_layer, strict=True)
        return self.replace(layers=tuple(write(layer, *new, self.length)[0] for layer, new in pairs))

    def reset(self) -> "KVCache":
        """The same memory, with every row empty."""
        return self.replace(length=jnp.zeros_like(self.length))

    def gather(self, path: Int[Array, "B P"]) -> "KVCache":
        """The cache with the scratch slots on `path` [B, P] moved to the front of the scratch."""
        if path.shape[1] == 1:  # Only the root, which is already in place.
            return self
        move = per_shard(partial(_gather, self.kernel, self.ring), self.mesh, (1, None, None), (1,))
        return self.replace(layers=move(self.layers, self.length, path)[0])

    def attend(
        self, layer: int, queries: Array, keys: Array, values: Array, mask: Array, offset: Array, sinks: Array | None
    ) -> tuple[Array, "KVCache"]:
        """For `CachedAttention`, whose arguments `layer`, `queries`, `keys`, `values`, `mask`, `offset` and `sinks`
        are: its result, and the new cache.
        """
        window = self.windows[layer] if self.windows else 0
        room = self.layers[layer].shape[3] - window + 1
        require(
            not self.ring or mask.shape[-1] <= room,
            f"A model with a sliding window takes at most {room - 1} tokens in a pass, not {mask.shape[-1]}. "
            "Lower prefill_chunk.",
        )
        work = partial(_write_and_attend, self.kernel, self.tuning, window, self.ring)
        run = per_shard(work, self.mesh, (1, 2, 2, 2, None, None, None, 1), (1, 2))
        written, mixed = run(self.layers[layer], queries, keys, values, self.length, offset, mask, sinks)
        return mixed, self.replace(layers=(*self.layers[:layer], written, *self.layers[layer + 1 :]))

    def with_scratch(self, slots: int) -> "KVCache":
        """The cache with room for a tree that is grown over `slots` slots, level by level. This kind always has it."""
        return self


def _gather(
    kernel: Kernel, ring: bool, layers: tuple[Array, ...], prefix: Array, path: Array
) -> tuple[tuple[Array, ...]]:
    shape = layers[0].shape
    moved = gather_paths(tuple(layer.reshape(shape[0], -1, *shape[3:]) for layer in layers), prefix, path, kernel, ring)
    return (tuple(layer.reshape(shape) for layer in moved),)


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _write_and_attend(
    kernel: Kernel, tuning: Tuning, window: int, ring: bool, layer: Array, queries: Array, keys: Array, values: Array,
    prefix: Array, offset: Array, mask: Array, sinks: Array | None,
) -> tuple[Array, Array]:  # fmt: skip
    layer = _write(ring, layer, keys, values, prefix + offset)
    blocks = dict(tuning).get(Problem.of(kernel, queries, layer))
    window = window if ring or window < layer.shape[3] else 0
    return layer, tree_attention(queries, layer, layer, prefix, mask, kernel, blocks, window, sinks)


def _write(ring: bool, layer: Array, keys: Array, values: Array, start: Int[Array, "B"]) -> Array:
    slots = start[:, None] + jnp.arange(keys.shape[1])
    slots = slots % layer.shape[3] if ring else slots
    # A select, unlike a stack, fuses into the write, together with RoPE before it.
    both = jnp.where(jnp.arange(2)[:, None] == 0, keys[..., None, :], values[..., None, :])
    rows, heads, halves = (
        jnp.arange(len(layer))[:, None, None, None],
        jnp.arange(layer.shape[1])[:, None],
        jnp.arange(2),
    )
    # Only the padding of a prompt chunk can fall off the end.
    return layer.at[rows, heads, halves, slots[..., None, None]].set(both, mode="drop", unique_indices=True)
