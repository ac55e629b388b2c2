"""Span attention's operands in the whole blocks and head sizes that a kernel takes."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array


def padded(array: Array, block: int, head_size: int) -> Array:
    """`array` is [B, M] for the spans, [B, Hkv, M] for a number per query, or [B, Hkv, M or S, D]."""
    widths, axis = [(0, 0)] * array.ndim, min(2, array.ndim - 1)
    widths[axis] = (0, -array.shape[axis] % block)
    if array.ndim == 4:
        widths[3] = (0, head_size - array.shape[3])
    # A padding query repeats the last span, so that it adds no block of keys to visit.
    return jnp.pad(array, widths, mode="edge" if array.ndim == 2 else "constant")


def unpadded(array: Array, like: Any) -> Array:
    return array[tuple(map(slice, like.shape))]
