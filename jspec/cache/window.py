"""The cache of layers with a sliding window, whose size follows the window and not the context."""

from dataclasses import replace

from jax.typing import DTypeLike

from jspec.cache.keys_values import KVCache
from jspec.cache.spec import StateSpec


def window_cache(spec: StateSpec, layers: int, kv_heads: int, head_size: int, dtype: DTypeLike, window: int) -> KVCache:
    """A ring with room for the window and for one pass, so that a rejected token overwrites nothing still in view."""
    slots = min(spec.slots, window - 1 + (spec.longest_pass or spec.slots))
    cache = KVCache.empty(replace(spec, slots=slots), layers, kv_heads, head_size, dtype)
    return cache.replace(windows=(window,) * layers, ring=slots < spec.slots)
