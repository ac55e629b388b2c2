"""Span attention's operands in the whole blocks and head sizes that a kernel takes."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jaxtyping import Array


def padded(array: Array, block: int, columns_for: Callable[[int], int]) -> Array:
    """`array` is [B, M] for the spans, [B, Hkv, M] for a number per query, or [B, Hkv, M or S, D]."""
    widths, axis = [(0, 0)] * array.ndim, min(2, array.ndim - 1)
    widths[axis] = (0, -array.shape[axis] % block)
    if array.ndim == 4:
        widths[3] = (0, columns_for(array.shape[3]) - array.shape[3])
    # A padding query repeats the last span, so that it adds no block of keys to visit.
    return jnp.pad(array, widths, mode="edge" if array.ndim == 2 else "constant")


def forward_results(queries: Array, values: Array) -> tuple[ShapeDtypeStruct, ShapeDtypeStruct]:
    """The output and the log-sum-exp."""
    by_query = queries.shape[:3]
    return ShapeDtypeStruct((*by_query, values.shape[3]), queries.dtype), ShapeDtypeStruct(by_query, jnp.float32)


def unpadded(array: Array, like: Any) -> Array:
    return array[tuple(map(slice, like.shape))]
