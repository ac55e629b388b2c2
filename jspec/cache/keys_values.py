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

from jspec.cache.pool import Pool, is_pool, new_table, write_and_attend
from jspec.cache.recurrent import RecurrentState, is_state
from jspec.cache.spec import StateSpec
from jspec.common.errors import require
from jspec.common.pytrees import Record, static
from jspec.common.sharding import DATA, per_shard
from pallas_kernels.back_ends import Kernel
from pallas_kernels.common import PAGE, round_up
from pallas_kernels.gather_path import gather_paths
from pallas_kernels.tree_attention.blocks import Tuning
from pallas_kernels.tree_attention.layout import Options


class KVCache(Record):
    """The cache of a model, or of a drafter with attention layers of its own. It has one entry for each layer.

    Each row has `length` final tokens. The slots after them are scratch: a pass writes its tokens there, and they
    may hold anything. So a rejected guess needs no undoing. Make one with `empty`, and run layers over it with
    `CachedAttention`.
    """

    layers: tuple[Any, ...]
    """Each layer's entry. Attention's is a pool of pages of 64 slots, and another mixer's is what its `new_entry`
    gave. A layer that reads another's keys and values has None."""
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
    keep_first: int = static(0)
    """How many of the first tokens the layers with a window also see."""
    table: Any = None
    """[B, pages], the page that holds each 64 slots of each row."""
    window_table: Any = None
    """The same for the layers whose pools hold only their window, if there are any."""
    ring_slots: int = static(0)
    """After how many slots `window_table` repeats its pages. It is 0 if an engine hands them out."""
    experts: dict[int, Int[Array, "B"]] = field(default_factory=dict)
    """For each layer that has experts, how many of them the last pass used."""
    mesh_axes: ClassVar = (DATA,)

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

        Those with `windows` get smaller pools, with room for the window and for one pass, so that a rejected token
        overwrites nothing that is still in view.
        """
        ring_slots = max(windows, default=0) - 1 + (spec.longest_pass or spec.slots)
        ring = replace(spec, slots=ring_slots, pages=spec.window_pages or spec.pages)
        in_ring = [ring_slots < spec.slots and any(windows[layer : layer + 1]) for layer in range(layers)]

        def new_entry(layer: int) -> Any:
            own = entry(layer, ring if in_ring[layer] else spec)
            return own.replace(windowed=in_ring[layer]) if is_pool(own) else own

        entries, length = tuple(map(new_entry, range(layers))), jnp.zeros(spec.batch, jnp.int32)
        cache = cls(entries, length, spec.kernel, spec.mesh, spec.tuning, windows, table=new_table(spec, spec.slots))
        if not any(in_ring):
            return cache
        period = 0 if spec.pages else round_up(ring_slots, PAGE)
        return cache.replace(window_table=new_table(spec, ring_slots), ring_slots=period)

    @property
    def keys(self) -> tuple[Float[Array, "B Hkv S D"], ...]:
        """[B, Hkv, S, D] for each attention layer. These are copies, for inspection."""
        return tuple(pool.by_row(self._table(pool))[0] for pool in filter(is_pool, self.layers))

    @property
    def values(self) -> tuple[Float[Array, "B Hkv S D"], ...]:
        """[B, Hkv, S, D] for each attention layer. These are copies, for inspection."""
        return tuple(pool.by_row(self._table(pool))[1] for pool in filter(is_pool, self.layers))

    def view(self, layer: int) -> "LayerView":
        """The keys and values of the final tokens in `layer`."""
        require(0 <= layer < len(self.layers), f"There is no layer {layer} among the model's {len(self.layers)}.")
        require((entry := self.layers[layer]) is not None, f"Layer {layer} has no keys and values of its own.")
        require(is_pool(entry), f"Layer {layer} is recurrent, and has no keys and values.")
        return LayerView(self.replace(layers=(entry,), windows=(self._window(layer),), experts={}))

    def advance(self, count: Int[Array, "B"]) -> "KVCache":
        """The cache with the first `count` [B] scratch slots of each row made final."""
        return self._each_state(lambda state: state.advance(count)).replace(length=self.length + count)

    def written(self, by_layer: Sequence[tuple[Array, Array]]) -> "KVCache":
        """The cache with keys and values [B, T, Hkv, D] in its first T scratch slots, from `by_layer`, which has a
        pair for each layer. This is for tokens that attend to nothing.
        """

        def write(pool: Pool, keys: Array, values: Array) -> Pool:
            run = per_shard(lambda own, *new: (own.written(self.kernel, *new),), self.mesh, (2, None, 2, 2, None), (2,))
            return run(pool, self._table(pool), keys, values, self.length)[0]

        return self.replace(layers=tuple(write(pool, *new) for pool, new in zip(self.layers, by_layer, strict=True)))

    def reset(self) -> "KVCache":
        """The same memory, with every row empty."""
        return self._each_state(lambda state: state.reset()).replace(length=jnp.zeros_like(self.length))

    def gather(self, path: Int[Array, "B P"]) -> "KVCache":
        """The cache with the scratch slots on `path` [B, P] moved to the front of the scratch."""
        cache = self._each_state(lambda state: state.gather(path))
        if path.shape[1] == 1:  # Only the root, which is already in place.
            return cache
        alike: dict[tuple[Any, bool], dict[int, Pool]] = {}  # One launch moves all the pools of one shape.
        for layer, entry in enumerate(self.layers):
            if is_pool(entry):
                alike.setdefault((entry.pages.shape, entry.windowed), {})[layer] = entry
        for pools in alike.values():
            gather, table = partial(gather_paths, kernel=self.kernel), self._table(next(iter(pools.values())))
            move = per_shard(gather, self.mesh, (2, None, None, None), (2,) * len(pools))
            moved = move(tuple(pool.pages for pool in pools.values()), table, self.length, path)
            cache = cache.with_entries({at: pools[at].replace(pages=new) for at, new in zip(pools, moved, strict=True)})
        return cache

    def attend(
        self, layer: int, queries: Array, keys: Array | None, values: Array | None, mask: Array, offset: Array,
        sinks: Array | None, scale: float | None = None,
    ) -> tuple[Array, "KVCache"]:  # fmt: skip
        """For `CachedAttention`, whose arguments `layer`, `queries`, `keys`, `values`, `mask`, `offset` and `sinks`
        are: its result, and the new cache. `scale` multiplies the scores, in place of 1 over the root of a key's size.
        """
        pool, window = self.layers[layer], self._window(layer)
        table, room = self._table(pool), self.ring_slots - window + 1
        require(
            not (pool.windowed and self.ring_slots) or mask.shape[-1] <= room,
            f"A model with a sliding window takes at most {room - 1} tokens in a pass, not {mask.shape[-1]}. "
            "Lower prefill_chunk.",
        )
        reach = (window, self.keep_first) if 0 < window < table.shape[1] * PAGE else ()
        work = partial(write_and_attend, self.kernel, self.tuning, Options(scale or 0, pool.value_size, *reach))
        kv = 2 if pool.pages.shape[2] > 1 else None  # Every device holds a single KV head, and splits the queries.
        run = per_shard(work, self.mesh, (kv, None, 2, kv, kv, None, None, None, 1), (kv, 2))
        written, mixed = run(pool, table, queries, keys, values, self.length, offset, mask, sinks)
        return mixed, self if keys is None else self.with_entries({layer: written})

    def within(self, window: int, keep_first: int = 0) -> "KVCache":
        """The cache with every layer limited to the latest `window` tokens, and the first `keep_first`. A smaller
        window of a layer's own stays.
        """
        require(
            not (keep_first and any(is_pool(entry) and entry.windowed for entry in self.layers)),
            "keep_first needs the first tokens, which this cache's layers with a window do not keep.",
        )
        windows = tuple(min(self._window(layer) or window, window) for layer in range(len(self.layers)))
        return self.replace(windows=windows, keep_first=keep_first)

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

    def _table(self, pool: Pool) -> Any:
        return self.window_table if pool.windowed else self.table


class LayerView(Record):
    """The keys and values of one layer of the target, for a drafter to read. It shows the final tokens, or as many
    of the latest as the layer's window holds.
    """

    cache: KVCache
    """The target's cache, with only this layer."""

    def attend(self, queries: Float[Array, "B T Hq D"], scale: float | None = None) -> Float[Array, "B T Hq D"]:
        """Attention's output for `queries` [B, T, Hq, D], through the kernels and with no copy of the cache. `scale`
        multiplies the scores, in place of 1 over the root of D.
        """
        last = self.cache.replace(length=jnp.maximum(self.length - 1, 0))  # The last token poses as a tree's root.
        mask = jnp.ones((*queries.shape[:2], 1), bool)
        return last.attend(0, queries, None, None, mask, jnp.zeros_like(self.length), None, scale)[0]

    def within(self, window: int, keep_first: int = 0) -> "LayerView":
        """The view of only the latest `window` tokens, and the first `keep_first` unless the layer has a window of
        its own, and so may have lost them.
        """
        return LayerView(self.cache.within(window, 0 if self.cache.windows[0] else keep_first))

    @property
    def length(self) -> Int[Array, "B"]:
        """[B], the final tokens in each row."""
        return self.cache.length

    @property
    def keys(self) -> Float[Array, "B S Hkv D"]:
        """[B, S, Hkv, D] by position, after RoPE. This is a copy, as long as the longest row can be."""
        return self.cache.keys[0].swapaxes(1, 2)

    @property
    def values(self) -> Float[Array, "B S Hkv D"]:
        """[B, S, Hkv, D], likewise."""
        return self.cache.values[0].swapaxes(1, 2)

    @property
    def visible(self) -> Bool[Array, "B S"]:
        """[B, S], the slots of those that hold the tokens shown. The others may hold anything."""
        slots = jnp.arange(self.cache.table.shape[1] * PAGE)
        age = self.length[:, None] - slots  # The latest is 1.
        return (age > 0) & ((age <= (self.cache.windows[0] or jnp.inf)) | (slots < self.cache.keep_first))


def blank_keys_values(spec: StateSpec, kv_heads: int, head_size: int, dtype: DTypeLike) -> Pool:
    return Pool.empty(spec, kv_heads, head_size, head_size, 2 * head_size, dtype)


def experts_used(cache: Any) -> Float[Array, "B"] | None:
    """The distinct experts that each row's last pass used, on average over the layers that have any."""
    counts = list(getattr(cache, "experts", {}).values())
    return jnp.stack(counts).mean(axis=0) if counts else None
