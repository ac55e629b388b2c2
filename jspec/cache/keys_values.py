"""The cache: one entry for each layer. Keys and values are addressed by position, so a rejection needs no undoing."""

from collections.abc import Callable, Sequence
from dataclasses import field, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jspec.cache.recurrent import RecurrentState, is_state
from jspec.cache.spec import StateSpec
from jspec.common.errors import require
from jspec.common.pytrees import Record, static
from jspec.common.sharding import DATA, MODEL, per_shard
from pallas_kernels.back_ends import Kernel
from pallas_kernels.common import round_up
from pallas_kernels.gather_path import gather_paths
from pallas_kernels.tree_attention import tree_attention
from pallas_kernels.tree_attention.blocks import MOSAIC_BLOCK, Problem, Tuning


class LayerView(Record):
    """The keys and values of one layer of the target, for a drafter to read."""

    keys: Float[Array, "B S Hkv D"]
    """After RoPE. With a sliding window they may be in any order."""
    values: Float[Array, "B S Hkv D"]
    """In the same order."""
    visible: Bool[Array, "B S"]
    """The slots of the final tokens that the root sees. The others may hold anything."""


class KVCache(Record):
    """The cache of a model, or of a drafter with attention layers of its own. It has one entry for each layer.

    Each row has `length` final tokens. The slots after them are scratch: a pass writes its tokens there, and they
    may hold anything. So a rejected guess needs no undoing. Make one with `empty`, and run layers over it with
    `CachedAttention`.
    """

    layers: tuple[Any, ...]
    """Each layer's entry. Attention's is an array [B, Hkv, 2, S, D] with each head's keys and then its values, so that
    one launch writes both. Another mixer's is what its `new_entry` gave."""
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
    """Whether, in layers with a window, slot s lies at s mod S, so that tokens which have left it are overwritten."""
    experts: dict[int, Int[Array, "B"]] = field(default_factory=dict)
    """For each layer that has experts, how many of them the last pass used."""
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
        return cls.of_entries(spec, layers, lambda _, spec: blank_keys_values(spec, kv_heads, head_size, dtype))

    @classmethod
    def of_entries(
        cls, spec: StateSpec, layers: int, entry: Callable[[int, StateSpec], Any], windows: tuple[int, ...] = ()
    ) -> "KVCache":
        """An empty cache for `spec`, in which each of the `layers` has `entry(layer, spec)`.

        Those with `windows` are asked for a ring, with room for the window and for one pass, so that a rejected
        token overwrites nothing that is still in view.
        """
        ring_slots = max(windows, default=0) - 1 + (spec.longest_pass or spec.slots)
        ring = any(windows) and ring_slots < spec.slots
        ring_spec = replace(spec, slots=ring_slots)
        entries = tuple(entry(layer, ring_spec if ring and windows[layer] else spec) for layer in range(layers))
        return cls(entries, jnp.zeros(spec.batch, jnp.int32), spec.kernel, spec.mesh, spec.tuning, windows, ring)

    @property
    def keys(self) -> tuple[Float[Array, "B Hkv S D"], ...]:
        """[B, Hkv, S, D] for each attention layer. These are copies, for inspection."""
        return tuple(entry[:, :, 0] for entry in self.layers if _is_attention(entry))

    @property
    def values(self) -> tuple[Float[Array, "B Hkv S D"], ...]:
        """[B, Hkv, S, D] for each attention layer. These are copies, for inspection."""
        return tuple(entry[:, :, 1] for entry in self.layers if _is_attention(entry))

    def view(self, layer: int) -> LayerView:
        """The keys and values of the final tokens in `layer`."""
        require(0 <= layer < len(self.layers), f"There is no layer {layer} among the model's {len(self.layers)}.")
        require(_is_attention(entry := self.layers[layer]), f"Layer {layer} is recurrent, and has no keys and values.")
        slots, length = jnp.arange(entry.shape[3]), self.length[:, None]
        age = (length - 1 - slots) % len(slots) + 1 if self._is_ring(layer) else length - slots  # The latest is 1.
        visible = (age > 0) & (age <= length) & (age < (self._window(layer) or jnp.inf))
        return LayerView(entry[:, :, 0].swapaxes(1, 2), entry[:, :, 1].swapaxes(1, 2), visible)

    def advance(self, count: Int[Array, "B"]) -> "KVCache":
        """The cache with the first `count` [B] scratch slots of each row made final."""
        return self._each_state(lambda state: state.advance(count)).replace(length=self.length + count)

    def written(self, by_layer: Sequence[tuple[Array, Array]]) -> "KVCache":
        """The cache with keys and values [B, T, Hkv, D] in its first T scratch slots, from `by_layer`, which has a
        pair for each layer. This is for tokens that attend to nothing.
        """

        def write(layer: int, keys: Array, values: Array) -> Array:
            run = per_shard(lambda *own: (_write(self._is_ring(layer), *own),), self.mesh, (1, 2, 2, None), (1,))
            return run(self.layers[layer], keys, values, self.length)[0]

        pairs = zip(range(len(self.layers)), by_layer, strict=True)
        return self.replace(layers=tuple(write(layer, *new) for layer, new in pairs))

    def reset(self) -> "KVCache":
        """The same memory, with every row empty."""
        return self._each_state(lambda state: state.reset()).replace(length=jnp.zeros_like(self.length))

    def gather(self, path: Int[Array, "B P"]) -> "KVCache":
        """The cache with the scratch slots on `path` [B, P] moved to the front of the scratch."""
        cache = self._each_state(lambda state: state.gather(path))
        if path.shape[1] == 1:  # Only the root, which is already in place.
            return cache
        alike: dict[tuple[Any, bool], list[int]] = {}  # One launch moves all the arrays of one shape.
        for layer, entry in enumerate(self.layers):
            if _is_attention(entry):
                alike.setdefault((entry.shape, self._is_ring(layer)), []).append(layer)
        for (_, ring), layers in alike.items():
            gather = partial(gather_paths, kernel=self.kernel, ring=ring)
            move = per_shard(gather, self.mesh, (1, None, None), (1,) * len(layers))
            moved = move(tuple(self.layers[layer] for layer in layers), self.length, path)
            cache = cache.with_entries(dict(zip(layers, moved, strict=True)))
        return cache

    def attend(
        self, layer: int, queries: Array, keys: Array, values: Array, mask: Array, offset: Array, sinks: Array | None
    ) -> tuple[Array, "KVCache"]:
        """For `CachedAttention`, whose arguments `layer`, `queries`, `keys`, `values`, `mask`, `offset` and `sinks`
        are: its result, and the new cache.
        """
        window, ring = self._window(layer), self._is_ring(layer)
        room = self.layers[layer].shape[3] - window + 1
        require(
            not ring or mask.shape[-1] <= room,
            f"A model with a sliding window takes at most {room - 1} tokens in a pass, not {mask.shape[-1]}. "
            "Lower prefill_chunk.",
        )
        work = partial(_write_and_attend, self.kernel, self.tuning, window, ring)
        run = per_shard(work, self.mesh, (1, 2, 2, 2, None, None, None, 1), (1, 2))
        written, mixed = run(self.layers[layer], queries, keys, values, self.length, offset, mask, sinks)
        return mixed, self.with_entries({layer: written})

    def with_entries(self, entries: dict[int, Any]) -> "KVCache":
        """The cache with these `entries`, by layer, in place of its own."""
        return self.replace(layers=tuple(entries.get(layer, own) for layer, own in enumerate(self.layers)))

    def with_scratch(self, slots: int) -> "KVCache":
        """The cache with room for a tree that is grown over `slots` slots, level by level. Attention always has it."""
        return self._each_state(lambda state: state.with_scratch(slots))

    def _each_state(self, change: Callable[[RecurrentState], RecurrentState]) -> "KVCache":
        changed = jax.tree.map(lambda node: change(node) if is_state(node) else node, self.layers, is_leaf=is_state)
        return self.replace(layers=changed)

    def _window(self, layer: int) -> int:
        return self.windows[layer] if self.windows else 0

    def _is_ring(self, layer: int) -> bool:
        return self.ring and self._window(layer) > 0


def blank_keys_values(spec: StateSpec, kv_heads: int, head_size: int, dtype: DTypeLike) -> Float[Array, "B Hkv 2 S D"]:
    slots = round_up(spec.slots, MOSAIC_BLOCK)  # That kernel copies a cache that ends in mid-block.
    return jnp.zeros((spec.batch, kv_heads, 2, slots, head_size), dtype)


def experts_used(cache: Any) -> Float[Array, "B"] | None:
    """The distinct experts that each row's last pass used, on average over the layers that have any."""
    counts = list(getattr(cache, "experts", {}).values())
    return jnp.stack(counts).mean(axis=0) if counts else None


def _is_attention(entry: Any) -> bool:
    return hasattr(entry, "shape")


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _write_and_attend(
    kernel: Kernel, tuning: Tuning, window: int, ring: bool, layer: Array, queries: Array, keys: Array, values: Array,
    prefix: Array, offset: Array, mask: Array, sinks: Array | None,
) -> tuple[Array, Array]:  # fmt: skip
    layer = _write(ring, layer, keys, values, prefix + offset)
    blocks = dict(tuning).get(Problem.of(kernel, queries, layer))
    window = window if ring or window < layer.shape[3] else 0
    return layer, tree_attention(queries, layer, prefix, mask, kernel, blocks, window, sinks)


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
