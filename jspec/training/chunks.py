"""Sums over many tokens, whose logits would not fit at once and whose gradients bfloat16 could not add up."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array

from pallas_kernels.common import on_cpu

LOGITS_PER_CHUNK = 1 << 25
# With fewer than 295 rows, an H100 takes longer to read a bfloat16 matrix than to multiply by it.
LEAST_ROWS = 320

T = TypeVar("T")


def copies_of(head: T) -> Callable[[], T]:
    """A function that gives `head` anew for each use. The gradients of all those uses are summed in float32.

    JAX sums a value's gradients in that value's dtype, and bfloat16 drops a term below 1/256 of the sum so far.
    """

    def map_weights(change: Callable[..., Array], *trees: Any) -> Any:
        def one(node: Any, *others: Any) -> Any:
            return jax.tree.map(change, node, *others) if isinstance(node, nnx.Param) else node

        return jax.tree.map(one, *trees, is_leaf=lambda node: isinstance(node, nnx.Param))

    wide = map_weights(lambda weight: weight.astype(jnp.float32), head)
    return lambda: map_weights(lambda weight, like: weight.astype(like.dtype), wide, head)


def chunk_count(items: int, logits_each: int, rows_each: int = 1) -> int:
    """Enough chunks to keep the logits small, but on a GPU not so many that a product has too few rows."""
    by_memory = -(-items * logits_each // LOGITS_PER_CHUNK)
    return max(1, min(by_memory, items if on_cpu() else items * rows_each // LEAST_ROWS))


def summed_in_chunks(sums: Callable[..., Array], head: Any, parts: tuple[Array, ...], chunks: int) -> Array:
    """`sums(head, *parts)`, added up over `chunks` equal slices of the parts' zero-padded first axis."""
    return sums(head, *parts) if chunks == 1 else _by_chunk(sums, head, parts, chunks).sum(axis=0)


def mapped_in_chunks(each: Callable[..., T], head: Any, parts: tuple[Array, ...], chunks: int) -> T:
    """Likewise, for a function whose results have the parts' first axis."""
    if chunks == 1:
        return each(head, *parts)
    return jax.tree.map(lambda found: lax.collapse(found, 0, 2)[: len(parts[0])], _by_chunk(each, head, parts, chunks))


def _by_chunk(function: Callable[..., T], head: Any, parts: tuple[Array, ...], chunks: int) -> T:
    """Each chunk is computed again in the backward pass, so that nothing of it is kept."""

    def chunked(array: Array) -> Array:
        padded = jnp.pad(array, [(0, -len(array) % chunks)] + [(0, 0)] * (array.ndim - 1))
        return padded.reshape(chunks, -1, *array.shape[1:])

    copy = copies_of(head)
    return lax.map(jax.checkpoint(lambda some: function(copy(), *some)), tuple(map(chunked, parts)))
