"""Span attention in C++, which visits only the keys that a query sees."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels import native
from pallas_kernels.span_attention import reference


def forward(queries: Array, keys: Array, values: Array, first: Array, last: Array) -> tuple[Array, Array]:
    if not native.can_run(queries, keys, values):
        return reference.forward(queries, keys, values, first, last)
    shapes = (*queries.shape[:3], values.shape[-1]), queries.shape[:3]
    results = tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    return tuple(native.call("span_attention", results, *_checked(queries, keys, values, first, last)))


def backward(
    queries: Array, keys: Array, values: Array, first: Array, last: Array, lse: Array, d_out: Array, shift: Array
) -> tuple[Array, Array, Array]:
    if not native.can_run(queries, keys, values):
        return reference.backward(queries, keys, values, first, last, lse, d_out, shift)
    each = queries.shape[:3]
    native.check_shapes(lse=(lse, each), d_out=(d_out, (*each, values.shape[-1])), shift=(shift, each))
    results, operands = tuple(map(native.like, (queries, keys, values))), _checked(queries, keys, values, first, last)
    return tuple(native.call("span_attention_backward", results, *operands, lse, d_out, shift))


def _checked(queries: Array, keys: Array, values: Array, first: Array, last: Array) -> list[Array]:
    (batch, heads, count, size), slots = queries.shape, keys.shape[2]
    native.check_shapes(
        keys=(keys, (batch, heads, slots, size)), values=(values, (batch, heads, slots, values.shape[-1]))
    )
    return [queries, keys, values, *native.integers(*(jnp.broadcast_to(one, (batch, count)) for one in (first, last)))]
